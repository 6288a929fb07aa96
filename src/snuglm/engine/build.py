"""The one order in which a model is built: meta device, recomputation, compile, FSDP2, memory, weights."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from snuglm.config.events import Notice, Report
from snuglm.config.execution import Execution
from snuglm.config.recipe import Recipe
from snuglm.config.spec import ModelSpec
from snuglm.engine import parallel
from snuglm.engine.compiling import compile_block
from snuglm.model.dropout import Dropout
from snuglm.model.transformer import Transformer
from snuglm.model.weights import empty_model, first_weight, materialise
from snuglm.optim.base import local
from snuglm.runtime import policy
from snuglm.runtime.device import DTYPES
from snuglm.runtime.group import Group
from snuglm.runtime.hardware import Hardware

# The whole stored tensor of that name, or None for one that starts afresh. Only the leader's is called.
Stored = Callable[[str], Tensor | None]


def build_model(
    spec: ModelSpec,
    recipe: Recipe,
    execution: Execution,
    hardware: Hardware,
    device: torch.device,
    group: Group,
    stored: Stored | None,
    report: Report,
) -> Transformer:
    kernels = policy.kernels(hardware, execution.precision, spec.vocab_size)
    model = empty_model(spec, kernels, DTYPES[recipe.weights_dtype], recipe.lora_rank)
    compiled = None
    if execution.compile and not hardware.can_compile:
        report(
            Notice("Found no C++ compiler or Triton for this device, so running uncompiled.", warning=True)
        )
    elif execution.compile:
        compiled = compile_block(model, recipe, execution.rows(recipe.batch_size), device, report)
    for block in model.blocks:
        # The first blocks: by the time backward reaches them, the others' activations are gone.
        block.recompute = block.index < execution.recompute_layers
        block.compiled = compiled
    if execution.shard:
        parallel.shard(model, device, group)
        model.to_empty(device=device)
    else:
        materialise(model, device)

    def weight(name: str, shape: torch.Size) -> Tensor:
        found = stored(name) if stored else None
        if found is None:
            return first_weight(name, tuple(shape), spec, recipe.seed, recipe.unit_embedding(spec))
        return found

    for name, parameter in model.named_parameters():
        read = functools.partial(weight, name, parameter.shape)
        if stored:
            parallel.fill(local(parameter), parameter.shape, read, group, execution.shard)
        else:
            local(parameter).copy_(parallel.own_rows(read(), group, execution.shard))
    if recipe.dropout:
        model.dropout = Dropout(recipe.dropout, spec.width, recipe.seed, device)
    return model
