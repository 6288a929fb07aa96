"""The random weights that a new model or adapter starts from."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from snuglm.config.spec import EMBEDDING, FINAL_NORM, HEAD, ModelSpec
from snuglm.core.seeds import derive

SMALL_STD = 0.02
# Where our own tokenizers have the tokens that mark chat turns.
LAST_TWO, MARKER_NORM = (-2, -1), 2.0


def first_weight(
    name: str,
    shape: tuple[int, ...],
    spec: ModelSpec,
    seed: int,
    unit_embedding: bool,
    markers: Sequence[int] = LAST_TWO,
) -> Tensor:
    """A parameter's starting value: a function of its name, so that sharding does not change it.

    A unit-variance embedding learns fastest, but needs a rate of its own and a separate head.
    """
    if name.endswith((".bias", ".lora_b", ".lora_tokens")):
        return torch.zeros(shape)
    if len(shape) == 1:
        gain = torch.ones(shape)
        if name == FINAL_NORM and spec.tie:
            # Otherwise a tied head starts out sure that every token repeats itself.
            gain[1::2] = -1
        return gain
    if name == EMBEDDING:
        std = 1.0 if unit_embedding else SMALL_STD
    elif name == HEAD or name.endswith(("o_proj.weight", "down_proj.weight")):
        # Near zero: each block starts as the identity, yet every weight gets a gradient at once.
        std = 0.01 / math.sqrt(shape[1])
    else:
        std = (1.0 if unit_embedding else 0.5) / math.sqrt(shape[1])
    generator = torch.Generator().manual_seed(derive(seed, name))
    weight = torch.empty(shape).uniform_(-std * math.sqrt(3), std * math.sqrt(3), generator=generator)
    if name == (EMBEDDING if spec.tie else HEAD) and markers:
        # The tokens that mark chat turns are never pretrained. Left near zero, their rows would end
        # up as those of all unseen tokens, and LoRA, which cannot change them, could never learn to stop.
        rows = list(markers)
        weight[rows] *= MARKER_NORM / weight[rows].norm(dim=1, keepdim=True)
    return weight
