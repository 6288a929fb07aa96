"""A dozen short passages of everyday English, written for this purpose, to notice what tuning spoils."""

from importlib.resources import files

import numpy as np
import torch

from snuglm.data.batches import Example
from snuglm.evals.text import each_loss
from snuglm.infer.loading import LoadedModel
from snuglm.runtime import policy

# Tuning on any narrow task costs a little. Only a rise of the loss beyond this share is called worse.
TOLERATED_RISE = 0.1


def ordinary_losses(loaded: LoadedModel) -> tuple[list[float], int]:
    """Each passage's summed loss, and the tokens of all."""
    tokenizer, context = loaded.stored.tokenizer, loaded.stored.spec.context
    passages = files(__package__).joinpath("ordinary_text.txt").read_text("utf-8").strip().split("\n\n")
    examples = [
        Example(np.array([tokenizer.start_id, *tokenizer.encode_once(each)][:context])) for each in passages
    ]
    middle = len(examples) // 2  # All in one pass would take more memory than is planned for.
    halves = examples[:middle], examples[middle:]
    network = loaded.network
    narrow = network.kernels.fused and policy.estimates_in_bf16(network.spec, loaded.hardware)
    with network.multiplying_in(torch.bfloat16 if narrow else network.dtype):
        losses = [x for half in halves for x in each_loss(loaded, half, max(each.targets for each in half))]
    return losses, sum(example.targets for example in examples)
