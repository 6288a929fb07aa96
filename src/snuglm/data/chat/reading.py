"""Conversations from people's files. A row that gives none is counted, with the reason."""

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from snuglm.config.fields import Fields
from snuglm.config.reading import Reading
from snuglm.core.errors import UserError
from snuglm.data.chat.cells import (
    ALL_BLANKS,
    PANDAS_BLANKS,
    TABLE_BLANKS,
    as_word,
    is_blank,
    parsed,
    truth,
    without_nulls,
)
from snuglm.data.chat.columns import LABEL_KEYS, METADATA, REPLY_KEYS, Columns
from snuglm.data.chat.conversations import BadRow, Conversation, Message, UnknownShape
from snuglm.data.chat.guessing import unknown_shape
from snuglm.data.chat.preferences import ranked_as_pair
from snuglm.data.chat.row import Row
from snuglm.data.chat.shapes import conversation_of
from snuglm.data.chat.sides import names_in
from snuglm.data.chat.summary import (
    INCOMPLETE,
    LABELLED_BAD,
    OWN_SHAPE,
    UNUSED_COLUMN,
    UNWRITABLE_CALL,
    Note,
    Tally,
)
from snuglm.data.chat.turns import text_of
from snuglm.data.read.formats.base import Record, normalize_key
from snuglm.data.read.log import ReadLog
from snuglm.data.read.readers import read_records

SAMPLE_ROWS = 200


@dataclass(frozen=True)
class Found:
    """The caller counts it in the tally, once it knows what becomes of it."""

    conversation: Conversation
    file: str
    place: str
    notes: list[Note]
    number: int = 0  # Among those that the sources give, from 0.
    record: Record | None = field(default=None, repr=False)

    def as_written(self) -> dict[str, Any]:
        """The row, with its keys as the file spells them."""
        if self.record is None:
            return {"text": self.conversation.messages[0].content}
        return as_written(self.record)


def as_written(record: Record) -> dict[str, Any]:
    spelled = _spellings(record)
    return {spelled.get(key, key): value for key, value in record.fields.items()}


def read_conversations(
    sources: Sequence[str],
    reading: Reading,
    fields: Fields,
    tally: Tally,
    log: ReadLog | None = None,
    otherwise: Callable[[Record], Conversation] | None = None,
) -> Iterator[Found]:
    """Preference pairs and rows labelled bad are among them: what to make of those is the method's choice.

    `otherwise` reads a row that has no prompt with a reply.
    """
    records = read_records(sources, knowing(reading, fields), log=log, keep_faults=True)
    numbers = itertools.count()
    for (file, _), group in itertools.groupby(records, operator.attrgetter("file", "sheet")):
        sample = list(itertools.islice(group, SAMPLE_ROWS))
        blanks = TABLE_BLANKS if sample[0].container == "table" else PANDAS_BLANKS
        columns = Columns(fields, reading.text_field, blanks, _label_keys(sample))
        for record in itertools.chain(sample, group):
            for values in _rows_in(record, fields):
                row = Row(values, [])
                try:
                    conversation = _either(row, record, columns, otherwise)
                except BadRow as fault:
                    tally.drop_bad(file, record.place, fault)
                    continue
                if row.is_trained():
                    notes = row.notes + _unused(row, record)
                    yield Found(conversation, file, record.place, notes, next(numbers), record)
                else:
                    tally.drop(file, record.place, "marked as not to be trained")


def check_conversations(sources: Sequence[str], reading: Reading, may_call_tools: bool) -> None:
    """Raise what training would, as far as that can be told without a tokenizer."""
    tally = Tally()
    for found in read_conversations(sources, reading, Fields(), tally):
        if found.conversation.label is False:
            tally.drop(found.file, found.place, LABELLED_BAD)
        elif not may_call_tools and any(message.calls for message in found.conversation.messages):
            tally.drop(found.file, found.place, UNWRITABLE_CALL)
        else:
            tally.keep(found.file, found.place, ())
    if refusal := tally.refusal():
        raise refusal.error()
    if not (summary := tally.summary()).trained:
        cause = f"Found no conversation in {', '.join(sources)}. Give prompts with their replies."
        raise UserError("\n".join([cause, *map(str, summary.reasons)]))


def knowing(reading: Reading, fields: Fields) -> Reading:
    """Named columns tell a table's header from a title above it."""
    wanted = [name for name in (reading.text_field, *_named_columns(fields)) if name and not name.isdigit()]
    return replace(reading, text_field=",".join(wanted) or None)


def _named_columns(fields: Fields) -> list[str]:
    """Every column that the names could stand for."""
    given = [name for name in (fields.prompt_field, fields.reply_field, fields.rejected_field) if name]
    paths = [*map(normalize_key, given), *(path for name in given for path in names_in(name))]
    return paths + [path.partition(".")[0] for path in paths]


def _label_keys(sample: Sequence[Record]) -> list[str]:
    """Among labels such as 0, 1 and 2, or yes, no and maybe, none is a verdict."""
    keys = []
    for key in LABEL_KEYS:
        labels = [record.fields[key] for record in sample if not is_blank(record.fields.get(key), ALL_BLANKS)]
        if None not in map(truth, labels) or {"true", "false"} & set(map(as_word, labels)):
            keys.append(key)
    return keys


def _rows_in(record: Record, fields: Fields) -> list[Mapping[str, Any]]:
    """One row, unless it is a task with several instances."""
    values = record.fields
    if record.container == "arrow":
        values = {key: without_nulls(value) for key, value in values.items()}
    if fields.prompt_field or fields.reply_field:
        return [values]
    # OpenAI's preference rows keep the messages and tools one level down.
    if "preferred_output" in values or "preferred_completion" in values:
        return [_merged(values, "input", parsed(values.get("input")))]
    instances = parsed(values.get("instances"))
    if isinstance(instances, list) and values.keys().isdisjoint(REPLY_KEYS):
        return [_merged(values, "instances", instance) for instance in instances or [{"output": None}]]
    return [ranked_as_pair(values)]


def _merged(values: Mapping[str, Any], key: str, inner: Any) -> Mapping[str, Any]:
    if not isinstance(inner, dict):
        return values
    outer = {name: value for name, value in values.items() if name != key}
    return outer | {normalize_key(name): value for name, value in inner.items()}


def _either(
    row: Row, record: Record, columns: Columns, otherwise: Callable[[Record], Conversation] | None
) -> Conversation:
    try:
        conversation = _conversation(row, record, columns)
    except BadRow as fault:
        if (
            not otherwise
            or record.fault
            or not (isinstance(fault, UnknownShape) or fault.reason == INCOMPLETE)
        ):
            raise
        return otherwise(record)
    return otherwise(record) if otherwise and conversation.is_text else conversation


def _conversation(row: Row, record: Record, columns: Columns) -> Conversation:
    if record.fault:
        raise BadRow("a line that cannot be parsed", record.fault.advice)
    conversation = conversation_of(row, columns)
    if conversation is None:
        fault = unknown_shape(row.values, _spellings(record), columns)
        # The names may be meant for another of the files.
        names = _named_columns(columns.fields)
        if names and row.values.keys().isdisjoint(names):
            conversation = conversation_of(row, replace(columns, fields=Fields()))
        if conversation is None:
            raise fault
        row.notes.append(Note("used", OWN_SHAPE, fault.detail))
    speakers = {message.role for message in conversation.messages if not message.is_blank}
    if not (speakers > {"assistant"} or speakers == {"text"}):
        raise BadRow(INCOMPLETE, _where_the_reply_may_be(conversation, row, record))
    if not columns.fields.system:
        return conversation
    if conversation.messages[0].role in ("system", "text"):
        row.notes.append(Note("left out", "--system, where a row has its own or is plain text"))
        return conversation
    system = Message("system", text_of(columns.fields.system, "--system"))
    rejected = conversation.rejected and (system, *conversation.rejected)
    return replace(conversation, messages=(system, *conversation.messages), rejected=rejected)


def _where_the_reply_may_be(conversation: Conversation, row: Row, record: Record) -> str:
    spelled = _spellings(record)
    others = [repr(spelled.get(key, key)) for key in row.unused() if not METADATA.fullmatch(key)]
    if not others or any(message.role in ("assistant", "text") for message in conversation.messages):
        return ""
    return f"If the reply is in {' or '.join(others[:5])}, name that column with --reply-field."


def _spellings(record: Record) -> dict[str, str]:
    return {normalize_key(name): name.replace("\ufeff", "").strip() for name in record.names if name.strip()}


def _unused(row: Row, record: Record) -> list[Note]:
    unused = row.unused()
    spelled = _spellings(record) if unused else {}
    return [Note("left out", f"{UNUSED_COLUMN}{spelled.get(key, key)!r}") for key in unused]
