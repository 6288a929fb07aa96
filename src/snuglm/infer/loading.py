"""Putting a stored model on a device, straight into the type it will run in."""

import math
from dataclasses import dataclass, replace

import torch

from snuglm.config.adapter import is_adapter
from snuglm.config.model_jobs import Loading
from snuglm.config.spec import BLOCK_ROLES, TABLE_ROLES
from snuglm.core.events import Reporter
from snuglm.infer.one_token import OneToken
from snuglm.infer.placement import Use, compute_dtype, place, within
from snuglm.model.causal_lm import CausalLM
from snuglm.model.fused import ops as fused
from snuglm.model.products import choose_for_fp32, choose_own
from snuglm.model.transformer import Transformer
from snuglm.model.weights import empty_model, materialise
from snuglm.runtime import policy
from snuglm.runtime.detect import detect
from snuglm.runtime.device import activate
from snuglm.runtime.hardware import Hardware
from snuglm.runtime.host import tune_allocator
from snuglm.store.tensors import StoredTensor
from snuglm.weights.holding import hold_frozen, needs_holding, parameter_dtype
from snuglm.weights.stored import StoredModel


@dataclass(frozen=True)
class LoadedModel:
    stored: StoredModel
    network: CausalLM
    hardware: Hardware  # Its memory is no more than --memory-limit.
    device: torch.device
    dtype: str
    resident_bytes: int  # The weights that are on the device, or the buffers that stream them.
    one_token: OneToken | None = None


def load_stored(
    stored: StoredModel, loading: Loading, report: Reporter, use: Use = "decoding"
) -> LoadedModel:
    machine, spec, run = detect(loading.device), stored.spec, stored.run
    base = run.base if run and run.base else stored
    dtype, offload = place(spec, base.dtype, loading, machine, use, report)
    hardware = within(machine, loading.memory_limit)
    device = activate(hardware, loading.memory_limit)
    if hardware.is_cpu and loading.memory_limit:
        tune_allocator(keep_freed=False)
    choose_for_fp32(hardware.slow_blas, hardware.products_by_columns)
    kernels = policy.kernels(hardware, compute_dtype(spec, hardware, dtype, base.dtype), spec.vocab_size)
    kernels = replace(
        kernels,
        fused=policy.fused(spec, kernels.precision, hardware) and fused.runs_on(device, report),
        replayed_decoding=policy.replayed_decoding(hardware, offload),
    )
    choose_own(kernels.fused and policy.own_products(spec, kernels.precision, hardware))
    as_stored = (
        kernels.fused and use != "decoding" and policy.scores_as_stored(spec, dtype, offload, hardware)
    )
    # Merged, an adapter would be partly rounded away below fp32, and computed anew for each streamed piece.
    adapter, learned, frozen = None, {}, stored
    if run and run.base and (dtype != "fp32" or offload != "none" or (as_stored and base.dtype == "bf16")):
        adapter, learned, frozen = run.record.recipe.adapter, run.checkpoint.stored_tensors(), run.base
    network = empty_model(spec, kernels, parameter_dtype(dtype), adapter, frozen=True).requires_grad_(False)
    held = needs_holding(network, dtype, offload)
    if held:
        hold_frozen(network, frozen, dtype, offload, device, report, hardware.locks_pages, as_stored)
    elif as_stored:
        _keep_narrow(network, frozen)
    materialise(network, device)
    one_token = None
    # `OneToken` lays the weights out with gaps that keep the products of many tokens from oneDNN.
    decodes = use == "decoding" or (use == "both" and not (hardware.slow_blas or as_stored))
    if decodes and hardware.is_cpu and dtype == "fp32" and type(network) is Transformer and not held:
        one_token = OneToken(network)
    resident = policy.frozen_bytes(spec, dtype, base.dtype, offload, hardware)
    resident -= _spared(frozen) if as_stored else 0
    for name, parameter in network.named_parameters():
        if is_adapter(name):
            parameter.copy_(learned[name].whole())
            resident += parameter.nbytes
        else:
            _fill(parameter, frozen.tensor(name), by_column=one_token is not None)
    return LoadedModel(stored, network, hardware, device, dtype, resident, one_token)


def _keep_narrow(network: CausalLM, stored: StoredModel) -> None:
    """Gives the matrices that are stored in bf16 that type."""
    for name, parameter in network.named_parameters():
        if parameter.ndim == 2 and not is_adapter(name) and stored.tensor(name).dtype == "bfloat16":
            parameter.data = parameter.data.bfloat16()


def _spared(stored: StoredModel) -> int:
    """In bytes, by not widening those."""
    names = (name for name, role in stored.spec.roles().items() if role in (*TABLE_ROLES, *BLOCK_ROLES))
    return sum(2 * math.prod(each.shape) for each in map(stored.tensor, names) if each.dtype == "bfloat16")


def _fill(parameter: torch.Tensor, tensor: StoredTensor, by_column: bool) -> None:
    if parameter.ndim != 2 or not by_column:
        tensor.read_into(parameter)
        return
    at = 0
    for piece in tensor.pieces():
        # Turned a band at a time, a matrix stays in the processor's cache.
        for band in piece.split(64):
            parameter[at : at + len(band)] = band
            at += len(band)
