"""Putting a stored model on a device, straight into the type it will run in."""

from dataclasses import dataclass

import torch

from snuglm.config.execution import BYTES
from snuglm.config.model_jobs import Loading
from snuglm.core.errors import OutOfMemory
from snuglm.core.events import Notice, Reporter
from snuglm.core.units import format_size
from snuglm.infer.one_token import OneToken
from snuglm.model.causal_lm import CausalLM
from snuglm.model.transformer import Transformer
from snuglm.model.weights import empty_model, materialise
from snuglm.runtime import policy
from snuglm.runtime.detect import detect
from snuglm.runtime.device import DTYPES, activate
from snuglm.runtime.hardware import Hardware
from snuglm.weights.stored import StoredModel


@dataclass(frozen=True)
class LoadedModel:
    stored: StoredModel
    network: CausalLM
    hardware: Hardware
    device: torch.device
    dtype: str
    one_token: OneToken | None = None


def load_stored(
    stored: StoredModel, loading: Loading, report: Reporter, decoding: bool = True
) -> LoadedModel:
    hardware, spec = detect(loading.device), stored.spec
    dtype: str = loading.dtype
    if dtype == "auto":
        dtype = policy.inference_dtype(hardware, spec.parameters)
        if dtype != "fp32":
            report(Notice(f"Loading in {dtype}, because the model is big; --dtype overrides this."))
    needed = spec.parameters * BYTES[dtype]
    if needed > hardware.memory:
        remedy = "Try --dtype bf16" if dtype == "fp32" else "Free some memory, or try another --device"
        raise OutOfMemory(
            f"The weights take {format_size(needed)} in {dtype}, and {hardware.name} has "
            f"{format_size(hardware.memory)} free. {remedy}."
        )
    device = activate(hardware)
    kernels = policy.kernels(hardware, policy.compute_for(hardware, dtype), spec.vocab_size)
    network = empty_model(spec, kernels, DTYPES[dtype]).requires_grad_(False)
    materialise(network, device)
    if not (decoding and hardware.is_cpu and dtype == "fp32" and isinstance(network, Transformer)):
        for name, parameter in network.named_parameters():
            parameter.copy_(stored.weight(name))
        return LoadedModel(stored, network, hardware, device, dtype)
    one_token = OneToken(network)
    for name, parameter in network.named_parameters():
        # Turned a band at a time, a matrix stays in the processor's cache.
        for band, source in zip(parameter.split(64), stored.weight(name).split(64), strict=True):
            band.copy_(source)
    return LoadedModel(stored, network, hardware, device, dtype, one_token)
