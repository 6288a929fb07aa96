"""Giving a model its weights, one tensor at a time, so that there is never a second copy."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from snuglm.config.execution import Kernels
from snuglm.config.seeds import derive
from snuglm.config.spec import EMBEDDING, FINAL_NORM, HEAD, ModelSpec
from snuglm.model.transformer import Transformer

# Gives the whole tensor, on the CPU, for a parameter's name.
WeightSource = Callable[[str], Tensor]

SMALL_STD = 0.02
MARKERS, MARKER_NORM = slice(-2, None), 2.0


def is_adapter(name: str) -> bool:
    return name.endswith((".lora_a", ".lora_b"))


def empty_model(spec: ModelSpec, kernels: Kernels, dtype: torch.dtype, lora_rank: int = 0) -> Transformer:
    """A model on the meta device. With adapters, only they are trained, and they stay fp32."""
    with torch.device("meta"):
        model = Transformer(spec, kernels, lora_rank)
    for name, parameter in model.named_parameters():
        if not is_adapter(name):
            parameter.data = parameter.data.to(dtype)
            parameter.requires_grad_(not lora_rank)
    return model


def materialise(model: nn.Module, device: torch.device) -> None:
    """Allocate a meta model's parameters. `to_empty` would do, but spends a second importing sympy."""
    for module in model.modules():
        for name, meta in list(module.named_parameters(recurse=False)):
            empty = torch.empty(meta.shape, dtype=meta.dtype, device=device)
            setattr(module, name, nn.Parameter(empty, meta.requires_grad))


def load_model(
    spec: ModelSpec, source: WeightSource, kernels: Kernels, dtype: torch.dtype, device: torch.device
) -> Transformer:
    """A frozen model for inference."""
    model = empty_model(spec, kernels, dtype).requires_grad_(False)
    materialise(model, device)
    for name, parameter in model.named_parameters():
        parameter.copy_(source(name))
    return model


def first_weight(
    name: str, shape: tuple[int, ...], spec: ModelSpec, seed: int, unit_embedding: bool
) -> Tensor:
    """A parameter's starting value: a function of its name, so that sharding does not change it.

    A unit-variance embedding learns fastest, but needs a rate of its own and a separate head.
    """
    if name.endswith((".bias", ".lora_b")):
        return torch.zeros(shape)
    if len(shape) == 1:
        gain = torch.ones(shape)
        if name == FINAL_NORM and spec.tie:
            # Otherwise a tied head starts out sure that every token repeats itself.
            gain[1::2] = -1
        return gain
    if name == EMBEDDING:
        std = 1.0 if unit_embedding else SMALL_STD
    elif name == HEAD or name.endswith(("o_proj.weight", "down_proj.weight")):
        # Near zero: each block starts as the identity, yet every weight gets a gradient at once.
        std = 0.01 / math.sqrt(shape[1])
    else:
        std = (1.0 if unit_embedding else 0.5) / math.sqrt(shape[1])
    generator = torch.Generator().manual_seed(derive(seed, name))
    weight = torch.empty(shape).uniform_(-std * math.sqrt(3), std * math.sqrt(3), generator=generator)
    if name == (EMBEDDING if spec.tie else HEAD):
        # The last two tokens mark chat turns and are never pretrained. Left near zero, their rows would end
        # up as those of all unseen tokens, and LoRA, which cannot change them, could never learn to stop.
        weight[MARKERS] *= MARKER_NORM / weight[MARKERS].norm(dim=1, keepdim=True)
    return weight
