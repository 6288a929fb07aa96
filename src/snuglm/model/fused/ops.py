"""The kernels as functions of tensors, outside autograd."""

import functools
from typing import Any

import torch
from torch import Tensor

from snuglm.core.errors import first_line
from snuglm.core.events import Notice, Reporter
from snuglm.model.fused import cpu, cuda
from snuglm.model.fused.calling import Argument


def runs_on(device: torch.device, report: Reporter) -> bool:
    if cause := _failure(device):
        remedy = "Set SNUG_FUSED_KERNELS=0, so that the plan counts on those."
        text = f"Could not run the fused kernels ({cause}), so PyTorch's are used. {remedy}"
        report(Notice(text, warning=True))
    return not cause


@functools.cache
def _failure(device: torch.device) -> str | None:
    """Why a kernel cannot be compiled, loaded or run here."""
    try:
        found = gated(ones := torch.ones(8, dtype=torch.float32, device=device), ones).tolist()
    except (ImportError, OSError, RuntimeError) as error:
        return first_line(error)[:160] or type(error).__name__
    return None if all(0.73 < each < 0.732 for each in found) else "a trial gave a wrong result"


def _on(x: Tensor) -> Any:
    return cuda if x.is_cuda else cpu


def _dense(x: Tensor) -> Tensor:
    """Without gaps, and where a card can read several numbers at once."""
    if x.is_contiguous() and x.data_ptr() % 32 == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _wide(x: Tensor | None) -> Tensor | None:
    return None if x is None else _dense(x.float())


def _gain(gain: Tensor | None) -> Tensor | None:
    return None if gain is None else _dense(_on(gain).as_gain(gain))


def _like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)


def _by_rows(name: str, x: Tensor, gain: Tensor | None, *arguments: Argument, teams: int = 0) -> None:
    """`x` has the rows, and the products' type."""
    width, rows = x.shape[-1], x.numel() // x.shape[-1]
    dtypes = x.dtype, (x if gain is None else gain).dtype
    _on(x).by_rows(name, dtypes, width, teams or rows, *arguments, rows)


def _backward(
    name: str, out: Tensor, grad: Tensor, gain: Tensor | None, gain_needed: bool, *others: Argument
) -> tuple[Tensor, Tensor | None]:
    """Each team leaves its part of the gain's gradient."""
    width = grad.shape[-1]
    teams = _on(grad).summing_teams(width, grad.numel() // width) if gain_needed else 0
    parts = grad.new_empty(teams, width, dtype=torch.float32) if gain_needed else None
    _by_rows(name, grad, gain, out, parts, _dense(grad), *others, teams=teams)
    return out, None if parts is None or gain is None else parts.sum(0).to(gain.dtype)


def normed(x: Tensor, gain: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    _by_rows("normed", out := _like(x, dtype), gain, out, _wide(x), _gain(gain), float(eps))
    return out


def normed_backward(
    grad: Tensor, x: Tensor, gain: Tensor, eps: float, gain_needed: bool, other: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The gradients of `x`, with an `other` that it has added, and of the gain."""
    given = _wide(other), _wide(x), _gain(gain), float(eps)
    return _backward("normed_backward", _like(x, torch.float32), grad, gain, gain_needed, *given)


def _rotation(x: Tensor, gain: Tensor | None, eps: float, cos: Tensor, sin: Tensor) -> tuple[Argument, ...]:
    return _gain(gain), float(eps), _wide(cos), _wide(sin), x.shape[2], x.shape[1]


def rotated(x: Tensor, gain: Tensor | None, eps: float, cos: Tensor, sin: Tensor) -> Tensor:
    """As `plain.norm_and_rotate`."""
    _by_rows("rotated", x, gain, out := _like(x), _dense(x), *_rotation(x, gain, eps, cos, sin))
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
    given = None if x is None else _dense(x), *_rotation(grad, gain, eps, cos, sin)
    return _backward("rotated_backward", _like(grad), grad, gain, gain_needed, *given)


def added(x: Tensor, branch: Tensor) -> Tensor:
    _on(x).by_numbers("added", branch.dtype, out := _like(x, torch.float32), _wide(x), _dense(branch))
    return out


def gated(gate: Tensor, up: Tensor) -> Tensor:
    _on(gate).by_numbers("gated", gate.dtype, out := _like(gate), _dense(gate), _dense(up))
    return out


def gated_backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of both. `grad` is used up."""
    grads = _dense(grad), _like(up)
    _on(gate).by_numbers("gated_backward", gate.dtype, *grads, _dense(gate), _dense(up))
    return grads


def dequantize(blocks: Tensor, levels: Tensor, out: Tensor) -> None:
    """As `nf4.dequantize`. Its blocks need only begin at a whole word."""
    _on(out).by_numbers("dequantized", out.dtype, target := _dense(out), blocks.contiguous(), levels)
    if target is not out:
        out.copy_(target)


def _softmax(name: str, out: Tensor, logits: Tensor, bias: Tensor | None, *others: Argument) -> None:
    assert _dense(logits) is logits
    _on(logits).softmax(name, out, logits, _wide(bias), *others)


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
