"""Matrix products outside autograd, by the library that is fastest at them."""

import torch
from torch import Tensor

# In multiplications. A smaller product is over before oneDNN has found its kernel.
SMALLEST = 2**23
# oneDNN turns the first factor over before it multiplies, which only a long product repays.
SHORTEST_TURNED, LARGEST_TURNED = 512, 2**22
_onednn = False


def use_onednn(for_fp32: bool) -> None:
    """For this process, like PyTorch's own choices of kernel. It does so by itself only in half precision."""
    global _onednn
    _onednn = for_fp32


def _suits_onednn(a: Tensor, b: Tensor) -> bool:
    if not (_onednn and a.is_cpu and a.dtype == torch.float32 and a.numel() * b.shape[1] >= SMALLEST):
        return False
    # With gaps in the second factor, it falls back to a kernel that is hundreds of times slower.
    return b.is_contiguous() or b.T.is_contiguous()


def mm(a: Tensor, b: Tensor, room: Tensor | None = None) -> Tensor:
    """a @ b, which may be written into `room`."""
    if _suits_onednn(a, b):
        return torch.ops.mkldnn._linear_pointwise(a.detach(), b.detach().T, None, "none", [], "")
    return torch.mm(a, b) if room is None else torch.mm(a, b, out=room)


def addmm(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """total + a @ b, which may be written into `total`."""
    if _suits_onednn(a, b):
        return torch.ops.mkldnn._linear_pointwise.binary(a.detach(), total, b.detach().T, None, "add")
    return total.addmm_(a, b)


def add_narrow(wide: Tensor, narrow: Tensor) -> Tensor:
    """wide += narrow. A CPU would widen all of `narrow` first, in fresh memory."""
    rows = max(1, 2**17 // wide.shape[1] if wide.is_cpu else len(wide))
    for band, more in zip(wide.split(rows), narrow.split(rows), strict=True):
        band += more
    return wide


def summed_outer(a: Tensor, b: Tensor) -> Tensor:
    """a.T @ b: a weight's gradient. A CPU is faster with the narrower factor first."""
    narrow, wide = sorted((a.shape[1], b.shape[1]))
    turned = (
        _suits_onednn(a.T, b)
        and a.is_contiguous()
        and wide >= SHORTEST_TURNED
        and narrow * wide <= LARGEST_TURNED
    )
    product = mm if turned else torch.mm
    if a.is_cpu and a.shape[1] == wide > narrow and (turned or 16 * narrow <= wide <= 2**14):
        return product(b.T, a).T.contiguous()
    return product(a.T, b)
