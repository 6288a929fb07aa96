"""Finds the column of some records that holds the text."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from snuglm.config.reading import Reading
from snuglm.core.errors import UserError
from snuglm.data.read.formats.base import Record, normalize_key, normalize_text

TEXT_NAMES = frozenset(
    {"text", "content", "contents", "body", "document", "article", "story", "passage", "paragraph"}
    | {"sentence", "review", "lyrics", "poem", "transcript", "markdown", "raw_content", "page_content"}
)
PROMPT_NAMES = frozenset({"prompt", "question", "instruction", "input", "query", "user", "human", "problem"})
REPLY_NAMES = frozenset({"completion", "answer", "output", "response", "reply", "assistant", "solution"})
CONVERSATION_NAMES = frozenset({"messages", "conversations", "conversation"})
KNOWN_NAMES = TEXT_NAMES | PROMPT_NAMES | REPLY_NAMES | CONVERSATION_NAMES
# A column with less than this share of the longest one's text is a title or a label, not a rival.
RIVAL_SHARE = 0.2
# Ids, dates and addresses have no space beside a letter. Scripts without spaces are not ASCII.
_WORDS = re.compile(r"[A-Za-z]\W?\s|\s[A-Za-z]|[^\x00-\x7f]")


class NoText(UserError):
    """Records with no column of text, or without the one asked for."""


class Ambiguous(UserError):
    """Records in which several columns could be the text."""


def asked_names(text_field: str | None) -> frozenset[str]:
    return frozenset(map(normalize_key, [text_field, *text_field.split(",")])) if text_field else frozenset()


def known_names(reading: Reading) -> frozenset[str]:
    return KNOWN_NAMES | asked_names(reading.text_field)


def has_text_name(column: str) -> bool:
    return column.rpartition(".")[2] in TEXT_NAMES


def choose_columns(sample: Sequence[Record], text_field: str | None, name: str) -> list[str]:
    """The columns to read, of which there are several only if `text_field` lists them."""
    weights: Counter[str] = Counter()
    strings: dict[str, None] = {}
    names: dict[str, None] = {}
    nested = 0
    for record in sample:
        for column, value in _flattened(record.fields):
            names[column] = None
            if isinstance(value, list) and value and all(isinstance(item, str) for item in value):
                value = "\n".join(value)
            if isinstance(value, str) and any(map(str.isalpha, value)):
                strings[column] = None
                weights[column] += len(value) if _WORDS.search(value) else 0
            elif isinstance(value, list) and value and isinstance(value[0], dict):
                nested += len(str(value))
    listed = ", ".join(column[:40] for column in list(names)[:30]) or "none"
    if text_field is not None:
        for wanted in ([normalize_key(text_field)], [normalize_key(part) for part in text_field.split(",")]):
            if all(column in names for column in wanted):
                return wanted
        raise NoText(f"{name} has no column {text_field!r}. Give --text-field one of these: {listed}.")
    if "text" in names and "text (2)" not in names and ("text" in strings or not weights.total()):
        return ["text"]

    most = max(weights.values(), default=0)
    rivals = [column for column in strings if weights[column] >= RIVAL_SHARE * most]
    known = [column for column in rivals if has_text_name(column.removesuffix(" (2)"))]
    pair = [min(present) for group in (PROMPT_NAMES, REPLY_NAMES) if (present := group & names.keys())]
    if len(known) == 1:
        return known
    advice = f"Its columns are: {listed}. Name one with --text-field"
    if len(pair) == 2 or CONVERSATION_NAMES & names.keys():
        both = f", or join two with --text-field {','.join(pair)}" if len(pair) == 2 else ""
        raise Ambiguous(f"{name} looks like chat data, which `snug sft` reads. {advice}{both}.")
    advice += ", or read the file as plain text with --no-records."
    if nested > most / RIVAL_SHARE:
        raise Ambiguous(f"{name} has most of its content in lists within its records. {advice}")
    if len(rivals) == 1 and (most or len(names) == 1):
        return rivals
    if most:
        raise Ambiguous(f"{name} has more than one column that could be the text. {advice}")
    raise NoText(f"{name} has no column of text. {advice}")


def text_of(record: Record, columns: Sequence[str]) -> str:
    """The text in some columns, a line break between them. Null and missing values give none."""
    parts = [_as_text(_look_up(record.fields, column), column, record.place) for column in columns]
    return normalize_text("\n".join(filter(None, parts)))


def _flattened(fields: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in fields.items():
        if isinstance(value, dict) and value:
            yield from _flattened(value, f"{prefix}{normalize_key(key)}.")
        else:
            yield prefix + normalize_key(key), value


def _look_up(fields: Mapping[str, Any], column: str) -> Any:
    return fields[column] if column in fields else dict(_flattened(fields)).get(column)


def _as_text(value: Any, column: str, place: str) -> str:
    if isinstance(value, str):
        return value
    if value is None or value != value:  # pandas writes a missing value as NaN.
        return ""
    if isinstance(value, int | float):
        return str(value)
    if isinstance(value, list) and all(item is None or isinstance(item, str) for item in value):
        return "\n".join(item or "" for item in value)
    raise UserError(
        f"{place}: {column!r} holds nested or binary data, not text. Name another column with --text-field; "
        "for conversations, use `snug sft`."
    )
