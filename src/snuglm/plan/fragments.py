"""What the holes of a kept heap add to a CPU's step. The numbers are fitted on settings drawn at random."""

import math
from typing import NamedTuple

from snuglm.config.recipe import Recipe
from snuglm.config.spec import ModelSpec
from snuglm.core.units import MIB
from snuglm.runtime import policy
from snuglm.runtime.hardware import Hardware
from snuglm.runtime.host import LARGEST_KEPT

# The holes that each block leaves grow with the residual stream up to this size.
LARGEST_IN_BLOCKS = 2 * MIB
# The heap grows by this much more over this many steps, as validation and new shapes leave holes and kernels.
CREEP, STEPS_OF_CREEP = 40 * MIB, 400


class Holes(NamedTuple):
    share: float  # Of the bytes that a step takes and frees again.
    # Tensors of the residual stream's size: in all, for each block, and for each if gradients outlive a pass.
    stranded: float
    per_block: float
    accumulating: float
    filled: int  # By small objects.


def _holes(recipe: Recipe, precision: str, hardware: Hardware, spec: ModelSpec) -> Holes:
    """Under an adapter, no large gradients outlive the activations. Fused kernels make fewer temporaries."""
    fused, own = (each(spec, precision, hardware) for each in (policy.fused, policy.own_products))
    if hardware.tidy_heap and recipe.adapter:
        return Holes(0.02, 6, 0.3 if own else 1, 4 if precision == "fp32" else 1, 12 * MIB)
    if hardware.tidy_heap:
        return Holes(0.16, 4, 1.3 if fused else 3.3, 3.3, 20 * MIB)
    if recipe.adapter or precision != "fp32":
        return Holes(0.25 if recipe.adapter else 0.35, 20, 0, 0, 16 * MIB)
    return Holes(0.24, 28, 5.4, 7.6, 14 * MIB)


def wasted_bytes(
    spec: ModelSpec,
    recipe: Recipe,
    precision: str,
    hardware: Hardware,
    churned: float,
    stream: int,
    later: int,
    blocks: int,
) -> float:
    """Passes go back through so many `blocks`, with a residual `stream` of so many bytes.

    It has `later` bytes in those that come after another's gradients.
    The result can be negative in a tidy heap, where the process itself is smaller.
    """
    holes = _holes(recipe, precision, hardware, spec)
    wasted = holes.share * churned + holes.stranded * min(stream, LARGEST_KEPT) - holes.filled
    wasted += blocks * holes.per_block * min(stream, LARGEST_IN_BLOCKS)
    wasted += blocks * holes.accumulating * min(later, LARGEST_IN_BLOCKS)
    creep = CREEP * min(1, (recipe.steps or math.inf) / STEPS_OF_CREEP)
    return creep + (wasted if hardware.tidy_heap else max(0, wasted))
