"""A dozen short passages of everyday English, written for this purpose, to notice what tuning spoils."""

from importlib.resources import files

import numpy as np

from snuglm.data.batches import Example
from snuglm.evals.text import each_loss
from snuglm.infer.loading import LoadedModel

# Tuning on any narrow task costs a little. Only a rise of the loss beyond this share is called worse.
TOLERATED_RISE = 0.1


def ordinary_losses(loaded: LoadedModel) -> tuple[list[float], int]:
    """Each passage's summed loss, and the tokens of all."""
    tokenizer, context = loaded.stored.tokenizer, loaded.stored.spec.context
    passages = files(__package__).joinpath("ordinary_text.txt").read_text("utf-8").strip().split("\n\n")
    examples = [
        Example(np.array([tokenizer.start_id, *tokenizer.encode(each)][:context])) for each in passages
    ]
    middle = len(examples) // 2  # All in one pass would take more memory than is planned for.
    halves = examples[:middle], examples[middle:]
    losses = [loss for half in halves for loss in each_loss(loaded, half, max(each.targets for each in half))]
    return losses, sum(example.targets for example in examples)
