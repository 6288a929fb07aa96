"""Dropout whose masks follow from a number given with each token.

So neither the micro-batch, the device count nor recomputation changes them, and no generator needs saving.
Looking masks up is also several times faster on a CPU than drawing them.
"""

import torch
from torch import Tensor

from snuglm.core.seeds import derive

MASKS = 4093  # A prime, so that every multiplier below permutes the table.


class Dropout:
    def __init__(self, rate: float, width: int, seed: int, device: torch.device) -> None:
        generator = torch.Generator().manual_seed(derive(seed, "dropout"))
        kept = torch.rand(MASKS, width, generator=generator) >= rate
        self.table = (kept / (1 - rate)).to(device)

    def mask(self, noise: Tensor, site: int) -> Tensor:
        """A (tokens, width) mask; `noise` holds a random number below 2**31 for each token."""
        return self.table.index_select(0, (noise // (site + 1) + site * noise) % MASKS)
