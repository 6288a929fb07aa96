"""Records from Parquet files, and from the Arrow files that the `datasets` library saves."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from snuglm.core.errors import require
from snuglm.data.read.formats.base import RECORD_CHARS, Record, blame_file, too_long, unique_names
from snuglm.data.read.open_file import OpenFile

BATCH_BYTES = 2**22


def read_parquet(file: OpenFile) -> Iterator[Record]:
    parquet = require("pyarrow.parquet", "formats", f"Reading {file.name}")
    with blame_file(file.name, "Parquet"):
        # Without these, a whole row group is held in memory, and some files are a single one.
        table = parquet.ParquetFile(file.seekable(), buffer_size=2**20, pre_buffer=False)
        groups = [table.metadata.row_group(at) for at in range(table.num_row_groups)]
        widest = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
        rows = max(1, min(128, BATCH_BYTES // (widest + 1)))
        yield from _records(table.iter_batches(rows, use_threads=False), file)


def read_arrow(file: OpenFile) -> Iterator[Record]:
    ipc = require("pyarrow.ipc", "formats", f"Reading {file.name}")
    with blame_file(file.name, "Arrow"):
        if file.head.startswith(b"ARROW1"):
            table = ipc.open_file(file.seekable())
            yield from _records(map(table.get_batch, range(table.num_record_batches)), file)
        else:
            yield from _records(ipc.open_stream(file.seekable()), file)


def _records(batches: Iterator[Any], file: OpenFile) -> Iterator[Record]:
    numbers = itertools.count(1)
    for batch in batches:
        batch.validate(full=True)
        file.outermost.count_expanded(file.depth + 1, batch.nbytes)
        spelled, names = tuple(batch.schema.names), unique_names(batch.schema.names)
        for row in zip(*map(_values, batch.columns), strict=True):
            place = f"{file.name} row {next(numbers)}"
            if batch.nbytes > RECORD_CHARS and sum(len(v) for v in row if isinstance(v, str)) > RECORD_CHARS:
                raise too_long(place)
            yield Record(dict(zip(names, row, strict=True)), place, names=spelled, container="arrow")


def _values(column: Any) -> list[Any]:
    """As JSON would hold them. Older programs store text as bytes, without saying that it is text."""
    kind = str(column.type)
    if kind.startswith(("time", "date", "duration", "decimal", "binary", "large_binary")):
        with contextlib.suppress(ValueError, NotImplementedError):
            column = column.cast("large_string")
    return column.to_pylist()
