"""Documents and records from people's files: the one way in for every command."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from snuglm.config.events import Report, silent
from snuglm.config.reading import Reading
from snuglm.data.documents import documents_in
from snuglm.data.formats.base import Record, Unwanted, tidy
from snuglm.data.formats.decoding import check_encoding
from snuglm.data.opening import Content, Opener, TextFile
from snuglm.data.pieces import Document
from snuglm.data.sources import find_files
from snuglm.data.structure import records_in
from snuglm.data.tally import Tally
from snuglm.data.trees import Found

__all__ = ["Document", "Record", "read_documents", "read_records"]
_DEFAULTS = Reading()


def read_documents(
    sources: Sequence[str],
    reading: Reading = _DEFAULTS,
    report: Report = silent,
    *,
    tally: Tally | None = None,
    avoid: Mapping[Path, str] | None = None,
) -> Iterator[Document]:
    """The text of the sources, with long documents in pieces. `avoid` maps paths to reasons to skip them."""
    check_encoding(reading.encoding)
    count = tally or Tally(report)
    opener = Opener(functools.partial(documents_in, reading, count), reading, count, strict=False)
    yield from opener.all(find_files(sources, reading, count, avoid))
    if tally is None:
        count.finish(list_skipped=True)


def read_records(
    sources: Sequence[str], reading: Reading = _DEFAULTS, report: Report = silent
) -> Iterator[Record]:
    """Every row or object of the sources. A table's cells are strings; JSON and Parquet keep their types."""
    check_encoding(reading.encoding)
    tally = Tally(report)
    opener = Opener(functools.partial(_records_in, reading), reading, tally, strict=True)
    yield from opener.all(find_files(sources, reading, tally))
    tally.finish(list_skipped=True)


def _records_in(reading: Reading, file: Found, content: Content) -> Iterator[Record]:
    if isinstance(content, TextFile):
        records = records_in(content, file.name, reading, insist=file.among == "named")
        if records is None and content.head.strip():
            raise Unwanted("it holds no records; give JSONL, JSON, CSV with a header, xlsx or Parquet")
        content = records or iter(())
    for record in content:
        yield dataclasses.replace(record, fields=_tidied(record.fields))


def _tidied(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _tidied(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_tidied(item) for item in value]
    return tidy(value) if isinstance(value, str) else value
