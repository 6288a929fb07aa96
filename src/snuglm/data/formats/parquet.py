"""Records from Parquet files, and from the Arrow files that the `datasets` library saves."""

import contextlib
from collections.abc import Callable, Iterator
from typing import IO, Any

from snuglm.config.errors import require
from snuglm.data.formats.base import RECORD_CHARS, Record, too_long, unique_names, unpacking

BATCH_BYTES = 2**22


def parquet_records(file: IO[bytes], name: str, expanded: Callable[[int], None]) -> Iterator[Record]:
    """`expanded` is told how many bytes came out, and may refuse them."""
    parquet = require("pyarrow.parquet", "formats", f"Reading {name}")
    with unpacking(name, "Parquet"):
        # Without these, a whole row group is held in memory, and some files are a single one.
        table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        groups = [table.metadata.row_group(at) for at in range(table.num_row_groups)]
        widest = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
        rows = max(1, min(128, BATCH_BYTES // (widest + 1)))
        yield from _records(table.iter_batches(rows, use_threads=False), name, expanded)


def arrow_records(file: IO[bytes], name: str, expanded: Callable[[int], None]) -> Iterator[Record]:
    ipc = require("pyarrow.ipc", "formats", f"Reading {name}")
    with unpacking(name, "Arrow"):
        indexed = file.read(6) == b"ARROW1"
        file.seek(0)
        if indexed:
            table = ipc.open_file(file)
            yield from _records(map(table.get_batch, range(table.num_record_batches)), name, expanded)
        else:
            yield from _records(ipc.open_stream(file), name, expanded)


def _records(batches: Iterator[Any], name: str, expanded: Callable[[int], None]) -> Iterator[Record]:
    number = 0
    for batch in batches:
        batch.validate(full=True)
        expanded(batch.nbytes)
        names = unique_names(batch.schema.names)
        for row in zip(*map(_values, batch.columns), strict=True):
            number += 1
            if batch.nbytes > RECORD_CHARS and sum(len(v) for v in row if isinstance(v, str)) > RECORD_CHARS:
                raise too_long(f"{name} row {number}")
            yield Record(dict(zip(names, row, strict=True)), f"{name} row {number}")


def _values(column: Any) -> list[Any]:
    """As JSON would hold them. Older programs store text as bytes, without saying that it is text."""
    kind = str(column.type)
    if kind.startswith(("time", "date", "duration", "decimal", "binary", "large_binary")):
        with contextlib.suppress(ValueError, NotImplementedError):
            column = column.cast("large_string")
    return column.to_pylist()
