"""NF4 (Dettmers et al. 2023), equal to bitsandbytes': blocks of 64 weights, 4 bits each and one fp32 scale.

A block is stored as one row of 36 bytes, so a run of blocks is a single read.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from snuglm.model.frozen import FrozenWeight, scratch

BLOCK, CODE_BYTES, BLOCK_BYTES = 64, 32, 36
# Quantiles of a normal distribution, with an exact zero.
LEVELS = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941),
    *(0.7229568362236023, 1.0),
)
CELLS_PER_UNIT = 64


def quantize(weights: Tensor) -> Tensor:
    """The blocks of some weights in row order, on the CPU. The last block is filled up with zeros."""
    flat = weights.reshape(-1).float()
    blocks = F.pad(flat, (0, -len(flat) % BLOCK)).view(-1, BLOCK)
    scales = blocks.abs().amax(dim=1, keepdim=True)
    scaled = blocks.mul_(1 / scales.clamp(min=1e-38)).nan_to_num_().clamp_(-1, 1).view(-1)
    # A cell is narrower than any level, so one comparison finishes the search. That is ten times as fast.
    levels = torch.tensor(LEVELS)
    bounds = (levels[:-1] + levels[1:]) / 2
    lowest = torch.bucketize((torch.arange(2 * CELLS_PER_UNIT + 1) - 0.5) / CELLS_PER_UNIT - 1, bounds)
    cells = scaled.add(1).mul_(CELLS_PER_UNIT).int()
    above = scaled > F.pad(bounds, (0, 1), value=2.0)[lowest].index_select(0, cells)
    codes = lowest.to(torch.uint8).index_select(0, cells).add_(above).view(-1, CODE_BYTES, 2)
    return torch.cat((codes[..., 0] << 4 | codes[..., 1], scales.view(torch.uint8)), dim=1)


@functools.cache
def _pairs(device: torch.device) -> Tensor:
    """The two levels that each byte stands for, as one 64-bit number, which is the fastest to look up."""
    with torch.inference_mode(False):
        levels = torch.tensor(LEVELS, device="cpu")
        return torch.cartesian_prod(levels, levels).view(torch.int64).view(-1).to(device)


def dequantize(blocks: Tensor) -> Tensor:
    """Flat and in fp32, valid until the next call."""
    count, device = len(blocks), blocks.device
    codes = scratch("codes", count * CODE_BYTES, torch.int32, device)
    codes.view(count, CODE_BYTES).copy_(blocks[:, :CODE_BYTES])
    pairs = torch.index_select(
        _pairs(device), 0, codes, out=scratch("levels", len(codes), torch.int64, device)
    )
    scales = blocks.view(torch.float32)[:, -1:]
    return pairs.view(torch.float32).view(count, BLOCK).mul_(scales).view(-1)


class Nf4Weight(FrozenWeight):
    """`blocks` may be on the device, or streamed."""

    def __init__(self, shape: tuple[int, int], blocks: FrozenWeight) -> None:
        super().__init__(shape, torch.float32, blocks.device)
        self.blocks = blocks

    def rows(self, start: int, stop: int, use: str) -> Tensor:
        first, last = start * self.shape[1], stop * self.shape[1]
        flat = dequantize(self.blocks.rows(first // BLOCK, -(-last // BLOCK), use))
        return flat[first % BLOCK :][: last - first].view(stop - start, self.shape[1])
