"""Choosing the type of a model's weights for inference, and where they wait."""

from dataclasses import replace
from typing import Literal

from snuglm.config.execution import BYTES
from snuglm.config.model_jobs import Loading
from snuglm.config.spec import ModelSpec
from snuglm.core.errors import OutOfMemory
from snuglm.core.events import Notice, Reporter
from snuglm.core.units import format_size
from snuglm.runtime import policy
from snuglm.runtime.hardware import Hardware

# So few tokens are always tried: they take less than the estimate of free memory errs by.
ALWAYS_TRIED = 512
Use = Literal["decoding", "scoring", "both"]


def activation_bytes(spec: ModelSpec, itemsize: int) -> int:
    """For each token. Without gradients, only one block's are alive at a time."""
    if spec.foreign:
        return spec.foreign.most_saved_per_token
    widest = max(4 * itemsize * spec.mlp, 24 * spec.heads * spec.head_dim)
    return 24 * spec.width + widest + 24 * spec.head_dim


def cached_bytes(spec: ModelSpec, itemsize: int) -> int:
    """For each token."""
    return 2 * spec.layers * spec.kv_heads * spec.head_dim * itemsize


def within(hardware: Hardware, memory_limit: int | None) -> Hardware:
    return replace(hardware, memory=min(hardware.memory, memory_limit or hardware.memory))


def compute_dtype(spec: ModelSpec, hardware: Hardware, dtype: str, stored_dtype: str) -> str:
    if spec.foreign and not spec.foreign.runs_narrow:
        return "fp32"
    return policy.compute_for(hardware, dtype if dtype in BYTES else stored_dtype)


def place(
    spec: ModelSpec, stored_dtype: str, loading: Loading, machine: Hardware, use: Use, report: Reporter
) -> tuple[str, str]:
    """The type of the weights and their `offload`, where `loading` leaves either open."""
    hardware = within(machine, loading.memory_limit)

    def weights(dtype: str, offload: str) -> int:
        return policy.frozen_bytes(spec, dtype, stored_dtype, offload, hardware)

    def least(dtype: str, offload: str) -> int:
        precision = compute_dtype(spec, hardware, dtype, stored_dtype)
        return weights(dtype, offload) + _beside_the_weights(spec, hardware, precision, use, offload)

    dtype: str = (
        policy.inference_dtype(hardware, spec.parameters, spec.unsuited_precisions)
        if loading.dtype == "auto"
        else loading.dtype
    )
    fits = least(dtype, "none") <= max(hardware.memory, least(dtype, "disk"))
    offload = loading.offload or ("none" if fits else "disk")
    if offload != "none" and not loading.offload:
        size = format_size(weights(dtype, "none"))
        text = f"The weights take {size} and do not fit, so they stream from disk."
        if dtype in BYTES and least("nf4", "none") <= hardware.memory:
            text += " With --dtype nf4 they would fit."
        report(Notice(text))
    if loading.dtype == "auto" and offload != "none":
        # Streamed weights take no room, so nothing is gained by rounding them.
        dtype = "fp32" if policy.inference_dtype(machine, spec.parameters) == "fp32" else stored_dtype
    elif loading.dtype == "auto" and dtype != "fp32":
        report(Notice(f"Loading in {dtype}, because the model is big; --dtype overrides this."))

    remedy = "Try --offload disk, or --dtype nf4"
    if loading.memory_limit and least(dtype, offload) > loading.memory_limit:
        raise OutOfMemory(
            f"This takes at least {format_size(least(dtype, offload))} in {dtype}, and --memory-limit is "
            f"{format_size(loading.memory_limit)}. {'Raise it' if fits or offload == 'disk' else remedy}."
        )
    if weights(dtype, offload) > hardware.memory:
        raise OutOfMemory(
            f"The weights take {format_size(weights(dtype, offload))} in {dtype}, and {hardware.name} has "
            f"{format_size(hardware.memory)} free. {'Free some memory' if offload == 'disk' else remedy}."
        )
    on_host = policy.streamed_bytes(spec, dtype, stored_dtype)
    if offload == "host" and on_host > hardware.host_memory:
        raise OutOfMemory(
            f"The weights take {format_size(on_host)}, and the host has "
            f"{format_size(hardware.host_memory)} free. {remedy}."
        )
    return dtype, offload


def _beside_the_weights(spec: ModelSpec, hardware: Hardware, precision: str, use: Use, offload: str) -> int:
    """The process itself, and the smallest pass that is tried."""
    tokens, itemsize = min(ALWAYS_TRIED, spec.context), BYTES[precision]
    decoding = tokens * (activation_bytes(spec, itemsize) + cached_bytes(spec, itemsize))
    logits = 8 * policy.loss_rows(hardware, spec.vocab_size) * spec.vocab_size
    if offload != "none":  # A head that comes in pieces makes fewer at once.
        logits //= 4
    scoring = 2 * tokens * activation_bytes(spec, itemsize) + logits
    needs = {"decoding": decoding, "scoring": scoring, "both": max(decoding, scoring)}
    return policy.process_bytes(spec, hardware, precision) + needs[use]
