"""The names that people give their columns."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from snuglm.config.fields import Fields

# Where a row has several of a kind, the first one listed that is not blank is used.
TURN_KEYS = ("messages", "conversations", "conversation", "dialog", "dialogue", "turns")
PROMPT_KEYS = ("instruction", "prompt", "question", "query", "problem", "user", "human", "input")
REPLY_KEYS = ("response", "completion", "output", "solution", "answer", "reply", "assistant")
# These count only in a row that has none of the above.
RARER_PROMPT_KEYS = ("inputs", "message_1", "article")
RARER_REPLY_KEYS = (
    "targets",
    "target",
    "answers",
    "outputs",
    "generation",
    "revision",
    "message_2",
    "summary",
)
DETAIL_KEYS = ("input", "context")
SYSTEM_KEYS = ("system", "system_prompt")
CHOSEN_KEYS = ("chosen", "chosen_messages", "chosen_response", "preferred_output", "preferred_completion")
REJECTED_KEYS = (
    *("rejected", "rejected_messages", "rejected_message", "rejected_response"),
    *("non_preferred_output", "non_preferred_completion"),
)
PAIR_KEYS = CHOSEN_KEYS + REJECTED_KEYS
LABEL_KEYS = ("label", "kto_tag")
# What may stand beside `text` in a row of plain text. Anything else may be its reply.
METADATA = re.compile(
    r"(.*[_ ])?(id|idx|index|url|source|meta|metadata|timestamp|date|title|lang|language)|\d+"
)


@dataclass(frozen=True)
class Columns:
    """How the rows of one file are to be read."""

    fields: Fields
    text_field: str | None
    blanks: frozenset[str]  # The spellings of a missing prompt or reply.
    label_keys: Sequence[str]  # Those that hold verdicts here, and not classes.
