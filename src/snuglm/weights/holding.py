"""Giving a model its frozen matrices: in the type asked for, on the device or streamed to it."""

import math

import torch

from snuglm.config.execution import TORCH_NAMES
from snuglm.config.spec import BLOCK_ROLES, TABLE_ROLES
from snuglm.core.events import Notice, Progress, Reporter
from snuglm.core.units import format_count
from snuglm.model.causal_lm import CausalLM
from snuglm.model.frozen import DenseWeight, FrozenWeight, QuantizedWeight
from snuglm.store.tensors import StoredTensor
from snuglm.weights.quantized import QUANTIZATIONS, cached_blocks
from snuglm.weights.stored import StoredModel
from snuglm.weights.streaming import StreamedWeight, Streamer

CPU = torch.device("cpu")


def needs_holding(model: CausalLM, dtype: str, offload: str) -> bool:
    """Otherwise frozen weights stay parameters, which several devices can shard."""
    return dtype in QUANTIZATIONS or offload != "none" or not model.holds_frozen_parameters


def parameter_dtype(dtype: str) -> torch.dtype:
    """Of the gains and biases beside frozen matrices of this type."""
    return getattr(torch, TORCH_NAMES.get(dtype, "float32"))


def hold_frozen(
    model: CausalLM,
    stored: StoredModel,
    dtype: str,
    offload: str,
    device: torch.device,
    report: Reporter,
    locks_pages: bool = False,
    keeps_bf16: bool = False,
) -> None:
    """As with bitsandbytes, the embedding and the head are not quantized. Nor are routers.

    With `keeps_bf16`, what is stored so is not widened.
    """
    spec, streamer = model.spec, Streamer(device, locks_pages)

    def placed(tensor: StoredTensor, kept_as: torch.dtype) -> FrozenWeight:
        if offload == "none" or (offload == "host" and device == CPU):
            whole = torch.empty(tensor.rows, tensor.columns, dtype=kept_as, device=device)
            return DenseWeight(tensor.read_into(whole))
        narrowed = str(kept_as).removeprefix("torch.")
        if narrowed not in (tensor.dtype, "float32"):  # Widening loses nothing, so it is left to the device.
            tensor = tensor.changed(lambda rows, *_: rows.to(kept_as), narrowed)
        return StreamedWeight(streamer.on_host(tensor) if offload == "host" else tensor, kept_as, streamer)

    done, total = 0, spec.count(*BLOCK_ROLES)
    for name, role in spec.roles().items():
        if role not in (*TABLE_ROLES, *BLOCK_ROLES):
            continue
        tensor = _transposed(stored.tensor(name)) if role == "transposed" else stored.tensor(name)
        if dtype in QUANTIZATIONS and role in BLOCK_ROLES:
            blocks = placed(cached_blocks(tensor, name, stored.fingerprint, dtype, report), torch.uint8)
            kind, shape = QUANTIZATIONS[dtype], (tensor.rows, tensor.columns)
            dequantize = (model.kernels.fused and kind.fused) or kind.dequantize
            model.hold(name, QuantizedWeight(shape, blocks, kind.block, dequantize))
            done += math.prod(tensor.shape)
            report(Progress(f"Preparing {dtype} weights", done / total, format_count(done)))
        elif keeps_bf16 and tensor.dtype == "bfloat16":
            model.hold(name, placed(tensor, torch.bfloat16))
        else:
            model.hold(name, placed(tensor, getattr(torch, TORCH_NAMES.get(dtype, tensor.dtype))))
    if locks_pages and not streamer.locks_pages:
        report(
            Notice("Not all weights could be locked in host memory, so streaming may be slower than planned.")
        )


def _transposed(tensor: StoredTensor) -> StoredTensor:
    """As (outputs, inputs), like every other matrix, which is also how bitsandbytes quantizes it."""
    return StoredTensor.computed(tensor.shape[::-1], tensor.dtype, lambda: tensor.whole().T)
