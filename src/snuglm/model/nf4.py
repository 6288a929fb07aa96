"""NF4 (Dettmers et al. 2023), equal to bitsandbytes': blocks of 64 weights, 4 bits each and one fp32 scale.

A block is stored as one row of 36 bytes, so a run of blocks is a single read.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from snuglm.model.frozen import scratch
from snuglm.model.fused import ops as fused

BLOCK, CODE_BYTES, BLOCK_BYTES = 64, 32, 36
# Quantiles of a normal distribution, with an exact zero.
LEVELS = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941),
    *(0.7229568362236023, 1.0),
)
CELLS_PER_UNIT, SMALLEST_SCALE = 64, 1e-38
# So many blocks are decoded at once on a CPU, where they then stay in its cache.
CACHED_BLOCKS = 16384


def quantize(weights: Tensor) -> Tensor:
    """The blocks of some weights in row order, on the CPU. The last block is filled up with zeros."""
    flat = weights.reshape(-1).float()
    blocks = F.pad(flat, (0, -len(flat) % BLOCK)).view(-1, BLOCK)
    scales = blocks.abs().amax(dim=1, keepdim=True)
    scaled = blocks.mul_(1 / scales.clamp(min=SMALLEST_SCALE)).view(-1)
    if rest := len(flat) % BLOCK:  # bitsandbytes divides a short last block, which rounds differently.
        scaled[-BLOCK:][:rest] = flat[-rest:] / scales[-1].clamp_(min=SMALLEST_SCALE)
    scaled.nan_to_num_().clamp_(-1, 1)
    # A cell is narrower than any level, so one comparison finishes the search. That is ten times as fast.
    levels = torch.tensor(LEVELS)
    bounds = (levels[:-1] + levels[1:]) / 2
    lowest = torch.bucketize((torch.arange(2 * CELLS_PER_UNIT + 1) - 0.5) / CELLS_PER_UNIT - 1, bounds)
    cells = scaled.add(1).mul_(CELLS_PER_UNIT).int()
    above = scaled > F.pad(bounds, (0, 1), value=2.0)[lowest].index_select(0, cells)
    codes = lowest.to(torch.uint8).index_select(0, cells).add_(above).view(-1, CODE_BYTES, 2)
    return torch.cat((codes[..., 0] << 4 | codes[..., 1], scales.view(torch.uint8)), dim=1)


@functools.cache
def _levels(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(LEVELS, dtype=torch.float32, device="cpu").to(device)


def dequantize_fused(blocks: Tensor, out: Tensor) -> None:
    """As `dequantize`, to the same bits."""
    fused.dequantize(blocks, _levels(blocks.device), out)


@functools.cache
def _pairs(device: torch.device) -> Tensor:
    """The two levels that each byte stands for."""
    with torch.inference_mode(False):
        levels = _levels(torch.device("cpu"))
        return torch.cartesian_prod(levels, levels).to(device)


def dequantize(blocks: Tensor, out: Tensor) -> None:
    """A row of `out` for each block. It is computed in fp32, and rounded once."""
    device, pairs = blocks.device, _pairs(blocks.device)
    codes, scales = blocks[:, :CODE_BYTES], blocks.view(torch.float32)[:, -1:]
    if device.type != "cpu":
        torch.mul(pairs.index_select(0, codes.int().view(-1)).view(-1, BLOCK), scales, out=out)
        return
    # A pair is looked up fastest as one 64-bit number, and by `gather`, which uses every thread.
    table = pairs.view(torch.float64).view(-1)
    room = scratch("levels", CACHED_BLOCKS * BLOCK, torch.float32, device).view(-1, BLOCK)
    index = scratch("codes", CACHED_BLOCKS * CODE_BYTES, torch.int64, device).view(-1, CODE_BYTES)
    for some, factors, target in zip(
        *(each.split(CACHED_BLOCKS) for each in (codes, scales, out)), strict=True
    ):
        levels = target if out.dtype == torch.float32 else room[: len(some)]
        places = index[: len(some)].copy_(some)
        torch.gather(table.expand(len(some), -1), 1, places, out=levels.view(torch.float64))
        target.copy_(levels.mul_(factors))
