"""Rows that hold a chosen and a rejected reply."""

import itertools
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from snuglm.config.fields import Fields
from snuglm.data.chat.cells import parsed, truth
from snuglm.data.chat.columns import (
    CHOSEN_KEYS,
    METADATA,
    REJECTED_KEYS,
    REPLY_KEYS,
    SYSTEM_KEYS,
    Columns,
)
from snuglm.data.chat.conversations import Conversation, Message
from snuglm.data.chat.dialogues import after_prompt, dialogue_of, prompt_of
from snuglm.data.chat.row import Row
from snuglm.data.chat.sides import named_side, side_of
from snuglm.data.chat.turns import turns_of

SPEAKER_IN_A_TRANSCRIPT = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")


def preference_of(row: Row, columns: Columns) -> Conversation | None:
    chosen_key, rejected_key = row.present(CHOSEN_KEYS), row.filled(REJECTED_KEYS)
    values = [row.values[key] for key in (chosen_key, rejected_key) if key]
    # Yes and No can be the two replies, but not beside a third.
    may_be_verdicts = len(values) == 1 or isinstance(values[0], bool) or row.filled(REPLY_KEYS)
    if may_be_verdicts and all(truth(value) is not None for value in values):
        return None
    if chosen_key is None:  # The row's own reply is the chosen one.
        chosen = dialogue_of(row, columns)
        if not chosen or rejected_key is None:
            return None
        other = side_of(row, rejected_key, row.take(rejected_key), "assistant", columns)
        return Conversation(tuple(chosen), rejected=tuple(after_prompt(chosen[:-1], other, row)))
    sides = [
        side_of(row, key, row.take(key), "assistant", columns) if key else [Message("assistant", "")]
        for key in (chosen_key, rejected_key)
    ]
    if rejected_key is None and sides[0][-1].role == "user" and row.filled(REPLY_KEYS):
        # axolotl's labelled rows from Argilla keep their prompt under this name.
        messages = dialogue_of(row, replace(columns, fields=Fields(prompt_field=chosen_key)))
        return Conversation(tuple(messages or ()))
    prompt = prompt_of(row, columns)
    if prompt is None:
        others = (key for key in row.unused() if isinstance(row.values.get(key), str))
        has_other_text = any(not METADATA.fullmatch(key) and key not in SYSTEM_KEYS for key in others)
        is_whole = sides[0][0].role != "assistant" or SPEAKER_IN_A_TRANSCRIPT.match(sides[0][0].content)
        if not is_whole and (has_other_text or columns.fields.prompt_field):
            return None  # The prompt is likely in a column of another name.
        sides = _without_a_prompt(*sides)
    elif prompt[-1:] == sides[0]:  # The conversation already ends with the chosen reply.
        prompt = prompt[:-1]
    chosen, rejected = (after_prompt(prompt or [], side, row) for side in sides)
    shared = next(
        (at for at, message in enumerate(chosen) if rejected[at : at + 1] != [message]), len(chosen)
    )
    # Nobody preferred the replies that both sides share.
    context = [replace(message, trained=False) for message in chosen[: min(shared, len(chosen) - 1)]]
    return Conversation((*context, *chosen[len(context) :]), rejected=(*context, *rejected[len(context) :]))


def named_pair(row: Row, columns: Columns, rejected_field: str) -> Conversation | None:
    other = named_side(row, rejected_field, "assistant", columns)
    fields = replace(columns.fields, reply_field=columns.fields.reply_field or row.present(CHOSEN_KEYS))
    chosen = dialogue_of(row, replace(columns, fields=fields))
    if not chosen or other is None:
        return None
    return Conversation(tuple(chosen), rejected=tuple(after_prompt(chosen[:-1], other, row)))


def ranked_as_pair(values: Mapping[str, Any]) -> Mapping[str, Any]:
    """Of `answers` that each have a rank, as axolotl's do, the first is chosen and the last rejected."""
    answers = parsed(values.get("answers"))
    if not (answers and isinstance(answers, list) and all(map(_is_ranked, answers))):
        return values
    best, *others = sorted(answers, key=lambda each: each["rank"])
    pair = {"chosen": best["answer"], "rejected": others.pop()["answer"] if others else None}
    details = {f"answers.{key}": item for each in answers for key, item in each.items()}
    del details["answers.answer"], details["answers.rank"]
    rest = {key: value for key, value in values.items() if key != "answers"}
    return rest | pair | details | {"answers ranked in between": others}


def _is_ranked(answer: Any) -> bool:
    return isinstance(answer, dict) and "answer" in answer and isinstance(answer.get("rank"), int | float)


def _without_a_prompt(chosen: list[Message], rejected: list[Message]) -> list[list[Message]]:
    """Two whole texts: transcripts of Human and Assistant, or a shared beginning with two endings."""
    if chosen[0].role != "assistant":
        return [chosen, rejected]
    texts = [chosen[0].content, rejected[0].content]
    if SPEAKER_IN_A_TRANSCRIPT.match(texts[0]):
        pieces = (SPEAKER_IN_A_TRANSCRIPT.split(text)[1:] or ["Assistant", text] for text in texts)
        return [
            turns_of([{"from": who, "value": said} for who, said in zip(each[::2], each[1::2], strict=True)])
            for each in pieces
        ]
    pairs = zip(*(text.split(" ")[:-1] for text in texts), strict=False)
    shared = " ".join(word for word, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
    return [[Message("user", shared), Message("assistant", text[len(shared) :])] for text in texts]
