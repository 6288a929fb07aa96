"""Whether one model is better than another on the same rows, and what that rests on."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from snuglm.evals.metrics import Metric
from snuglm.evals.scores import Scored
from snuglm.evals.significance import FEWEST_ROWS, LEVEL, against_chance, paired_p

Word = Literal["better", "same", "worse"]
# Any step at all lowers every passage's loss by a trifle, which a paired test alone would call a change.
LEAST_CHANGE_OF_LOSS = 0.005
ENOUGH_ROWS, MOST_ROWS_DEALT = 20, 500


@dataclass(frozen=True)
class Verdict:
    word: Word
    because: str
    p: float | None = None
    too_few: bool = False
    ignores_prompts: bool = False  # Whether its gain is no more than guessing would give.


def judge(old: Scored, new: Scored, metrics: Sequence[Metric], groups: Sequence[int]) -> Verdict:
    """`groups` tells which questions are near-duplicates of each other."""
    if not metrics:
        return judge_loss(old.answers.nats, new.answers.nats, groups)
    metric = metrics[0]
    groups = [group for group, reply in zip(groups, new.answers.replies, strict=True) if reply is not None]
    changes = [now - was for was, now in zip(old.by_row[metric.name], new.by_row[metric.name], strict=True)]
    verdict = _paired(changes, groups, metric.name, "rows")
    if verdict.word == "better" and (guessing := _score_by_guessing(new, metric, groups)) is not None:
        because = (
            f"{verdict.because} But dealt out to the rows at random, its replies score {guessing:.0%}, "
            "so it has learned their form and not the task."
        )
        return Verdict("same", because, verdict.p, ignores_prompts=True)
    return verdict


def judge_loss(
    old: Sequence[float], new: Sequence[float], groups: Sequence[int], least: float = LEAST_CHANGE_OF_LOSS
) -> Verdict:
    """By each passage's summed loss, which does not depend on how a tokenizer cuts it."""
    verdict = _paired([was - now for was, now in zip(old, new, strict=True)], groups, "the loss", "passages")
    if verdict.word != "same" and abs(sum(new) - sum(old)) < least * sum(old):
        return Verdict(
            "same", f"The loss changed by less than {least:.1%}, on {len(old):,} passages.", verdict.p
        )
    return verdict


def judge_pairs(gains: Sequence[float], groups: Sequence[int]) -> Verdict:
    """By whether each chosen reply gained on the rejected one. By how much, long replies would decide."""
    return _paired([(gain > 0) - (gain < 0) for gain in gains], groups, "the chosen reply's lead", "pairs")


def _paired(gains: Sequence[float], groups: Sequence[int], measure: str, unit: str) -> Verdict:
    distinct, p = len(set(groups)), paired_p(gains, groups)
    up, down = sum(gain > 0 for gain in gains), sum(gain < 0 for gain in gains)
    counts = f"By {measure}, {up:,} of {len(gains):,} {unit} got better and {down:,} worse"
    if distinct < len(gains):
        counts += f" ({distinct:,} are distinct)"
    if distinct < FEWEST_ROWS:
        return Verdict(
            "same", f"{counts}. That is too few {unit} to tell: it takes {FEWEST_ROWS}.", too_few=True
        )
    chance = "p < 0.001" if p < 0.001 else f"p = {p:.2g}"
    if p <= LEVEL:
        return Verdict("better" if sum(gains) > 0 else "worse", f"{counts}; in a paired test, {chance}.", p)
    because = f"{counts}, which is within chance; in a paired test, {chance}."
    if distinct < ENOUGH_ROWS:
        return Verdict("same", f"{because} These are too few {unit} to show any but a large change.", p, True)
    return Verdict("same", because, p)


def _score_by_guessing(new: Scored, metric: Metric, groups: Sequence[int]) -> float | None:
    """None if the replies suit their own rows more than others, or if the rows all want the same.

    A user's function is not tried: it need not look at the row, and may be slow.
    """
    chosen = list({group: at for at, group in enumerate(groups)}.values())[:MOST_ROWS_DEALT]
    references = [new.questions[at].reference for at in chosen]
    if not metric.built_in:
        return None

    def dealt(replies: Sequence[str]) -> tuple[float, float]:
        return against_chance(lambda reply, row: metric.score(replies[reply], references[row]), len(chosen))

    def total(replies: Sequence[str]) -> float:
        return sum(map(metric.score, replies, references))

    replies, expected = [new.replies[at] for at in chosen], [each.expected for each in references]
    mean, p = dealt(replies)
    if p <= LEVEL / 2 or total(replies) == len(chosen):
        return None
    # With few rows of other kinds, not even the right replies pass. Then it must beat the commonest one.
    commonest = [statistics.mode(expected)] * len(chosen)
    if total(commonest) == len(chosen) or (
        total(replies) > total(commonest) and dealt(expected)[1] > LEVEL / 2
    ):
        return None
    return mean
