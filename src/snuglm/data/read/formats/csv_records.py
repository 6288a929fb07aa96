"""Records from CSV and TSV, with the separator and the quoting worked out from the first rows."""

import csv
import io
import itertools
import re
from collections import deque
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass

from snuglm.data.read.formats.base import RECORD_CHARS, Malformed, Record, too_long
from snuglm.data.read.formats.tables import SAMPLE_ROWS, Header, filled_width, find_header, table_records

SEPARATORS = ",;\t|"
# A table of one column is read with a separator that text does not hold, so its commas need no quotes.
_NO_SEPARATOR = "\x1f"
_EXCEL_SEPARATOR = re.compile(r'"?sep=([^\w\s"]|\t)"?[,;\t]*\n', re.IGNORECASE)
_EXCEL_LITERAL = re.compile(r'^="([^"]*)"\Z')  # Exports write ="007" so that Excel keeps the zeros.
csv.field_size_limit(max(csv.field_size_limit(), RECORD_CHARS + 1))


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    skipinitialspace: bool = False
    quoting: int = csv.QUOTE_MINIMAL


@dataclass(frozen=True)
class Table:
    dialect: Dialect
    header: Header
    regular: float  # The share of rows that are as wide as the header.

    @property
    def merit(self) -> tuple[bool, bool, bool, float, int]:
        header, columns = self.header, len(self.header.names)
        return header.known, columns > 1 and self.regular >= 0.5, header.row >= 0, self.regular, columns

    @property
    def convincing(self) -> bool:
        """Whether text that no extension vouches for is a table, and not prose with commas."""
        names = self.header.names
        terse = all(name.count(" ") < 4 and name[-1] not in ".!?" for name in names)
        drawn = self.dialect.delimiter == "|" and names[0] == "1"  # A Markdown table.
        headed = self.header.known and self.header.row < 6 and len(names) > 1
        return headed and terse and not drawn and self.regular >= 0.8


def sniff_table(head: str, whole: bool, known: Set[str]) -> Table | None:
    """The best reading of a file's first text, if it has rows. csv.Sniffer is misled by prose in cells."""
    if not whole and "\n" in head:
        head = head[: head.rindex("\n") + 1]
    declared = _EXCEL_SEPARATOR.match(head)
    dialects = []
    for separator in declared[1] if declared else [mark for mark in SEPARATORS if mark in head] or ",":
        if separator == "\t":
            dialects += [Dialect(separator), Dialect(separator, quoting=csv.QUOTE_NONE)]
        else:
            dialects += [Dialect(separator, skipinitialspace=True), Dialect(separator)]
    tables = [table for dialect in dialects if (table := _try_dialect(head, whole, dialect, known))]
    if not tables:
        return None
    best = max(tables, key=lambda table: table.merit)
    if (len(best.header.names) == 1 and best.regular < 1) or (best.header.row < 0 and best.regular < 0.8):
        return _try_dialect(head, whole, Dialect(_NO_SEPARATOR), known) or best
    return best


def csv_records(chunks: Iterable[str], name: str, table: Table) -> Iterator[Record]:
    rows = _rows(_lines(chunks), name, table.dialect, len(table.header.names))
    return table_records(rows, table.header, ragged=False)


def _try_dialect(head: str, whole: bool, dialect: Dialect, known: Set[str]) -> Table | None:
    rows, broken = _first_rows(head, whole, dialect)
    if not rows:
        return None
    header = find_header(rows, known)
    top = max(header.row, 0)
    if dialect.skipinitialspace:
        # A cell's first spaces are its own, unless the header too has one after each separator.
        unstripped, _ = _first_rows(head, whole, Dialect(dialect.delimiter))
        names = unstripped[top][1 : filled_width(unstripped[top])] if top < len(unstripped) else []
        if not names or not all(name.startswith(" ") for name in names):
            return None
    widths = (len(header.names), len(rows[top]))
    fits = [len(row) in widths or filled_width(row) in widths for row in rows[header.row + 1 :]]
    if broken:
        fits.append(False)
    # A row that the first text does not reach the end of is given the benefit of the doubt.
    return Table(dialect, header, sum(fits) / len(fits) if fits else float(not whole))


def _first_rows(head: str, whole: bool, dialect: Dialect) -> tuple[list[list[str]], bool]:
    """Some rows, and whether bad quoting ended them. The end of `head` may cut a sound cell short."""
    lines, rows = _lines([head]), []
    try:
        for _, cells in itertools.islice(_rows(lines, "", dialect, 0), SAMPLE_ROWS):
            rows.append(cells)
    except Malformed:
        return rows, whole or next(lines, None) is not None
    return rows, False


def _lines(chunks: Iterable[str]) -> Iterator[str]:
    """Unlike `splitlines`, this leaves form feeds and Unicode's separators inside their lines."""
    line = ""
    for chunk in chunks:
        for part in io.StringIO(chunk):
            line += part
            if line.endswith("\n") or len(line) > RECORD_CHARS:
                yield line
                line = ""
    if line := line.removesuffix("\x1a"):  # DOS ended files with Ctrl-Z.
        yield line


def _rows(lines: Iterator[str], name: str, dialect: Dialect, width: int) -> Iterator[tuple[str, list[str]]]:
    """The rows that are not empty, each with its place."""
    again: deque[str] = deque()
    taken: list[str] = []
    number, size = 1, 0

    def feed() -> str:
        nonlocal size
        taken.append(again.popleft() if again else next(lines, ""))
        if (size := size + len(taken[-1])) > RECORD_CHARS:
            raise too_long(f"{name} line {number}")
        return taken[-1]

    reader = csv.reader(iter(feed, ""), strict=True, **vars(dialect))
    while True:
        try:
            cells = next(reader, None)
        except csv.Error as error:
            # Many programs write TSV and single columns without quoting, so a quote may be just text.
            cells = taken[0].removesuffix("\n").split(dialect.delimiter)
            if dialect.delimiter not in ("\t", _NO_SEPARATOR) or len(cells) != width:
                fault = f"{name} line {number} has a quote that is not closed where its cell ends"
                raise Malformed(fault, 'Write a quote inside a cell as ""') from error
            again.extendleft(reversed(taken[1:]))
            del taken[1:]
            reader = csv.reader(iter(feed, ""), strict=True, **vars(dialect))
        if cells is None:
            return
        if filled_width(cells) and not (number == 1 and _EXCEL_SEPARATOR.match(taken[0])):
            cells = [_EXCEL_LITERAL.sub(r"\1", cell) if cell[:2] == '="' else cell for cell in cells]
            yield f"{name} line {number}", cells
        number, size = number + len(taken), 0
        taken.clear()
