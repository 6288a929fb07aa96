"""Finds the header among rows of cells, and turns the rows below it into records."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass

from snuglm.data.read.formats.base import Malformed, Record, normalize_key, unique_names

SAMPLE_ROWS = 60
LOWEST_HEADER = 20
_NUMBER = re.compile(r"[-+]?\d[\d.,:/ -]*")


@dataclass(frozen=True)
class Header:
    """`row` counts rows that are not empty, from 0. It is -1 in a table with no header."""

    row: int
    names: list[str]
    known: bool


def filled_width(cells: Sequence[str]) -> int:
    """How many cells there are, up to the last that is not blank."""
    count = len(cells)
    while count and not cells[count - 1].strip():
        count -= 1
    return count


def find_header(rows: Sequence[Sequence[str]], known: Set[str]) -> Header:
    """The first row that names a known column, or else the first that is as wide as the table."""
    widths = Counter(map(filled_width, rows))
    usual = max(widths, key=lambda width: (widths[width], width))
    top = list(enumerate(rows[:LOWEST_HEADER]))
    naming = [at for at, row in top if _names_a_column(row, rows[at + 1 :], known)]
    # A title or a line of export details can hold a known word too, but it is narrower than the table.
    if naming:
        at = next((at for at in naming if filled_width(rows[at]) >= usual), naming[0])
        return Header(at, unique_names(rows[at][: filled_width(rows[at])]), True)
    unnamed = 1 if usual > 1 else 0  # pandas gives its index column no name.
    for at, row in top:
        if filled_width(row) >= usual and sum(not cell.strip() for cell in row[:usual]) <= unnamed:
            if _could_be_names(row):
                return Header(at, unique_names(row[: filled_width(row)]), False)
            break
    return Header(-1, unique_names([""] * max(widths)), False)


def table_records(
    rows: Iterable[tuple[str, Sequence[str]]], header: Header, *, ragged: bool, sheet: str = ""
) -> Iterator[Record]:
    """`rows` are (place, cells), none empty. Unless `ragged`, a cell beyond the header is a fault."""
    names, width = header.names, len(header.names)
    heading: list[str] = []
    spelled: tuple[str, ...] = ()
    for at, (place, cells) in enumerate(rows):
        if at <= header.row:
            heading, spelled = list(map(normalize_key, cells)), tuple(cells)
            width = max(len(names), len(cells)) if at == header.row else width
            continue
        if heading and len(cells) == len(heading) and list(map(normalize_key, cells)) == heading:
            continue  # Joined files repeat the header.
        if header.row > 0 and len(cells) == 1 and cells[0].strip() == "```":
            continue  # A table copied from a chat comes within a code fence.
        if len(cells) > width and filled_width(cells) > width and not ragged:
            fault = f"{place} has {filled_width(cells)} cells, and the table has {width} columns"
            remedy = "Put quotes around a cell that holds the separator"
            yield Record({}, place, sheet, container="table", fault=Malformed(fault, remedy))
            continue
        fields = dict.fromkeys(names, "") | dict(zip(names, cells, strict=False))
        for number, cell in enumerate(cells[len(names) :], start=len(names) + 1):
            if cell.strip():
                fields[str(number)] = cell
        yield Record(fields, place, sheet, spelled, "table")


def _names_a_column(row: Sequence[str], below: Sequence[Sequence[str]], known: Set[str]) -> bool:
    for column, cell in enumerate(row):
        if normalize_key(cell) in known:
            # A word that fills much of its column is a value, as in a column of kinds: text, image, text.
            repeats = sum(other != row and other[column : column + 1] == [cell] for other in below)
            if repeats < 2 and not _NUMBER.fullmatch(row[0].strip()):
                return True
    return False


def _could_be_names(row: Sequence[str]) -> bool:
    cells = [cell.strip() for cell in row]
    return not any(
        len(cell) > 48 or _NUMBER.fullmatch(cell) or (cell.count(" ") > 1 and cell[-1] in ".!。")
        for cell in cells
    )
