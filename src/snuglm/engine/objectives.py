"""What a step minimises."""

from collections.abc import Sequence

from torch import Tensor

from snuglm.data.batches import Example
from snuglm.engine.microbatch import MicroBatch
from snuglm.model.causal_lm import CausalLM
from snuglm.model.frozen import dense
from snuglm.model.loss import summed_loss


class Objective:
    """The cross-entropy of the targets, unless a method overrides it.

    The loss is summed over the passes and divided once, so the micro-batch changes nothing that is learned.
    """

    together = 1  # So many consecutive examples always share a pass, in their order.

    def count(self, examples: Sequence[Example]) -> int:
        """What divides the summed loss of these examples."""
        return sum(example.targets for example in examples)

    def loss(self, model: CausalLM, part: MicroBatch) -> Tensor:
        """The summed loss of one pass. It must not wait for the device."""
        hidden = model.hidden(part.tokens, lengths=part.lengths, noise=part.noise, where=part.where)
        head, offsets = model.head.weights().weight, None
        if part.shortlist:
            ids, offsets = part.shortlist
            head = dense(head, model.head.weight.dtype).index_select(0, ids)
        return summed_loss(
            hidden, head, part.targets, model.dtype, model.kernels.loss_rows, offsets, part.counted
        )
