"""The documents in one file: its records' text if it is a dataset, and otherwise the file as it stands."""

import dataclasses
import itertools
import operator
from collections.abc import Iterator
from typing import Literal

from snuglm.config.errors import UserError
from snuglm.config.reading import Reading
from snuglm.data.formats.base import Malformed, Record, Unwanted
from snuglm.data.formats.columns import Ambiguous, NoText, choose_columns, is_known, text_of
from snuglm.data.opening import Content, TextFile
from snuglm.data.pieces import Document, cut
from snuglm.data.structure import claims_records, records_in
from snuglm.data.tally import Tally
from snuglm.data.trees import JSON_LINES_SUFFIXES, Found, suffix_of

SAMPLE_RECORDS = 200
SAMPLE_CHARS = 2**22
# In a tree of code, a JSON or CSV file below this size is a setting or a fixture.
FIXTURE_BYTES = 1_000_000

Policy = Literal["records", "if obvious", "text"]


def documents_in(reading: Reading, tally: Tally, file: Found, content: Content) -> Iterator[Document]:
    documents = _documents(reading, tally, file, content)
    first = next(documents, None)
    if first is None:
        raise Unwanted("empty")
    tally.files += 1
    yield first
    yield from documents


def _policy(file: Found, reading: Reading) -> Policy:
    if reading.records is not None:
        return "records" if reading.records else "text"
    only_for_data = suffix_of(file.name) in {*JSON_LINES_SUFFIXES, "parquet", "arrow"}
    if file.among in ("named", "data") or (file.among == "notes" and only_for_data):
        return "records"
    if file.among == "code" and not (only_for_data or reading.text_field or file.size >= FIXTURE_BYTES):
        return "text"
    return "if obvious"


def _documents(reading: Reading, tally: Tally, file: Found, content: Content) -> Iterator[Document]:
    if isinstance(content, TextFile):
        return _from_text(content, file, reading, tally)
    return _from_table(content, file, reading, tally)


def _from_table(content: Iterator[Record], file: Found, reading: Reading, tally: Tally) -> Iterator[Document]:
    """Parquet and xlsx cannot be read as plain text, so --no-records has no say."""
    policy = _policy(file, dataclasses.replace(reading, records=reading.records or None))
    reason, doubtful, sheets = "no clear column of text (see --text-field)", [], 0
    for sheet, records in itertools.groupby(content, operator.attrgetter("sheet")):
        name, sheets = f"{file.name} sheet {sheet!r}" if sheet else file.name, sheets + 1
        try:
            yield from _from_records(records, name, reading, tally, policy != "records")
        except (NoText, Ambiguous) as error:
            _raise_unless_optional(error, file, policy)
            doubtful.append(name)
    if doubtful and len(doubtful) == sheets:
        raise Unwanted(reason)
    for name in doubtful:
        tally.skip(name, reason)


def _from_text(content: TextFile, file: Found, reading: Reading, tally: Tally) -> Iterator[Document]:
    policy = _policy(file, reading)
    replay = _Replay(content.chunks)
    text = dataclasses.replace(content, chunks=replay)
    found = None if policy == "text" else records_in(text, file.name, reading)
    if found is not None:
        documents = _from_records(found, file.name, reading, tally, policy != "records")
        try:
            first = list(itertools.islice(documents, 1))
        except (NoText, Ambiguous, Malformed) as error:
            if claims_records(file.name) or not isinstance(error, NoText) or reading.text_field:
                _raise_unless_optional(error, file, policy)
            if policy == "records" and claims_records(file.name):
                raise Unwanted("no column of text (see --text-field and --no-records)") from error
        else:
            replay.forget()
            yield from itertools.chain(first, documents)
            return
    if reading.records is None and (found is not None or claims_records(file.name)) and content.head.strip():
        tally.notice(
            "hold JSON or CSV and were read as plain text",
            f"{file.name} is read as plain text, not as a dataset (--records overrides that).",
            most=1,
        )
    yield from cut(replay.from_the_start())


def _raise_unless_optional(error: UserError, file: Found, policy: Policy) -> None:
    """A doubt that a flag would settle stops the work, unless the file is one of many other things."""
    if file.among == "named" or (policy == "records" and not isinstance(error, NoText)):
        raise error


def _from_records(
    records: Iterator[Record], name: str, reading: Reading, tally: Tally, only_known: bool
) -> Iterator[Document]:
    sample, size = [], 0
    for record in records:
        sample.append(record)
        size += sum(len(value) for value in record.fields.values() if isinstance(value, str | bytes | list))
        if len(sample) >= SAMPLE_RECORDS or size >= SAMPLE_CHARS:
            break
    if not sample:
        return
    columns = choose_columns(sample, reading.text_field, name)
    if reading.text_field is None and columns != ["text"]:
        if only_known and not is_known(columns):
            raise NoText(f"{name} has no column that is plainly text. Name one with --text-field.")
        tally.notice(
            "had their text column chosen",
            f"{name}: the text is taken from column {columns[0]!r} (--text-field names another).",
            most=1,
        )
    empty, first_empty = 0, ""
    for record in itertools.chain(sample, records):
        text = text_of(record, columns)
        if text and not text.isspace():
            yield from cut([text])
        else:
            empty, first_empty = empty + 1, first_empty or record.place
    if empty:
        tally.notice(
            "have records with no text",
            f"Records skipped for an empty {','.join(columns)!r}: {empty:,}, the first at {first_empty}.",
        )


class _Replay:
    """Keeps the chunks that a trial reading takes, so that a pipe too can be read again as plain text."""

    def __init__(self, chunks: Iterator[str]) -> None:
        self.chunks = chunks
        self.kept: list[str] | None = []

    def __iter__(self) -> "_Replay":
        return self

    def __next__(self) -> str:
        chunk = next(self.chunks)
        if self.kept is not None:
            self.kept.append(chunk)
        return chunk

    def forget(self) -> None:
        self.kept = None

    def from_the_start(self) -> Iterator[str]:
        return itertools.chain(self.kept or (), self.chunks)
