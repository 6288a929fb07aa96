"""Rows as prompts, for a model to answer. A reply that a row already has is not shown to it."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from snuglm.config.fields import Fields
from snuglm.config.reading import Reading
from snuglm.core.errors import UserError
from snuglm.core.events import Reporter
from snuglm.data.chat.cells import without_nulls
from snuglm.data.chat.columns import METADATA, SYSTEM_KEYS, Columns
from snuglm.data.chat.conversations import BadRow, Conversation, Message
from snuglm.data.chat.dialogues import prompt_of
from snuglm.data.chat.reading import Found, as_written, knowing, read_conversations
from snuglm.data.chat.row import Row
from snuglm.data.chat.summary import Tally
from snuglm.data.chat.tools import tools_of
from snuglm.data.chat.turns import text_of
from snuglm.data.read.formats.base import Record
from snuglm.data.read.formats.decoding import check_encoding
from snuglm.data.read.log import ReadLog
from snuglm.data.read.readers import read_records


@dataclass(frozen=True)
class Prompt:
    conversation: Conversation
    row: dict[str, Any]  # As the file has it.
    place: str


def read_prompts(source: str, reading: Reading, fields: Fields, report: Reporter) -> Iterator[Prompt]:
    """Every row must give one, since each has its line in the output."""
    is_text = _has_lines(source, reading)
    records = _lines(source, reading) if is_text else read_records([source], knowing(reading, fields), report)
    for record in records:
        try:
            yield Prompt(_conversation(record, reading, fields), as_written(record), record.place)
        except BadRow as fault:
            raise UserError(f"{record.place}: {fault}") from None


def read_prompt_rows(
    sources: Sequence[str], reading: Reading, fields: Fields, tally: Tally, log: ReadLog
) -> Iterator[Found]:
    """As `read_conversations`, but a row need have no reply."""

    def prompt_in(record: Record) -> Conversation:
        return _conversation(record, reading, fields)

    numbers = itertools.count()
    for has_lines, group in itertools.groupby(sources, lambda source: _has_lines(source, reading)):
        if has_lines:
            records = ((source, record) for source in group for record in _lines(source, reading))
            rows: Iterator[Found] = (
                Found(prompt_in(each), file, each.place, [], 0, each) for file, each in records
            )
        else:
            rows = read_conversations(list(group), reading, fields, tally, log, prompt_in)
        yield from (replace(found, number=next(numbers)) for found in rows)


def _has_lines(source: str, reading: Reading) -> bool:
    return Path(source).suffix.lower() == ".txt" and not reading.records


def _lines(source: str, reading: Reading) -> Iterator[Record]:
    check_encoding(reading.encoding)
    try:
        text = Path(source).expanduser().read_text(reading.encoding or "utf-8-sig")
    except OSError as error:
        raise UserError(f"Cannot read {source}: {error.strerror}. Check its name.") from None
    except UnicodeError:
        raise UserError(f"{source} is not in {reading.encoding or 'UTF-8'}. Give its --encoding.") from None
    for number, line in enumerate(text.split("\n"), start=1):
        if line.strip():
            yield Record({"prompt": line}, f"{source}, line {number}")


def _conversation(record: Record, reading: Reading, fields: Fields) -> Conversation:
    row = Row(without_nulls(record.fields) if record.container == "arrow" else record.fields, [])

    def asked_in(field: str | None) -> list[Message] | None:
        return prompt_of(row, Columns(Fields(field), None, frozenset(), ()))

    named = fields.prompt_field or reading.text_field
    messages = asked_in(named)
    if messages is None and not named:
        others = [key for key in row.values if not METADATA.fullmatch(key) and key not in SYSTEM_KEYS]
        if "text" in others or len(others) == 1:
            messages = asked_in("text" if "text" in others else others[0])
    if messages is None:
        columns = ", ".join(map(repr, list(as_written(record))[:30])) or "none"
        raise BadRow("no prompt", f"Its columns are {columns}. Name the prompt's with --prompt-field.")
    while messages and messages[-1].role == "assistant":
        messages.pop()
    if not messages:
        raise BadRow("no prompt", "It has nothing to reply to. Give it a user's turn, or remove it.")
    system = (
        text_of(row.optional(key for key in SYSTEM_KEYS if key not in row.used), "'system'") or fields.system
    )
    if system and messages[0].role != "system":
        messages.insert(0, Message("system", text_of(system, "--system")))
    return Conversation(tuple(messages), tools_of(row.optional(["tools", "functions"])))
