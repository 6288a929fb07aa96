"""A prompt or a reply, from whatever value its column holds."""

import re
from collections.abc import Mapping
from typing import Any

from snuglm.data.chat.cells import ALL_BLANKS, is_blank, parsed
from snuglm.data.chat.columns import PAIR_KEYS, Columns
from snuglm.data.chat.conversations import BadRow, Message, Unlearnable
from snuglm.data.chat.row import MISSING, Row
from snuglm.data.chat.summary import Note
from snuglm.data.chat.turns import is_turn, text_of, turns_of
from snuglm.data.read.formats.base import normalize_key

TURNS_IN_A_CELL = re.compile(r"""\s*\[?\s*\{\s*["'](role|content|from|value|tool_calls)["']\s*:""")


def side_of(row: Row, key: str, value: Any, role: str, columns: Columns) -> list[Message]:
    """One side of a pair: text, or turns as TRL and LLaMA-Factory write them."""
    label = repr(key)
    if is_blank(value, columns.blanks):
        note_blank(row, value)
        return [Message(role, "")]
    if key.partition(".")[0] == "answers":
        value = _first_answer(row, parsed(value))
    if (turns := _as_turns(row, key, value, role)) is not None:
        return turns
    if isinstance(value, list) and not any(isinstance(item, Mapping | list) for item in value):
        row.notes.append(Note("changed", f"the list in {label}, written one item a line"))
        return [Message(role, "\n".join(text_of(item, label) for item in value))]
    if isinstance(value, Mapping | list):
        row.notes.append(Note("changed", f"the data in {label}, written as JSON"))
    elif is_blank(value, ALL_BLANKS) and not is_blank(value):
        row.notes.append(Note("used", f"only {value.strip()!r} in {label}, taken as text and not as a blank"))
    return [Message(role, text_of(value, label))]


def named_side(row: Row, field: str, role: str, columns: Columns) -> list[Message] | None:
    """One side of a pair from the columns that the user named. None if the row has none of them."""
    paths = [normalize_key(field)] if normalize_key(field) in row.values else names_in(field)
    values = {path: row.take_path(path) for path in paths}
    sides = [
        side_of(row, path, value, role, columns) for path, value in values.items() if value is not MISSING
    ]
    for path in (path for path, value in values.items() if value is MISSING):
        row.notes.append(Note("left out", f"{path!r}, which is named but is not in the row"))
    if len(sides) < 2:
        return sides[0] if sides else None
    if any(len(side) > 1 or side[0].role != role for side in sides):
        return [message for side in sides for message in side]
    return [Message(role, "\n\n".join(side[0].content for side in sides if not side[0].is_blank))]


def names_in(field: str) -> list[str]:
    return [normalize_key(name) for name in field.split(",")]


def note_blank(row: Row, value: Any) -> None:
    if not is_blank(value):
        row.notes.append(Note("changed", f"{value.strip()!r}, read as a blank"))


def _as_turns(row: Row, key: str, value: Any, role: str) -> list[Message] | None:
    """None for a value that at most looks like turns, such as a reply in JSON about someone's role."""
    if isinstance(value, str):
        if not TURNS_IN_A_CELL.match(value) or (value.lstrip()[0] == "{" and key not in PAIR_KEYS):
            return None
        items = parsed(value)
    else:
        items = value
    items = items if isinstance(items, list) else [items]
    if isinstance(value, list) and all(map(_is_part, value)):
        items = [{"role": role, "content": value}]
    if not all(map(is_turn, items)):
        return None
    notes: list[Note] = []
    try:
        turns = turns_of(items, notes)
    except BadRow as fault:
        if isinstance(fault, Unlearnable) or (items is value and {"role", "content"} <= items[0].keys()):
            raise
        return None
    row.notes += notes
    return turns


def _is_part(item: Any) -> bool:
    return isinstance(item, Mapping) and ("type" in item or "text" in item) and not is_turn(item)


def _first_answer(row: Row, answers: Any) -> Any:
    """SQuAD and its kin list every acceptable answer."""
    if isinstance(answers, Mapping) and "text" in answers:
        row.notes += [Note("left out", f"the column 'answers.{key}'") for key in answers if key != "text"]
        answers = answers["text"]
    if not isinstance(answers, list):
        return answers
    if any(answer != answers[0] for answer in answers):
        row.notes.append(Note("left out", "every answer in 'answers' but the first"))
    return _first_answer(row, answers[0]) if answers else ""
