"""The kernels as functions of tensors, outside autograd. Each has its equal in PyTorch beside its caller."""

import functools

import torch
from torch import Tensor

from snuglm.core.errors import first_line
from snuglm.core.events import Notice, Reporter
from snuglm.model.fused import launch
from snuglm.model.fused.launch import Variant

TYPES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
NUMBERS_OF_A_LANE, MOST_LANES, SOFTMAX_LANES = 12, 256, 512
# A gain's gradient is summed in as many parts as keep so many threads busy, and so alike on every card.
SUMMING_THREADS = 2**17
_device_type: str | None = None


def choose(fused: bool, device: torch.device, report: Reporter) -> None:
    """For this process, like PyTorch's own choices of kernel."""
    global _device_type
    if device.type != "cuda":
        return
    if cause := fused and failure(device):
        remedy = "Set SNUG_FUSED_KERNELS=0, so that the plan counts their memory."
        text = f"Could not run the fused kernels ({cause}), so PyTorch's are used. {remedy}"
        report(Notice(text, warning=True))
    _device_type = device.type if fused and not cause else None


@functools.cache
def failure(device: torch.device) -> str | None:
    """Why a kernel cannot be compiled, loaded or run here."""
    try:
        found = gated(ones := torch.ones(8, device=device), ones).tolist()
    except (ImportError, OSError, RuntimeError) as error:
        return first_line(error)[:160] or type(error).__name__
    return None if all(0.73 < each < 0.732 for each in found) else "a trial gave a wrong result"


def takes(x: Tensor) -> bool:
    return _device_type is not None and x.device.type == _device_type and x.dtype in TYPES


def _dense(x: Tensor) -> Tensor:
    """Without gaps, and where a pack can be read at once."""
    if x.is_contiguous() and x.data_ptr() % 32 == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _dense_or_none(x: Tensor | None) -> Tensor | None:
    return None if x is None else _dense(x)


def _wide(x: Tensor) -> Tensor:
    return _dense(x.float())


def _like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)


def _pack(width: int) -> int:
    """Half a row must be whole packs too."""
    return 1 if width % 8 else 4


@functools.cache
def _for_rows(name: str, width: int, *dtypes: torch.dtype) -> Variant:
    lanes = min(MOST_LANES, 1 << ((width - 1) // NUMBERS_OF_A_LANE).bit_length())
    return Variant(f"{name}<{', '.join(TYPES[each] for each in dtypes)}>", _pack(width), lanes, width)


def _each_pack(name: str, pack: int, first: Tensor, *others: Tensor) -> None:
    variant, count = Variant(f"{name}<{TYPES[first.dtype]}>", pack), first.numel()
    launch.launch(variant, -(-count // (pack * variant.lanes)), first, *others, count)


def _summing(variant: Variant, rows: int, like: Tensor, needed: bool) -> tuple[int, Tensor | None]:
    """The teams, and the room for their parts of a gain's gradient."""
    if not needed:
        return rows, None
    teams = variant.blocks(min(rows, SUMMING_THREADS // variant.lanes)) * variant.teams_in_block
    return teams, like.new_empty(teams, variant.width, dtype=torch.float32)


def normed(x: Tensor, gain: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    out, width = _like(x, dtype), x.shape[-1]
    variant, rows = _for_rows("normed", width, dtype, gain.dtype), x.numel() // width
    launch.launch(variant, rows, out, _wide(x), _dense(gain), float(eps), rows)
    return out


def normed_backward(
    grad: Tensor, x: Tensor, gain: Tensor, eps: float, gain_needed: bool, other: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The gradients of `x`, with an `other` that it has added, and of the gain."""
    out, width = _like(x, torch.float32), x.shape[-1]
    variant, rows = _for_rows("normed_backward", width, grad.dtype, gain.dtype), x.numel() // width
    teams, parts = _summing(variant, rows, x, gain_needed)
    given = _dense(grad), None if other is None else _wide(other), _wide(x), _dense(gain)
    launch.launch(variant, teams, out, parts, *given, float(eps), rows)
    return out, None if parts is None else parts.sum(0).to(gain.dtype)


def _rotation(name: str, x: Tensor, gain: Tensor | None, cos: Tensor, sin: Tensor) -> tuple[Variant, tuple]:
    variant = _for_rows(name, x.shape[3], x.dtype, (x if gain is None else gain).dtype)
    return variant, (_wide(cos), _wide(sin), x.shape[2], x.shape[1], x.numel() // x.shape[3])


def rotated(x: Tensor, gain: Tensor | None, eps: float, cos: Tensor, sin: Tensor) -> Tensor:
    """As `plain.norm_and_rotate`."""
    out, (variant, layout) = _like(x), _rotation("rotated", x, gain, cos, sin)
    launch.launch(variant, layout[-1], out, _dense(x), _dense_or_none(gain), float(eps), *layout)
    return out


def rotated_backward(
    grad: Tensor,
    x: Tensor | None,
    gain: Tensor | None,
    eps: float,
    cos: Tensor,
    sin: Tensor,
    gain_needed: bool,
) -> tuple[Tensor, Tensor | None]:
    out, (variant, layout) = _like(grad), _rotation("rotated_backward", grad, gain, cos, sin)
    teams, parts = _summing(variant, layout[-1], grad, gain_needed)
    launch.launch(variant, teams, out, parts, *map(_dense_or_none, (grad, x, gain)), float(eps), *layout)
    return out, None if parts is None or gain is None else parts.sum(0).to(gain.dtype)


def gated(gate: Tensor, up: Tensor) -> Tensor:
    _each_pack("gated", _pack(gate.shape[-1]), out := _like(gate), _dense(gate), _dense(up))
    return out


def gated_backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of both. `grad` is used up."""
    grads = _dense(grad), _like(up)
    _each_pack("gated_backward", _pack(gate.shape[-1]), *grads, _dense(gate), _dense(up))
    return grads


def dequantize(blocks: Tensor, levels: Tensor, out: Tensor) -> None:
    """As `nf4.dequantize`. Its blocks need only begin at a whole word."""
    target = _dense(out)
    _each_pack("dequantized", 8, target, blocks.contiguous(), levels)
    if target is not out:
        out.copy_(target)


def _softmax(name: str, out: Tensor, logits: Tensor, bias: Tensor | None, *others: launch.Argument) -> None:
    assert _dense(logits) is logits
    (rows, width), wide_bias = logits.shape, None if bias is None else _wide(bias)
    variant = Variant(f"{name}<{TYPES[logits.dtype]}>", _pack(width), SOFTMAX_LANES)
    launch.launch(variant, rows, out, logits, wide_bias, *others, width, rows)


def to_errors(
    logits: Tensor, bias: Tensor | None, targets: Tensor, shares: Tensor | None, learn: bool
) -> Tensor:
    """Each target's log-probability. To `learn`, the logits become their gradient, times `shares`."""
    out = logits.new_empty(len(logits), 1, dtype=torch.float32)
    weights = None if shares is None else shares.float().contiguous()
    _softmax("to_errors", out, logits, bias, targets.long().contiguous(), weights, int(learn))
    return out


def to_shares(
    logits: Tensor, bias: Tensor | None, targets: Tensor, largest: Tensor, start: int, learn: bool
) -> tuple[Tensor, ...]:
    """Of a piece of the vocabulary from `start` on, in a softmax whose `largest` logit so far is given.

    Returns that logit anew, the target's or 0, and whether the target is here. Then the sums of the others'
    exponentials and of all, against the largest. To `learn`, each logit becomes its share of the first sum.
    """
    out = logits.new_empty(len(logits), 5, dtype=torch.float32)
    given = targets.long().contiguous(), largest.contiguous()
    _softmax("to_shares", out, logits, bias, *given, start, int(learn))
    return out.split(1, dim=1)
