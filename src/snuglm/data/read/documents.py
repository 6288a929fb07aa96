"""The documents in one file: its records' text if it is a dataset, and otherwise the file as it stands."""

import dataclasses
import itertools
import operator
from collections.abc import Iterator
from typing import Literal

from snuglm.config.reading import Reading
from snuglm.core.errors import UserError
from snuglm.data.read.files import JSON_LINES_SUFFIXES, SourceFile, suffix_of
from snuglm.data.read.formats.base import Malformed, Record, Unwanted, normalize_text
from snuglm.data.read.formats.columns import Ambiguous, NoText, choose_columns, has_text_name, text_of
from snuglm.data.read.log import ReadLog
from snuglm.data.read.open_file import TextFile
from snuglm.data.read.sniffing import has_dataset_suffix, sniff_records
from snuglm.data.read.splitting import Document, split_document
from snuglm.data.read.unpacking import Content

SAMPLE_RECORDS = 200
SAMPLE_CHARS = 2**22
# In a tree of code, a JSON or CSV file below this size is a setting or a fixture.
FIXTURE_BYTES = 1_000_000

Policy = Literal["records", "if obvious", "text"]


def documents_in(reading: Reading, log: ReadLog, file: SourceFile, content: Content) -> Iterator[Document]:
    if isinstance(content, TextFile):
        documents = _from_text(content, file, reading, log)
    else:
        documents = _from_format(content, file, reading, log)
    return _unless_empty(documents, log)


def documents_of_texts(log: ReadLog, texts: Iterator[str]) -> Iterator[Document]:
    """The documents of a file in a document format, which has no columns to choose from."""
    return _unless_empty((piece for text in texts for piece in split_document([normalize_text(text)])), log)


def _unless_empty(documents: Iterator[Document], log: ReadLog) -> Iterator[Document]:
    first = next(documents, None)
    if first is None:
        raise Unwanted("empty")
    log.files += 1
    yield first
    yield from documents


def _policy(file: SourceFile, reading: Reading) -> Policy:
    if reading.records is not None:
        return "records" if reading.records else "text"
    only_for_data = suffix_of(file.name) in {*JSON_LINES_SUFFIXES, "parquet", "arrow"}
    if file.among in ("named", "data") or (file.among == "notes" and only_for_data):
        return "records"
    if file.among == "code" and not (only_for_data or reading.text_field or file.size >= FIXTURE_BYTES):
        return "text"
    return "if obvious"


def _from_format(
    content: Iterator[Record], file: SourceFile, reading: Reading, log: ReadLog
) -> Iterator[Document]:
    """The formats of the registry cannot be read as plain text, so --no-records has no say."""
    policy = _policy(file, dataclasses.replace(reading, records=reading.records or None))
    reason, doubtful, sheets = "no clear column of text (see --text-field)", [], 0
    for sheet, records in itertools.groupby(content, operator.attrgetter("sheet")):
        name, sheets = f"{file.name} sheet {sheet!r}" if sheet else file.name, sheets + 1
        try:
            yield from _from_records(records, name, reading, log, policy != "records")
        except (NoText, Ambiguous) as error:
            _raise_unless_optional(error, file, policy)
            doubtful.append(name)
    if doubtful and len(doubtful) == sheets:
        raise Unwanted(reason)
    for name in doubtful:
        log.skip(name, reason)


def _from_text(content: TextFile, file: SourceFile, reading: Reading, log: ReadLog) -> Iterator[Document]:
    policy = _policy(file, reading)
    # What a trial as records takes is kept, so that a pipe too can be read again as plain text.
    taken: list[str] = []
    on_trial = True

    def chunks() -> Iterator[str]:
        for chunk in content.chunks:
            if on_trial:
                taken.append(chunk)
            yield chunk

    text = dataclasses.replace(content, chunks=chunks())
    found = None if policy == "text" else sniff_records(text, file.name, reading)
    if found is not None:
        documents = _from_records(found, file.name, reading, log, policy != "records")
        try:
            first = list(itertools.islice(documents, 1))
        except (NoText, Ambiguous, Malformed) as error:
            if has_dataset_suffix(file.name) or not isinstance(error, NoText) or reading.text_field:
                _raise_unless_optional(error, file, policy)
            if policy == "records" and has_dataset_suffix(file.name):
                raise Unwanted("no column of text (see --text-field and --no-records)") from error
        else:
            on_trial = False
            taken.clear()
            yield from itertools.chain(first, documents)
            return
    if (
        reading.records is None
        and (found is not None or has_dataset_suffix(file.name))
        and content.head.strip()
    ):
        log.notice(
            "hold JSON or CSV and were read as plain text",
            f"{file.name} is read as plain text, not as a dataset (--records overrides that).",
            most=1,
        )
    if reading.records is None and file.in_program and suffix_of(file.name) in ("html", "htm"):
        log.notice(
            "hold HTML and were read as code",
            f"{file.name} lies among source code and is read as code (name it to read it as a page).",
            most=1,
        )
    yield from split_document(itertools.chain(taken, content.chunks))


def _raise_unless_optional(error: UserError, file: SourceFile, policy: Policy) -> None:
    """A doubt that a flag would settle stops the work, unless the file is one of many other things."""
    if file.among == "named" or (policy == "records" and not isinstance(error, NoText)):
        raise error


def _from_records(
    records: Iterator[Record], name: str, reading: Reading, log: ReadLog, only_known: bool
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
        if only_known and not has_text_name(columns[0]):
            raise NoText(f"{name} has no column that is plainly text. Name one with --text-field.")
        log.notice(
            "had their text column chosen",
            f"{name}: the text is taken from column {columns[0]!r} (--text-field names another).",
            most=1,
        )
    empty, first_empty = 0, ""
    for record in itertools.chain(sample, records):
        text = text_of(record, columns)
        if text and not text.isspace():
            yield from split_document([text])
        else:
            empty, first_empty = empty + 1, first_empty or record.place
    if empty:
        log.notice(
            "have records with no text",
            f"Records skipped for an empty {','.join(columns)!r}: {empty:,}, the first at {first_empty}.",
        )
