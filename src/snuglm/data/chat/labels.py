"""Replies that are labels: a few short ones, each of which many rows have."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from snuglm.data.batches import Example
from snuglm.data.chat.example_file import Selection

# Replies are labels if each has so many rows on average.
ROWS_OF_A_LABEL, MOST_LABELS = 3, 32
# Two labels are often a judgement, such as which of two is greater, which all blocks learn sooner.
FEWEST_LABELS = 3
LONGEST_LABEL = 12  # In tokens, with the end of the turn.
# Repeats bring a rare label towards this share of the mean label's rows. With more, common ones suffer.
FAIR_SHARE = 0.75


def _reply(example: Example) -> bytes:
    return example.tokens[example.trained].tobytes()


def are_labels(examples: Sequence[Example]) -> bool:
    if any(each.targets > LONGEST_LABEL for each in examples):
        return False
    count = len(set(map(_reply, examples)))
    return FEWEST_LABELS <= count <= min(MOST_LABELS, len(examples) / ROWS_OF_A_LABEL)


def with_rare_repeated(rows: Selection, most: int) -> Selection:
    """Each row up to `most` times, and no more often than its label has rows: a lone one may be a slip."""
    if most == 1:
        return rows
    replies = list(map(_reply, rows))
    counts = Counter(replies)
    fair = FAIR_SHARE * len(rows) / len(counts)
    turns = {reply: max(1, min(most, count, round(fair / count))) for reply, count in counts.items()}
    return Selection(rows.file, np.repeat(rows.numbers, [turns[reply] for reply in replies]))
