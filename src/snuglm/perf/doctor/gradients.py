"""The gradients of a real training step on a device, beside those of plain fp32 on the CPU."""

import contextlib
import dataclasses
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from snuglm.config.execution import Execution, Kernels
from snuglm.config.recipe import Recipe
from snuglm.config.shape import Shape
from snuglm.core.seeds import derive
from snuglm.data.batches import Example
from snuglm.engine.engine import Engine
from snuglm.model.weights import empty_model, materialise
from snuglm.runtime.hardware import Hardware

# Grouped heads, and one layer with a window that the longer examples exceed. The longest attends in bands.
SPEC = Shape(layers=2, width=128, heads=4, kv_heads=2, context=160, window_pattern="SL").resolve(256)
LENGTHS, PROMPT_TOKENS, LOSS_ROWS = (161, 91, 38, 20), 5, 48
FULL = Recipe(len(LENGTHS), SPEC.context, steps=1, optimizer="adamw")
RECIPES = (FULL, dataclasses.replace(FULL, lora_rank=8))


def compared(hardware: Hardware, precision: str, recipe: Recipe) -> Iterator[tuple[str, Tensor, Tensor]]:
    """By name, each trained weight's gradient on the device and on the CPU. The loss comes first."""
    draw = np.random.default_rng(0)
    examples = [
        Example(draw.integers(SPEC.vocab_size, size=n), np.arange(n) >= PROMPT_TOKENS) for n in LENGTHS
    ]
    weights, wanted = _reference(examples, recipe)
    engine = Engine(
        SPEC,
        recipe,
        Execution(len(examples), hardware.device, precision),
        hardware,
        weights=weights.__getitem__,
    )
    for name, parameter in engine.parameters.items():  # A new adapter is zero, and would prove little.
        parameter.detach().copy_(weights[name])
    engine.model.kernels = dataclasses.replace(engine.model.kernels, loss_rows=LOSS_ROWS)
    engine.scaler.scale.clamp_(max=256)  # A run would lower it by itself if it overflowed.
    found = {}

    @contextlib.contextmanager
    def keep_gradients(phase: str) -> Iterator[None]:
        for name, parameter in engine.parameters.items():
            if phase == "optimizer" and parameter.grad is not None:
                found[name] = (parameter.grad / engine.scaler.scale).cpu()
        yield

    engine.phase = keep_gradients
    found["the loss"] = engine.step(engine.load(examples, 1), 1).loss.cpu()
    return ((name, found[name], exact) for name, exact in wanted.items())


def _reference(examples: list[Example], recipe: Recipe) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Weights that all matter, and their gradients: an example at a time, with PyTorch's own loss."""
    model = empty_model(SPEC, Kernels(), torch.float32, recipe.adapter)
    materialise(model, torch.device("cpu"))
    for name, parameter in model.named_parameters():
        generator = torch.Generator().manual_seed(derive(name))
        parameter.detach().normal_(1.0 if "norm" in name else 0.0, 0.05, generator=generator)
    losses = []
    for example in examples:
        tokens = torch.from_numpy(example.tokens)
        logits = F.linear(model.hidden(tokens[None, :-1]), model.get_parameter(SPEC.head))
        losses.append(F.cross_entropy(logits[PROMPT_TOKENS - 1 :], tokens[PROMPT_TOKENS:], reduction="none"))
    loss = torch.cat(losses).mean()
    loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {name: p.detach() for name, p in model.named_parameters()}, {"the loss": loss.detach()} | gradients
