"""The one order in which a model is built: meta device, compile, recomputation, FSDP2, memory, weights."""

import functools
from dataclasses import replace

import torch
from torch import Tensor

from snuglm.config.adapter import is_adapter
from snuglm.config.execution import Execution
from snuglm.config.recipe import Recipe
from snuglm.config.spec import ModelSpec
from snuglm.core.events import Notice, Reporter
from snuglm.engine import parallel
from snuglm.engine.compiling import compiles
from snuglm.model.causal_lm import CausalLM
from snuglm.model.dropout import Dropout
from snuglm.model.fused import ops as fused
from snuglm.model.init import first_weight
from snuglm.model.products import choose_for_fp32, choose_for_half, choose_own
from snuglm.model.weights import WeightSource, empty_model, materialise
from snuglm.optim.base import local
from snuglm.runtime import policy
from snuglm.runtime.group import Group
from snuglm.runtime.hardware import Hardware
from snuglm.weights.holding import hold_frozen, needs_holding, parameter_dtype
from snuglm.weights.stored import StoredModel


def build_model(
    spec: ModelSpec,
    recipe: Recipe,
    execution: Execution,
    hardware: Hardware,
    device: torch.device,
    group: Group,
    weights: WeightSource | None,
    report: Reporter,
    base: StoredModel | None = None,
) -> CausalLM:
    """Only the leader's `weights` are read. Without any they are random, and an adapter is always new.

    Frozen weights come from `base` in a lone process, and in all if quantized, streamed or a wrapped model's.
    """
    choose_for_fp32(hardware.slow_blas, hardware.products_by_columns)
    if not hardware.is_cpu:
        choose_for_half(policy.wide_results(hardware))
    kernels = policy.kernels(hardware, execution.precision, spec.vocab_size)
    kernels = replace(
        kernels,
        product_attention=policy.product_attention(spec, recipe, execution, hardware),
        fused=policy.fused(spec, execution.precision, hardware) and fused.runs_on(device, report),
        pass_cost=policy.pass_cost(spec, execution.precision, hardware),
        replayed_tokens=policy.replayed_tokens(spec, recipe, execution, hardware),
        replayed_decoding=policy.replayed_decoding(hardware, execution.offload, execution.nproc),
    )
    choose_own(kernels.fused and policy.own_products(spec, execution.precision, hardware))
    model = empty_model(spec, kernels, parameter_dtype(recipe.frozen_dtype), recipe.adapter)
    held = recipe.adapter and needs_holding(model, recipe.frozen_dtype, execution.offload)
    if held:
        assert base is not None
        hold_frozen(model, base, recipe.frozen_dtype, execution.offload, device, report, hardware.locks_pages)
    if recipe.dropout:
        model.dropout = Dropout(recipe.dropout, spec.width, recipe.seed, device)
    if execution.compile and held:  # Compiled code would keep every dense matrix for backward.
        report(Notice("Frozen weights that come in pieces cannot be compiled, so running uncompiled."))
    elif execution.compile and not hardware.can_compile:
        report(
            Notice("Found no C++ compiler or Triton for this device, so running uncompiled.", warning=True)
        )
    elif execution.compile:
        model.compiled = compiles(model, recipe, execution.rows(recipe.batch_size), device, report)
    can_draw = kernels.fused and policy.can_draw_errors(spec, execution.precision, hardware)
    model.draws_errors = recipe.draws_errors and can_draw
    model.recomputed_blocks = execution.recompute_layers
    if execution.shard:
        parallel.shard(model, device, group)
        model.to_empty(device=device)
        model.make_buffers(device)
    else:
        materialise(model, device)

    def random(name: str, shape: torch.Size) -> Tensor:
        return first_weight(name, tuple(shape), spec, recipe.seed, recipe.unit_embedding(spec))

    for name, parameter in model.named_parameters():
        if not weights or is_adapter(name):
            local(parameter).copy_(parallel.own_rows(random(name, parameter.shape), group, execution.shard))
        elif base and recipe.adapter and group.size == 1 and not execution.shard:
            base.tensor(name).read_into(parameter)
        else:
            parallel.fill(
                local(parameter), parameter.shape, functools.partial(weights, name), group, execution.shard
            )
    return model
