"""Returning the heap's holes to the system in the course of a CPU's pass, where memory is short.

A tensor under 1 MiB is not returned when it is freed, and each block leaves about eight such holes.
Returning every small tensor at once would cost a quarter of the speed in page faults.
"""

from typing import Any

from torch import nn

from snuglm.core.units import MIB
from snuglm.model.causal_lm import CausalLM
from snuglm.runtime.host import release_freed_memory, resident_sizes

# Holes stay until they raise the process so far above the most that it has needed.
MOST_WASTED = 16 * MIB


class Trimmer:
    def __init__(self) -> None:
        self.needed = 0

    def watch(self, model: CausalLM) -> None:
        for block in model.blocks:
            block.register_forward_hook(self._after_block)

    def _after_block(self, block: nn.Module, inputs: Any, output: Any) -> None:
        stream = output[0] if isinstance(output, tuple | list) else output
        if stream.requires_grad:
            self.trim()
            stream.register_hook(lambda grad: self.trim())

    def trim(self) -> None:
        if resident_sizes()[0] > self.needed + MOST_WASTED:
            release_freed_memory()
            self.needed = max(self.needed, resident_sizes()[0])
