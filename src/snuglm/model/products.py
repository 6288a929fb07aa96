"""Matrix products outside autograd, by the library that is fastest at them."""

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor

from snuglm.model.fused.products import SIZES, summed

# In multiplications. A smaller product is over before oneDNN has found its kernel.
SMALLEST = 2**23
# oneDNN turns the first factor over before it multiplies, which only a long product repays.
SHORTEST_TURNED, LARGEST_TURNED = 512, 2**22
# Dealing out columns gains nothing with more rows, with rows beyond twice a thread's columns, or where the
# second factor has fewer elements.
MOST_ROWS_BY_COLUMNS, SMALLEST_BY_COLUMNS = 400, 2**16
LARGEST_RESULT_BY_COLUMNS = 2**22  # It is held twice.
_onednn = _by_columns = _wide_results = _own = False


def choose_for_fp32(onednn: bool, by_columns: bool) -> None:
    """For this process, like PyTorch's own choices of kernel. It takes oneDNN only in half precision."""
    global _onednn, _by_columns
    _onednn, _by_columns = onednn, by_columns


def choose_own(own: bool) -> None:
    """Whether a CPU takes snuglm's own kernel, before all others."""
    global _own
    _own = own


def is_own(a: Tensor) -> bool:
    """Of a product with this first factor."""
    return _own and a.is_cpu and a.dtype in SIZES


def choose_for_half(wide_results: bool) -> None:
    """Whether a GPU writes a product of half precision in fp32, which saves converting it."""
    global _wide_results
    _wide_results = wide_results


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """For snuglm's own arithmetic inside a model of transformers."""
    is_known = torch.amp.is_autocast_available(device.type)
    return torch.autocast(device.type, enabled=False) if is_known else contextlib.nullcontext()


def _suits_onednn(a: Tensor, b: Tensor) -> bool:
    if not (_onednn and a.is_cpu and a.dtype == torch.float32 and a.numel() * b.shape[1] >= SMALLEST):
        return False
    # With gaps in the second factor, it falls back to a kernel that is hundreds of times slower.
    return b.is_contiguous() or b.T.is_contiguous()


def _suits_columns(a: Tensor, b: Tensor) -> bool:
    if not (_by_columns and a.is_cpu and a.dtype == torch.float32 and b.numel() >= SMALLEST_BY_COLUMNS):
        return False
    rows, columns, threads = len(a), b.shape[1], torch.get_num_threads()
    most = min(MOST_ROWS_BY_COLUMNS, 2 * columns // threads, LARGEST_RESULT_BY_COLUMNS // columns)
    return threads > 1 and 1 < rows <= most


def _in_columns(write: Callable[[Tensor, Tensor], Tensor], out: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Each thread takes columns of `b`, and so copies only those into blocks."""
    threads = torch.get_num_threads()
    even = b.shape[1] - b.shape[1] % threads
    shares = b[:, :even].unflatten(1, (threads, -1)).transpose(0, 1)
    found = torch.bmm(a.expand(threads, -1, -1), shares)
    write(out[:, :even].unflatten(1, (threads, -1)), found.transpose(0, 1))
    if even < b.shape[1]:
        write(out[:, even:], torch.mm(a, b[:, even:]))
    return out


def mm(a: Tensor, b: Tensor, room: Tensor | None = None) -> Tensor:
    """a @ b, which may be written into `room`."""
    if is_own(a):
        return summed(a.new_empty(len(a), b.shape[1]) if room is None else room, [(a, b, 1.0)], a.dtype)
    if _suits_onednn(a, b):
        return torch.ops.mkldnn._linear_pointwise(a.detach(), b.detach().T, None, "none", [], "")
    if _suits_columns(a, b):
        return _in_columns(Tensor.copy_, a.new_empty(len(a), b.shape[1]) if room is None else room, a, b)
    return torch.mm(a, b) if room is None else torch.mm(a, b, out=room)


def addmm(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """total + a @ b, which may be written into `total`."""
    if is_own(a):
        return summed(total, [(a, b, 1.0)], a.dtype, total)
    if _suits_onednn(a, b):
        return torch.ops.mkldnn._linear_pointwise.binary(a.detach(), total, b.detach().T, None, "add")
    return _in_columns(Tensor.add_, total, a, b) if _suits_columns(a, b) else total.addmm_(a, b)


def add_narrow(wide: Tensor, narrow: Tensor) -> Tensor:
    """wide += narrow. A CPU would widen all of `narrow` first, in fresh memory."""
    rows = max(1, 2**17 // wide.shape[1] if wide.is_cpu else len(wide))
    for band, more in zip(wide.split(rows), narrow.split(rows), strict=True):
        band += more
    return wide


def add_outer(wide: Tensor, a: Tensor, b: Tensor) -> None:
    """wide += a.T @ b, where `wide` is fp32."""
    if is_own(a):
        summed(wide, [(a.T, b, 1.0)], a.dtype, wide)
    elif a.dtype == torch.float32:
        wide.addmm_(a.T, b)
    else:
        add_narrow(wide, a.T @ b)


def summed_outer(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """a.T @ b: a weight's gradient. A CPU is faster with the narrower factor first."""
    if is_own(a) and dtype in SIZES:
        return summed(a.new_empty(a.shape[1], b.shape[1], dtype=dtype), [(a.T, b, 1.0)], a.dtype)
    if _wide_results and a.is_cuda and dtype == torch.float32 != a.dtype:
        return torch.mm(a.T, b, out_dtype=dtype)
    narrow, wide = sorted((a.shape[1], b.shape[1]))
    turned = (
        _suits_onednn(a.T, b)
        and a.is_contiguous()
        and wide >= SHORTEST_TURNED
        and narrow * wide <= LARGEST_TURNED
    )
    product = mm if turned else torch.mm
    if a.is_cpu and a.shape[1] == wide > narrow and (turned or 16 * narrow <= wide <= 2**14):
        return product(b.T, a).T.contiguous().to(dtype)
    return product(a.T, b).to(dtype)
