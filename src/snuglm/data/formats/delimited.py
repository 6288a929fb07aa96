"""Records from CSV and TSV, with the separator and the quoting worked out from the first rows."""

import contextlib
import csv
import itertools
import re
from collections import deque
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass
from typing import Literal

from snuglm.data.formats.base import RECORD_CHARS, Malformed, Record, too_long
from snuglm.data.formats.tables import SAMPLE_ROWS, Header, extent, find_header, table_records

SEPARATORS = ",;\t|"
# A table of one column is read with a separator that text does not hold, so its commas need no quotes.
_NO_SEPARATOR = "\x1f"
_EXCEL_SEPARATOR = re.compile(r'"?sep=([^\w\s"]|\t)"?[,;\t]*\n', re.IGNORECASE)
_EXCEL_LITERAL = re.compile(r'="([^"]*)"')
csv.field_size_limit(max(csv.field_size_limit(), RECORD_CHARS + 1))


@dataclass(frozen=True)
class Dialect:
    separator: str
    spaced: bool = False
    quoted: bool = True


@dataclass(frozen=True)
class Layout:
    dialect: Dialect
    header: Header
    regular: float  # The share of rows that are as wide as the header.

    @property
    def convincing(self) -> bool:
        """Whether text that no extension vouches for is a table, and not prose with commas."""
        names = self.header.names
        terse = all(name.count(" ") < 4 and name[-1] not in ".!?" for name in names)
        drawn = self.dialect.separator == "|" and names[0] == "1"  # A Markdown table.
        headed = self.header.known and self.header.row < 6 and len(names) > 1
        return headed and terse and not drawn and self.regular >= 0.8


def find_layout(head: str, whole: bool, known: Set[str]) -> Layout | None:
    """The reading of a file's first text that gives the best table. None if there are no rows."""
    if not whole and "\n" in head:
        head = head[: head.rindex("\n") + 1]
    declared = _EXCEL_SEPARATOR.match(head)
    separators = declared[1] if declared else [mark for mark in SEPARATORS if mark in head] or ","
    layouts = []
    for separator in separators:
        dialects = [Dialect(separator, spaced=True), Dialect(separator)]
        if separator == "\t":
            dialects = [Dialect(separator), Dialect(separator, quoted=False)]
        layouts += [layout for dialect in dialects if (layout := _try(head, whole, dialect, known))]
    if not layouts:
        return None
    best = max(layouts, key=_merit)
    if (len(best.header.names) == 1 and best.regular < 1) or (best.header.row < 0 and best.regular < 0.8):
        return _try(head, whole, Dialect(_NO_SEPARATOR), known) or best
    return best


def delimited_records(chunks: Iterable[str], name: str, layout: Layout) -> Iterator[Record]:
    rows = _rows(_lines(chunks, name), name, layout.dialect, len(layout.header.names))
    return table_records(
        ((f"{name} line {line}", cells) for line, cells in rows), layout.header, ragged=False
    )


def _merit(layout: Layout) -> tuple[bool, bool, bool, float, int]:
    header = layout.header
    columns = len(header.names)
    return header.known, columns > 1 and layout.regular >= 0.5, header.row >= 0, layout.regular, columns


def _try(head: str, whole: bool, dialect: Dialect, known: Set[str]) -> Layout | None:
    rows: list[list[str]] = []
    broken = False
    try:
        for _, cells in itertools.islice(_rows(_lines([head], ""), "", dialect, 0), SAMPLE_ROWS):
            rows.append(cells)
    except Malformed as error:
        broken = whole or "end of data" not in str(error.__cause__)
    if not rows:
        return None
    header = find_header(rows, known)
    if dialect.spaced and not _is_spaced(head, dialect.separator, header):
        return None
    widths = (len(header.names), len(rows[max(header.row, 0)]))
    body = rows[header.row + 1 :]
    fitting = sum(len(row) in widths or extent(row) in widths for row in body)
    # A row that the first text does not reach the end of is given the benefit of the doubt.
    regular = fitting / (len(body) + broken) if body or broken else float(not whole)
    return Layout(dialect, header, regular)


def _is_spaced(head: str, separator: str, header: Header) -> bool:
    """Whether the header has a space after each separator. Otherwise a cell's first spaces are its own."""
    with contextlib.suppress(Malformed):
        rows = _rows(_lines([head], ""), "", Dialect(separator), 0)
        for _, cells in itertools.islice(rows, max(header.row, 0), None):
            return len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1 : extent(cells)] or [""])
    return False


def _lines(chunks: Iterable[str], name: str) -> Iterator[str]:
    """Unlike `splitlines`, this leaves form feeds and Unicode's separators inside their lines."""
    parts: list[str] = []
    waiting, count = 0, 0
    for chunk in chunks:
        *ended, rest = chunk.split("\n")
        if ended:
            ended[0] = "".join([*parts, ended[0]])
            parts, waiting, count = [], 0, count + len(ended)
            yield from (line + "\n" for line in ended)
        parts.append(rest)
        if (waiting := waiting + len(rest)) > RECORD_CHARS:
            raise too_long(f"{name} line {count + 1}")
    if last := "".join(parts).removesuffix("\x1a"):  # DOS ended files with Ctrl-Z.
        yield last


def _rows(lines: Iterator[str], name: str, dialect: Dialect, width: int) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not empty, each with the number of its first line."""
    again: deque[str] = deque()
    taken: list[str] = []
    number, size = 1, 0

    def feed() -> Iterator[str]:
        nonlocal size
        while line := again.popleft() if again else next(lines, ""):
            taken.append(line)
            if (size := size + len(line)) > RECORD_CHARS:
                raise too_long(f"{name} line {number}")
            yield line

    def new_reader() -> Iterator[list[str]]:
        quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE
        return csv.reader(
            feed(), delimiter=dialect.separator, skipinitialspace=dialect.spaced, quoting=quoting, strict=True
        )

    reader = new_reader()
    while True:
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            # Many programs write TSV and single columns without quoting, so a quote may be just text.
            cells = taken[0].removesuffix("\n").split(dialect.separator)
            if dialect.separator not in ("\t", _NO_SEPARATOR) or len(cells) != width:
                raise Malformed(
                    f"{name} line {number} has a quote that is not closed where its cell ends. "
                    'Write a quote inside a cell as "", or read the file as plain text with --no-records.'
                ) from error
            again.extendleft(reversed(taken[1:]))
            del taken[1:]
            reader = new_reader()
        if extent(cells) and not (number == 1 and _EXCEL_SEPARATOR.match(taken[0])):
            yield number, [_unwrapped(cell) if cell[:2] == '="' else cell for cell in cells]
        number, size = number + len(taken), 0
        taken.clear()


def _unwrapped(cell: str) -> str:
    """Exports write ="007" so that Excel keeps the zeros."""
    return match[1] if (match := _EXCEL_LITERAL.fullmatch(cell)) else cell
