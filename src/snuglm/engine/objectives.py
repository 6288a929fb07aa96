"""What a step minimises. Imports no torch, so that a method can subclass it at no cost."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from snuglm.data.batches import Example

if TYPE_CHECKING:
    from torch import Tensor

    from snuglm.engine.microbatch import MicroBatch
    from snuglm.model.causal_lm import CausalLM


class Objective:
    """The cross-entropy of the targets, unless a method overrides it.

    The loss is summed over the passes and divided once, so the micro-batch changes nothing that is learned.
    """

    together = 1  # So many consecutive examples always share a pass, in their order.

    @property
    def is_cross_entropy(self) -> bool:
        """Only then can the loss be read as bits per byte."""
        return type(self).loss is Objective.loss

    def count(self, examples: Sequence[Example]) -> int:
        """What divides the summed loss of these examples."""
        return sum(example.targets for example in examples)

    def needed(self, examples: Sequence[Example]) -> Sequence[Example]:
        """Those of a batch that can add to its loss, and at least one. The others are only counted."""
        return examples

    def loss(self, model: "CausalLM", part: "MicroBatch") -> "Tensor":
        """The summed loss of one pass. It must not wait for the device."""
        noise = part.noise if model.draws_errors else None
        noise = noise if noise is None or part.where is None else noise[part.where]
        return model.cross_entropy(part.hidden(model), part.targets, part.shortlist, part.counted, noise)
