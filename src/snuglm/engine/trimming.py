"""Returning the heap's holes to the system in the course of a CPU's pass, where memory is short.

A tensor under `policy.reused_bytes` is not returned when it is freed, and each block leaves about eight such
holes. Returning every tensor at once would cost up to half of the speed in page faults.
"""

from typing import Any

from torch import Tensor, nn

from snuglm.config.recipe import Recipe
from snuglm.core.units import MIB
from snuglm.model.causal_lm import CausalLM
from snuglm.runtime.host import release_freed_memory, resident_sizes

# Holes stay until they raise the process so far above the most that it has needed.
MOST_WASTED = 16 * MIB


def _stream(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple | list) else output


def _release_in_backward(block: nn.Module, inputs: Any, output: Any) -> None:
    if (stream := _stream(output)).requires_grad:
        stream.register_hook(lambda grad: release_freed_memory())


class Trimmer:
    def __init__(self) -> None:
        self.needed = 0

    def watch(self, model: CausalLM, recipe: Recipe) -> None:
        for block in model.blocks:
            block.register_forward_hook(self._after_block)
        # A table's gradient, the update and the cache of rollouts would come on top of the holes.
        if recipe.group_size or not recipe.adapter:
            lowest = recipe.adapter.blocks_skipped(model.spec.matrices()) if recipe.adapter else 0
            model.blocks[lowest].register_forward_hook(_release_in_backward)

    def _after_block(self, block: nn.Module, inputs: Any, output: Any) -> None:
        if (stream := _stream(output)).requires_grad:
            self.trim()
            stream.register_hook(lambda grad: self.trim())

    def trim(self) -> None:
        if resident_sizes()[0] > self.needed + MOST_WASTED:
            release_freed_memory()
            self.needed = max(self.needed, resident_sizes()[0])
