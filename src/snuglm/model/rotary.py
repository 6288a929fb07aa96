"""Rotary position tables, always in fp32: in half precision, nearby positions get the same angle."""

import math

import torch
from torch import Tensor

from snuglm.config.spec import ModelSpec


def frequencies(spec: ModelSpec) -> Tensor:
    exponents = torch.arange(0, spec.head_dim, 2, dtype=torch.float32, device="cpu") / spec.head_dim
    base = 1.0 / spec.rope_theta**exponents
    scaling = spec.rope_scaling
    if scaling is None:
        return base
    turns = scaling.original_context * base / (2 * math.pi)
    kept = ((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)).clamp(
        0, 1
    )
    return (1 - kept) * base / scaling.factor + kept * base


class Rotary:
    """Tables of shape (positions, 1, head size), grown on demand because a context can be very long."""

    def __init__(self, spec: ModelSpec) -> None:
        self.frequencies = frequencies(spec)
        self.tables: tuple[Tensor, Tensor] | None = None

    def __call__(self, start: int, stop: int, device: torch.device) -> tuple[Tensor, Tensor]:
        tables = self.tables  # Another lane may replace them meanwhile.
        if tables is None or len(tables[0]) < stop or tables[0].device != device:
            with torch.inference_mode(False):
                positions = torch.arange(max(256, 2 ** math.ceil(math.log2(stop))), dtype=torch.float32)
                angles = positions[:, None, None] * self.frequencies
                cos, sin = angles.cos(), angles.sin()
                tables = torch.cat((cos, cos), -1).to(device), torch.cat((-sin, sin), -1).to(device)
            self.tables = tables
        return tables[0][start:stop], tables[1][start:stop]
