"""The rates to expect of a device before it has been measured."""

import contextlib
import functools
from dataclasses import dataclass

from snuglm.config.execution import BYTES
from snuglm.config.recipe import Recipe
from snuglm.config.spec import ModelSpec
from snuglm.core.errors import UserError
from snuglm.runtime.cards import named
from snuglm.runtime.hardware import Hardware

# What a good kernel reaches of a maker's peak.
ACHIEVED = 0.7
OPERATORS_PER_BLOCK, ADAPTER_OPERATORS, DECODING_OPERATORS = 200, 100, 100
FUSED_OPERATORS = 170, 60, 60  # The same three with the fused kernels: estimates, not timed on a card.


@dataclass(frozen=True)
class Rates:
    flops: dict[str, float]  # By native precision.
    bandwidth: float
    operator_seconds: float
    attention_cost: float  # How much slower attention's arithmetic is than a product's.
    half_size: int  # The side of a matrix whose products run at half the rate.

    def products(self, precision: str, width: int, rows: int) -> float:
        best = self.flops.get(precision, self.flops["fp32"] / 20)
        return best / (1 + self.half_size / width + self.half_size / max(1, rows))


@functools.cache
def nominal_rates(hardware: Hardware) -> Rates:
    if hardware.is_cpu:
        cores = hardware.threads**0.9
        flops = {each: cores * (75e9 if each == "fp32" else 200e9) for each in hardware.native}
        return Rates(flops, cores * 24e9, 5e-6, 2.5, 16)
    card = hardware if hardware.rated_flops else _like(hardware)
    rated = dict(card.rated_flops)
    flops = {each: ACHIEVED * rated.get(each, max(rated.values())) for each in hardware.native}
    return Rates(flops, ACHIEVED * card.rated_bandwidth, 12e-6, 2.0 if hardware.flash else 4.0, 128)


def operators_in_block(recipe: Recipe, hardware: Hardware) -> int:
    """What a GPU's host launches in both passes, by their time on an H100."""
    unfused = OPERATORS_PER_BLOCK, ADAPTER_OPERATORS, DECODING_OPERATORS
    block, adapters, decoding = FUSED_OPERATORS if hardware.fused else unfused
    return block + adapters + decoding * (recipe.frozen_dtype not in BYTES) if recipe.adapter else block


def moved_in_block(spec: ModelSpec, precision: str, fused: bool) -> int:
    """The bytes that a token's forward and backward passes read and write, uncompiled."""
    heads = (spec.heads + spec.kv_heads) * spec.head_dim
    if fused:
        return 100 * spec.width + 30 * heads + 12 * BYTES[precision] * spec.mlp
    return 160 * spec.width + 100 * heads + 18 * BYTES[precision] * spec.mlp


def _like(hardware: Hardware) -> Hardware:
    """The listed card whose name this one's begins with, or a modest one."""
    words = hardware.name.replace("-", " ").split()
    for count in range(len(words), 0, -1):
        with contextlib.suppress(UserError):
            return named(" ".join(words[:count]))
    return named("M1" if hardware.kind == "mps" else "RTX 3060")
