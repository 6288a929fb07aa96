"""Documents and records from people's files: the one way in for every command."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from snuglm.config.reading import Reading
from snuglm.core.events import Reporter, silent
from snuglm.data.read.documents import documents_in, documents_of_texts
from snuglm.data.read.files import SourceFile
from snuglm.data.read.formats.base import Record, Unwanted, normalize_text
from snuglm.data.read.formats.decoding import check_encoding
from snuglm.data.read.log import ReadLog
from snuglm.data.read.open_file import TextFile
from snuglm.data.read.sniffing import sniff_records
from snuglm.data.read.sources import find_files
from snuglm.data.read.splitting import Document
from snuglm.data.read.unpacking import Content, Unpacker

__all__ = ["Document", "Record", "read_documents", "read_records"]
_DEFAULTS = Reading()


def read_documents(
    sources: Sequence[str],
    reading: Reading = _DEFAULTS,
    report: Reporter = silent,
    *,
    log: ReadLog | None = None,
    avoid: Mapping[Path, str] | None = None,
    document_formats: bool = True,
) -> Iterator[Document]:
    """The text of the sources, with long documents in pieces. `avoid` maps paths to reasons to skip them.

    Without `document_formats`, PDF files and the like are skipped and web pages and the like are read raw.
    """
    check_encoding(reading.encoding)
    log = log or ReadLog(report)
    unpacker = Unpacker(functools.partial(documents_in, reading, log), reading, log, strict=False)
    if document_formats:
        unpacker.convert_texts = functools.partial(documents_of_texts, log)
    yield from unpacker.read(find_files(sources, reading, log, avoid))
    if log is None:
        log.finish(list_skipped=True)


def read_records(
    sources: Sequence[str],
    reading: Reading = _DEFAULTS,
    report: Reporter = silent,
    *,
    log: ReadLog | None = None,
    keep_faults: bool = False,
) -> Iterator[Record]:
    """Every row or object of the sources. A table's cells are strings; JSON and Parquet keep their types."""
    check_encoding(reading.encoding)
    log = log or ReadLog(report)
    unpacker = Unpacker(functools.partial(_records_in, reading, keep_faults), reading, log, strict=True)
    yield from unpacker.read(find_files(sources, reading, log))
    log.finish(list_skipped=True)


def _records_in(reading: Reading, keep_faults: bool, file: SourceFile, content: Content) -> Iterator[Record]:
    if isinstance(content, TextFile):
        records = sniff_records(content, file.name, reading, file.among == "named", keep_faults)
        if records is None and content.head.strip():
            raise Unwanted("it holds no records; give JSONL, JSON, CSV with a header, xlsx or Parquet")
        content = records or iter(())
    for record in content:
        yield dataclasses.replace(record, fields=normalized(record.fields), file=file.name)


def normalized(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: normalized(item) for key, item in value.items()}
    if isinstance(value, list):
        return [normalized(item) for item in value]
    return normalize_text(value) if isinstance(value, str) else value
