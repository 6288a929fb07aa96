"""First weights with which a model copies from its context: an induction circuit (Olsson et al. 2022).

A small model takes many millions of tokens to find one by itself, and improves one that is there at once.
A head of the first block notes at each position which token came before it. A head of the last block looks
for the positions that came after the current token, and votes for the tokens that it finds there.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from snuglm.config.spec import ModelSpec
from snuglm.model.rotary import frequencies

# The fastest rotary pairs, which tell neighbouring positions apart.
FAST_PAIRS = 3
# The gains of the two heads' QK norms, which set how sharply they attend.
LOOKING_BACK_GAIN, MATCHING_GAIN = 2.0, 1.5
VOTE = 0.1
# What is left of the two heads' random weights, so that all of them get a gradient.
REMAINDER = 0.1


@dataclass(frozen=True)
class Channels:
    """What each part of the residual stream holds at the start. Training is free to change that."""

    bigram: slice
    token: slice  # A random code for the token.
    previous: slice  # The code of the token before it.
    copied: slice  # The code of the token voted for.
    constant: int = 0

    @classmethod
    def of(cls, spec: ModelSpec) -> "Channels":
        size = code_size(spec)
        first = spec.width - 3 * size
        token, previous, copied = (slice(start, start + size) for start in range(first, spec.width, size))
        return cls(slice(1, first), token, previous, copied)


def code_size(spec: ModelSpec) -> int:
    """Codes are matched in the slower half of a head's rotary pairs, which distance hardly turns."""
    return 2 * min(spec.head_dim // 4, spec.width // 10)


def wire_tables(spec: ModelSpec, embedding: Tensor, head: Tensor) -> None:
    """`embedding` holds random numbers, of which the tokens' codes are made."""
    channels = Channels.of(spec)
    codes = embedding[:, channels.token]
    codes.div_(codes.square().mean(1, keepdim=True).sqrt())
    embedding[:, channels.previous] = embedding[:, channels.copied] = 0
    head[:, channels.copied] = VOTE * codes


def wire_attention(spec: ModelSpec, layer: int, part: str, weight: Tensor) -> None:
    """Change the first head's share of a weight such as `q_proj`, if the circuit runs through it."""
    if layer not in (0, spec.layers - 1):
        return
    channels, size, half = Channels.of(spec), code_size(spec), spec.head_dim // 2
    fast = [*range(FAST_PAIRS), *range(half, half + FAST_PAIRS)]
    slow = [*range(half - size // 2, half), *range(2 * half - size // 2, 2 * half)]
    if part in ("q_proj", "k_proj", "v_proj"):
        weight[: spec.head_dim] *= REMAINDER
    if part == "v_proj":
        weight[:size, channels.token] = torch.eye(size)
    elif part == "o_proj":
        weight[channels.copied if layer else channels.previous, :size] = torch.eye(size)
    elif part in ("q_norm", "k_norm"):
        weight[slow if layer else fast] = MATCHING_GAIN if layer else LOOKING_BACK_GAIN
    elif layer:
        weight[slow, channels.token if part == "q_proj" else channels.previous] = 2 * torch.eye(size)
    else:
        # Both are constant, and the query is turned back by one position.
        angles = frequencies(spec)[:FAST_PAIRS] * (-1 if part == "q_proj" else 0)
        weight[fast, channels.constant] = 2 * torch.cat((angles.cos(), angles.sin()))
