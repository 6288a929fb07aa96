"""Choosing the next token from its logits."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from snuglm.config.sampling import Sampling


class Sampler:
    """Draws on the host, so that a seed means the same on every device and in every batch."""

    def __init__(self, sampling: Sampling, bias: Mapping[int, float] | None = None) -> None:
        self.sampling, self.bias = sampling, bias or {}
        self.generator = torch.Generator()
        self.generator.manual_seed(self.generator.seed() if sampling.seed is None else sampling.seed)

    def penalties(self, prompt: Sequence[int], reply: Sequence[int]) -> dict[int, tuple[float, float]]:
        """By token: what its logit is divided by (multiplied, if negative), and what is then added."""
        sampling, shifts = self.sampling, dict(self.bias)
        if sampling.presence_penalty or sampling.frequency_penalty:
            for token, uses in Counter(reply).items():
                penalty = sampling.presence_penalty + uses * sampling.frequency_penalty
                shifts[token] = shifts.get(token, 0.0) - penalty
        factor = sampling.value("repetition_penalty")
        repeated = {*prompt, *reply} if factor != 1 else set()
        return {
            token: (factor if token in repeated else 1.0, shifts.get(token, 0.0))
            for token in repeated | shifts.keys()
        }

    def candidates(self, vocabulary: int) -> int:
        if self.sampling.value("temperature") == 0:
            return 1
        return min(int(self.sampling.value("top_k")) or vocabulary, vocabulary)

    def draw(self, scores: Tensor, tokens: Tensor) -> int | None:
        """From the candidates, likeliest first. None if the scores are not finite."""
        if not math.isfinite(scores[0]):
            return None
        if len(tokens) == 1:
            return int(tokens[0])
        value = self.sampling.value
        shares = torch.softmax((scores.double() - scores[0]) / value("temperature"), dim=0)
        # The token that crosses the threshold is kept, so there is always one.
        shares[(shares.cumsum(0) - shares >= value("top_p")) | (shares < value("min_p") * shares[0])] = 0
        return int(tokens[torch.multinomial(shares, 1, generator=self.generator)])


class Unfiltered(Sampler):
    """Draws from the whole vocabulary, as learning from the draws needs. It sorts nothing."""

    def quantile(self) -> float:
        return float(torch.rand((), generator=self.generator))


class Choice(NamedTuple):
    sampler: Sampler
    prompt: Sequence[int] = ()
    reply: Sequence[int] = ()


def choose(logits: Tensor, choices: Sequence[Choice]) -> list[int | None]:
    """A token for each row. Only the candidates leave the device, and all rows' at once."""
    unfiltered = [choice.sampler for choice in choices if isinstance(choice.sampler, Unfiltered)]
    if unfiltered:
        assert len(unfiltered) == len(choices)
        return _at_quantiles(
            logits / unfiltered[0].sampling.value("temperature"),
            [sampler.quantile() for sampler in unfiltered],
        )
    chosen: list[int | None] = [None] * len(choices)
    for rows, scores, tokens in candidates(logits, choices):
        scores, tokens = scores.cpu(), tokens.cpu()
        for at, row in enumerate(rows):
            chosen[row] = choices[row].sampler.draw(scores[at], tokens[at])
    return chosen


def _at_quantiles(logits: Tensor, quantiles: list[float]) -> list[int | None]:
    below = logits.softmax(-1).cumsum_(-1)
    totals = below[:, -1:]
    tokens = torch.searchsorted(
        below, totals * torch.tensor(quantiles)[:, None].to(logits.device), right=True
    )
    tokens = torch.where(totals.isfinite(), tokens.clamp_(max=below.shape[1] - 1), -1)
    return [None if token < 0 else token for token in tokens.flatten().cpu().tolist()]


def candidates(logits: Tensor, choices: Sequence[Choice]) -> list[tuple[list[int], Tensor, Tensor]]:
    """Rows, scores and tokens, for each number of candidates: a longer list would order ties differently."""
    logits = _penalised(logits, choices)
    groups = defaultdict(list)
    for row, choice in enumerate(choices):
        groups[choice.sampler.candidates(logits.shape[1])].append(row)
    found = []
    for count, rows in groups.items():
        own = logits if len(groups) == 1 else logits.index_select(0, torch.tensor(rows).to(logits.device))
        found.append((rows, *own.topk(count)))
    return found


def _penalised(logits: Tensor, choices: Sequence[Choice]) -> Tensor:
    changes = {
        row * logits.shape[1] + token: change
        for row, (sampler, prompt, reply) in enumerate(choices)
        for token, change in sampler.penalties(prompt, reply).items()
    }
    if not changes:
        return logits
    places, flat = torch.tensor(list(changes)).to(logits.device), logits.flatten()
    factors, shifts = torch.tensor(list(changes.values()), dtype=logits.dtype).to(logits.device).unbind(1)
    scores = flat.index_select(0, places)
    scores = torch.where(scores < 0, scores * factors, scores / factors) + shifts
    return flat.index_copy(0, places, scores).view_as(logits)


class Scored(NamedTuple):
    """By the model itself, before temperature and penalties."""

    token: int
    logprob: float
    likeliest: list[tuple[int, float]]


def score(logits: Tensor, tokens: Sequence[int], likeliest: int) -> list[Scored]:
    logprobs = logits.log_softmax(-1)
    own = logprobs.gather(1, torch.tensor(tokens)[:, None].to(logits.device)).flatten().tolist()
    values, ids = (part.tolist() for part in logprobs.topk(min(likeliest, logits.shape[1])))
    return [
        Scored(token, own[at], list(zip(ids[at], values[at], strict=True))) for at, token in enumerate(tokens)
    ]
