"""First weights with which a model copies from its context: an induction circuit (Olsson et al. 2022).

A small model takes many millions of tokens to find one by itself, and improves one that is there at once.
A head of the first block notes at each position which token came before it. A head of the last block looks
for the positions that came after the current token, and votes for the tokens that it finds there.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from snuglm.config.spec import ModelSpec
from snuglm.model.rotary import frequencies

# The fastest rotary pairs, which tell neighbouring positions apart.
FAST_PAIRS = 3
# The gains of the two heads' QK norms, which set how sharply they attend.
LOOKING_BACK_GAIN, MATCHING_GAIN = 2.0, 1.5
VOTE = 0.14
# The vote shares its channels, and is written so much louder than what they hold.
LOUDNESS = 2.0
# Tokens that the text lacks are all alike. Weighing more, they would make the others' codes too loud.
ABSENT_SHARE = 0.1
LEAST_VARIANCE = 0.01  # For a vocabulary with fewer tokens than the code has directions.
# What is left of the two heads' random weights, so that all of them get a gradient.
REMAINDER = 0.1


@dataclass(frozen=True)
class Channels:
    """What each part of the residual stream holds at the start. Training is free to change that."""

    bigram: slice  # What tends to follow the token. Its main directions are also the token's code.
    previous: slice  # The start of the code of the token before it.
    copied: slice  # The code of the token voted for, over the others.
    constant: int = 0

    @classmethod
    def of(cls, spec: ModelSpec) -> "Channels":
        previous = spec.width - matched_size(spec)
        copied = spec.width - code_size(spec)
        return cls(slice(1, previous), slice(previous, spec.width), slice(copied, spec.width))


def code_size(spec: ModelSpec) -> int:
    return min(spec.head_dim, spec.width // 2)


def matched_size(spec: ModelSpec) -> int:
    """Codes are matched in the slower half of a head's rotary pairs, which distance hardly turns."""
    return 2 * (code_size(spec) // 4)


def fit_coder(spec: ModelSpec, embedding: Tensor, occurs: Tensor) -> Tensor:
    """What turns the bigram channels into a code of unit variance, in which like tokens are near."""
    rows = embedding[:, Channels.of(spec).bigram]
    absent = min(1.0, ABSENT_SHARE * int(occurs.sum()) / max(1, int((~occurs).sum())))
    weights = torch.where(occurs, 1.0, absent)
    variances, directions = torch.linalg.eigh(rows.T * weights @ rows / weights.sum())
    return (directions * variances.clamp(min=LEAST_VARIANCE).rsqrt()).T.flip(0)[: code_size(spec)]


def wire_tables(spec: ModelSpec, coder: Tensor, embedding: Tensor, head: Tensor) -> None:
    channels = Channels.of(spec)
    embedding[:, channels.previous] = 0
    head[:, channels.copied] += VOTE * F.normalize(embedding[:, channels.bigram] @ coder.T, dim=1)


def wire_attention(spec: ModelSpec, coder: Tensor, layer: int, part: str, weight: Tensor) -> None:
    """Change the first head's share of a weight such as `q_proj`, if the circuit runs through it."""
    if layer not in (0, spec.layers - 1):
        return
    channels, size, half = Channels.of(spec), matched_size(spec), spec.head_dim // 2
    fast = [*range(FAST_PAIRS), *range(half, half + FAST_PAIRS)]
    slow = [*range(half - size // 2, half), *range(2 * half - size // 2, 2 * half)]
    if part in ("q_proj", "k_proj", "v_proj"):
        weight[: spec.head_dim] *= REMAINDER
    carried = len(coder) if layer else size
    if part == "v_proj":
        weight[:carried, channels.bigram] = coder[:carried]
    elif part == "o_proj" and layer:
        weight[channels.copied, :carried] = LOUDNESS * torch.eye(carried)
    elif part == "o_proj":
        weight[channels.previous, :carried] = torch.eye(carried)
    elif part in ("q_norm", "k_norm"):
        weight[slow if layer else fast] = MATCHING_GAIN if layer else LOOKING_BACK_GAIN
    elif layer and part == "q_proj":
        weight[slow, channels.bigram] = 2 * coder[:size]
    elif layer:
        weight[slow, channels.previous] = 2 * torch.eye(size)
    else:
        # Both are constant, and the query is turned back by one position.
        angles = frequencies(spec)[:FAST_PAIRS] * (-1 if part == "q_proj" else 0)
        weight[fast, channels.constant] = 2 * torch.cat((angles.cos(), angles.sin()))
