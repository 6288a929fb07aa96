"""Records from the sheets of an Excel workbook."""

import datetime
import itertools
import re
import warnings
from collections.abc import Iterator
from typing import Any

from snuglm.core.errors import require
from snuglm.data.read.formats.base import Record, blame_file
from snuglm.data.read.formats.columns import known_names
from snuglm.data.read.formats.tables import SAMPLE_ROWS, filled_width, find_header, table_records
from snuglm.data.read.open_file import OpenFile


def read_excel(file: OpenFile) -> Iterator[Record]:
    """Every visible sheet; or, if some name a known column, only those, since the rest are notes or sums."""
    name, known = file.name, known_names(file.reading)
    openpyxl = require("openpyxl", "formats", f"Reading {name}")
    warnings.filterwarnings("ignore", module="openpyxl")  # They concern styles, which are not read.
    with blame_file(name, "Excel"):
        book = openpyxl.load_workbook(file.seekable(), read_only=True, data_only=True)
        headers = []
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # Some programs declare a wrong size, which would cut the rows short.
            if sheet.sheet_state != "visible":
                file.log.skip(f"{name} sheet {sheet.title!r}", "a hidden sheet")
            elif sample := [cells for _, cells in itertools.islice(_rows(sheet, name), SAMPLE_ROWS)]:
                headers.append((sheet, find_header(sample, known)))
        any_known = any(header.known for _, header in headers)
        for sheet, header in headers:
            if header.known or not any_known:
                yield from table_records(_rows(sheet, name), header, ragged=True, sheet=sheet.title)
            else:
                file.log.skip(f"{name} sheet {sheet.title!r}", "lacks the columns of the other sheets")


def _rows(sheet: Any, name: str) -> Iterator[tuple[str, list[str]]]:
    for number, row in enumerate(sheet.iter_rows(), start=1):
        cells = [_cell_text(cell) for cell in row]
        if filled_width(cells):
            yield f"{name} sheet {sheet.title!r} row {number}", cells


def _cell_text(cell: Any) -> str:
    """A cell as text, the way it would come out in a CSV file."""
    value = cell.value
    if value is None or cell.data_type == "e":
        return ""
    if isinstance(value, str):  # XML cannot hold control characters, so Excel spells them like _x000D_.
        return re.sub(r"_x(00[01][0-9A-F])_", lambda match: chr(int(match[1], 16)), value)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return f"{value * 100:.15g}%" if cell.number_format.endswith("%") else f"{value:.15g}"
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return str(value)
