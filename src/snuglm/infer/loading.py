"""Putting a stored model on a device, straight into the type it will run in."""

from dataclasses import dataclass, replace

import torch

from snuglm.config.model_jobs import Loading
from snuglm.core.errors import OutOfMemory
from snuglm.core.events import Notice, Reporter
from snuglm.core.units import MIB, format_size
from snuglm.infer.one_token import OneToken
from snuglm.model.causal_lm import CausalLM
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

# Beside the weights, decoding needs a cache and activations.
LEAST_ROOM = 64 * MIB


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
    stored: StoredModel, loading: Loading, report: Reporter, decoding: bool = True
) -> LoadedModel:
    hardware, spec = detect(loading.device), stored.spec
    hardware = replace(hardware, memory=min(hardware.memory, loading.memory_limit or hardware.memory))
    dtype, offload = _choose(stored, loading, hardware, report)
    device = activate(hardware, loading.memory_limit)
    if hardware.is_cpu and loading.memory_limit:
        tune_allocator(keep_freed=False)
    kernels = policy.kernels(hardware, policy.compute_for(hardware, dtype), spec.vocab_size)
    network = empty_model(spec, kernels, parameter_dtype(dtype), frozen=True)
    held = needs_holding(network, dtype, offload)
    if held:
        hold_frozen(network, stored, dtype, offload, device, report)
    materialise(network, device)
    one_token = None
    if decoding and hardware.is_cpu and dtype == "fp32" and type(network) is Transformer and not held:
        one_token = OneToken(network)
    for name, parameter in network.named_parameters():
        _fill(parameter, stored.tensor(name), by_column=one_token is not None)
    resident = policy.frozen_bytes(spec, dtype, stored.dtype, offload, hardware)
    return LoadedModel(stored, network, hardware, device, dtype, resident, one_token)


def _choose(stored: StoredModel, loading: Loading, hardware: Hardware, report: Reporter) -> tuple[str, str]:
    """The type of the weights, and where they wait."""
    spec = stored.spec
    room = hardware.memory - policy.fixed_memory(hardware, False, 1, spec.foreign is not None) - LEAST_ROOM

    def needed(dtype: str, offload: str) -> int:
        return policy.frozen_bytes(spec, dtype, stored.dtype, offload, hardware)

    dtype: str = loading.dtype
    if dtype == "auto":
        dtype = policy.inference_dtype(hardware, spec.parameters)
        if loading.offload not in (None, "none") or (not loading.offload and needed(dtype, "none") > room):
            dtype = stored.dtype  # Streamed weights take no room, so nothing is gained by rounding them.
        elif dtype != "fp32":
            report(Notice(f"Loading in {dtype}, because the model is big; --dtype overrides this."))
    offload = loading.offload or (
        "none" if needed(dtype, "none") <= max(room, needed(dtype, "disk")) else "disk"
    )
    if offload != "none" and not loading.offload:
        text = (
            f"The weights take {format_size(needed(dtype, 'none'))} and do not fit, so they stream from disk."
        )
        report(Notice(f"{text} That is slow; --dtype nf4 needs less memory."))
    if needed(dtype, offload) > hardware.memory:
        remedy = "Free some memory" if offload == "disk" else "Try --offload disk, or --dtype nf4"
        raise OutOfMemory(
            f"The weights take {format_size(needed(dtype, offload))} in {dtype}, and {hardware.name} has "
            f"{format_size(hardware.memory)} free. {remedy}."
        )
    return dtype, offload


def _fill(parameter: torch.Tensor, tensor: StoredTensor, by_column: bool) -> None:
    if parameter.ndim != 2:
        parameter.copy_(tensor.whole())
        return
    at = 0
    for piece in tensor.pieces():
        # Turned a band at a time, a matrix stays in the processor's cache.
        for band in piece.split(64) if by_column else [piece]:
            parameter[at : at + len(band)] = band
            at += len(band)
