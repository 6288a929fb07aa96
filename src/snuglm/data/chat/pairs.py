"""A preference pair as two examples: the chosen side, then the rejected one."""

import itertools
from collections.abc import Sequence

import numpy as np

from snuglm.config.fields import Fields
from snuglm.config.reading import Reading
from snuglm.core.errors import UserError
from snuglm.data.batches import Example
from snuglm.data.chat.conversations import BadRow, Conversation, Message, Unlearnable
from snuglm.data.chat.reading import SAMPLE_ROWS, read_conversations
from snuglm.data.chat.renderer import Renderer
from snuglm.data.chat.summary import INCOMPLETE, Note, Tally

EQUAL = "the chosen and the rejected reply are the same"


def are_pairs(sources: Sequence[str], reading: Reading, fields: Fields) -> bool:
    """Whether most of the first rows have a rejected reply."""
    try:
        sample = list(itertools.islice(read_conversations(sources, reading, fields, Tally()), SAMPLE_ROWS))
    except UserError:
        return False
    return 2 * sum(found.conversation.rejected is not None for found in sample) > len(sample)


def pair_examples(conversation: Conversation, renderer: Renderer, notes: list[Note]) -> list[Example]:
    """Each side is one text, since its likelihood is one number."""
    chosen, rejected = conversation.messages, conversation.rejected
    if not rejected or rejected[-1].role != "assistant" or rejected[-1].is_blank:
        raise BadRow("no rejected reply", "Name its column with --rejected-field.")
    if _prompt(chosen) != _prompt(rejected):
        raise BadRow("the two sides answer different prompts", "Only the replies may differ.")
    sides = [renderer.examples(side, conversation.tools, notes) for side in (chosen, rejected)]
    if any(len(side) > 1 for side in sides):
        sides = [renderer.examples(side, conversation.tools, split=False) for side in (chosen, rejected)]
    if any(len(side) != 1 for side in sides):
        raise BadRow(INCOMPLETE)
    examples = [side[0] for side in sides]
    if are_equal(examples):
        raise Unlearnable(EQUAL)
    return examples


def are_equal(pair: Sequence[Example]) -> bool:
    return np.array_equal(pair[0].tokens, pair[1].tokens)


def _prompt(side: Sequence[Message]) -> list[tuple[str, str]]:
    asked = itertools.takewhile(lambda each: each.role != "assistant" or not each.trained, side)
    return [(each.role, each.content.strip()) for each in asked]
