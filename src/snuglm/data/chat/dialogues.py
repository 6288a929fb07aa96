"""Rows that hold a list of turns, or a prompt and a reply."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from snuglm.data.chat.cells import parsed
from snuglm.data.chat.columns import (
    DETAIL_KEYS,
    PROMPT_KEYS,
    RARER_PROMPT_KEYS,
    RARER_REPLY_KEYS,
    REPLY_KEYS,
    TURN_KEYS,
    Columns,
)
from snuglm.data.chat.conversations import BadRow, Message
from snuglm.data.chat.row import Row
from snuglm.data.chat.sides import named_side, names_in, note_blank, side_of
from snuglm.data.chat.summary import Note
from snuglm.data.chat.turns import REASONING_KEYS, is_turn, text_of, turns_of


def dialogue_of(row: Row, columns: Columns) -> list[Message] | None:
    """A list of turns, or a prompt and a reply."""
    named_reply = columns.fields.reply_field
    row.used.update(names_in(named_reply) if named_reply else ())
    prompt = prompt_of(row, columns)
    if prompt is None:
        is_empty = row.present(TURN_KEYS) and not (row.filled(TURN_KEYS) or columns.fields.prompt_field)
        return [] if is_empty else None
    if named_reply:
        reply = _reply(row, columns)
        return reply and after_prompt(prompt, reply, row)
    in_turns = not row.used.isdisjoint(TURN_KEYS)
    answered = bool(prompt) and prompt[-1].role == "assistant"
    reply = None if answered and in_turns else _reply(row, columns)
    if reply is None:
        return prompt if in_turns or (answered and columns.fields.prompt_field) else None
    return prompt + reply


def prompt_of(row: Row, columns: Columns) -> list[Message] | None:
    if columns.fields.prompt_field:
        named = named_side(row, columns.fields.prompt_field, "user", columns)
        return None if named is None else _history(row) + named
    if key := row.filled(key for key in TURN_KEYS if key not in row.used and _holds_turns(row, key)):
        return turn_list(row, key)
    key = _key(row, PROMPT_KEYS, RARER_PROMPT_KEYS, columns)
    if key is None:
        return None
    asked = side_of(row, key, row.take(key), "user", columns)
    for key in DETAIL_KEYS:
        if key in row.used or key not in row.values:
            continue
        if row.filled([key]):
            detail = "\n".join(each.content for each in side_of(row, key, row.take(key), "user", columns))
            asked[-1] = replace(asked[-1], content=f"{asked[-1].content}\n\n{detail}")
        elif isinstance(row.values[key], str):
            note_blank(row, row.values[key])
    return _history(row) + asked


def turn_list(row: Row, key: str) -> list[Message]:
    turns = parsed(row.take(key))
    if isinstance(turns, Mapping) and all(isinstance(column, list) for column in turns.values()):
        # The datasets library stores a sequence of objects as an object of lists.
        turns = [dict(zip(turns, values, strict=True)) for values in zip(*turns.values(), strict=False)]
    if not isinstance(turns, list):
        example = '[{"role": "user", "content": "Hi"}, ...]'
        raise BadRow("a malformed conversation", f"{key!r} must be a list of turns, such as {example}.")
    return turns_of(turns, row.notes)


def after_prompt(prompt: list[Message], side: list[Message], row: Row) -> list[Message]:
    """A side that begins with a question repeats the prompt."""
    if side[0].role == "assistant":
        return prompt + side
    repeated = {message.content.strip() for message in side}
    if any(message.role != "assistant" and message.content.strip() not in repeated for message in prompt):
        row.notes.append(Note("left out", "the prompt's column, where the reply's has a prompt of its own"))
    return side


def _holds_turns(row: Row, key: str) -> bool:
    """A `dialogue` may be a transcript to summarize, and `turns` a count."""
    value = row.values.get(key)
    spelled = isinstance(value, str) and value.lstrip().startswith(("[", "{"))
    return spelled or isinstance(value, list | Mapping) or key in ("messages", "conversations")


def _reply(row: Row, columns: Columns) -> list[Message] | None:
    if columns.fields.reply_field:
        reply = named_side(row, columns.fields.reply_field, "assistant", columns)
    elif key := _key(row, REPLY_KEYS, RARER_REPLY_KEYS, columns):
        reply = side_of(row, key, row.take(key), "assistant", columns)
    elif row.filled(["completions"]) and row.filled(["labels"]):  # The steps of a solution, each labelled.
        reply = side_of(row, "completions", parsed(row.take("completions")), "assistant", columns)
    else:
        return None
    if reply and reply[-1].role == "assistant" and not reply[-1].reasoning:
        reasoning = row.optional(key for key in REASONING_KEYS if key not in row.used)
        if reasoning is not None:
            reply[-1] = replace(reply[-1], reasoning=text_of(reasoning, "the reasoning"))
    return reply


def _key(row: Row, keys: Sequence[str], rarer: Sequence[str], columns: Columns) -> str | None:
    for candidates in (keys, rarer):
        free = [key for key in candidates if key in row.values and key not in row.used]
        if free:
            return row.filled(free, columns.blanks) or free[0]
    return None


def _history(row: Row) -> list[Message]:
    """Alpaca's earlier exchanges, a list of [prompt, reply]."""
    if "history" in row.used or not (pairs := parsed(row.optional(["history"]))):
        return []
    if isinstance(pairs, list) and all(map(is_turn, pairs)):
        return turns_of(pairs, row.notes)
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BadRow("a malformed conversation", "'history' must be a list of [prompt, reply] pairs.")
    roles = ("user", "assistant")
    return [Message(roles[side], text_of(pair[side], "'history'")) for pair in pairs for side in (0, 1)]
