"""Putting a stored model on a device, straight into the type it will run in."""

from dataclasses import dataclass

import torch

from snuglm.config.errors import OutOfMemory
from snuglm.config.events import Notice, Report
from snuglm.config.execution import BYTES
from snuglm.config.model_jobs import Loading
from snuglm.config.units import format_size
from snuglm.infer.stored import StoredModel
from snuglm.model.transformer import Transformer
from snuglm.model.weights import load_model
from snuglm.runtime import policy
from snuglm.runtime.detect import detect
from snuglm.runtime.device import DTYPES, activate
from snuglm.runtime.hardware import Hardware


@dataclass(frozen=True)
class Loaded:
    stored: StoredModel
    network: Transformer
    hardware: Hardware
    device: torch.device
    dtype: str


def load_stored(stored: StoredModel, loading: Loading, report: Report) -> Loaded:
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
    return Loaded(
        stored, load_model(spec, stored.weight, kernels, DTYPES[dtype], device), hardware, device, dtype
    )
