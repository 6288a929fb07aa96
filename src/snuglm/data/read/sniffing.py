"""Decides whether a text file holds records, and gives them."""

from collections.abc import Iterator

from snuglm.config.reading import Reading
from snuglm.data.read.files import CODE_SUFFIXES, JSON_LINES_SUFFIXES, TABLE_SUFFIXES, suffix_of
from snuglm.data.read.formats.base import Record
from snuglm.data.read.formats.columns import known_names
from snuglm.data.read.formats.csv_records import csv_records, sniff_table
from snuglm.data.read.formats.json_records import json_records, looks_like_json
from snuglm.data.read.open_file import TextFile

_JSON_SUFFIXES = JSON_LINES_SUFFIXES | {"json"}
_VAGUE_SUFFIXES = {"", "txt", "text", "dat", "data", "xls"}


def has_dataset_suffix(name: str) -> bool:
    return suffix_of(name) in _JSON_SUFFIXES | TABLE_SUFFIXES


def sniff_records(
    text: TextFile, name: str, reading: Reading, insist: bool = False, keep_faults: bool = False
) -> Iterator[Record] | None:
    """With `keep_faults`, a line that cannot be parsed is a record with a `fault`, and no error."""
    records = _sniff(text, name, reading, insist)
    return records if records is None or keep_faults else map(_sound, records)


def _sound(record: Record) -> Record:
    if record.fault:
        raise record.fault
    return record


def _sniff(text: TextFile, name: str, reading: Reading, insist: bool) -> Iterator[Record] | None:
    """The content counts before the extension. With `insist`, whatever opens like JSON is read as JSON."""
    suffix = suffix_of(name)
    if suffix in CODE_SUFFIXES or not text.head.strip():
        return None
    opens = text.head.lstrip()[0] in "{["
    if looks_like_json(text.head, text.whole) or (opens and (insist or suffix in _JSON_SUFFIXES)):
        return json_records(text.chunks, name, reading)
    if suffix in TABLE_SUFFIXES | _JSON_SUFFIXES | _VAGUE_SUFFIXES or insist:
        known = known_names(reading)
        top = "\n".join(text.head[:8192].split("\n", 12)[:12]).lower()
        if suffix in TABLE_SUFFIXES or any(word in top for word in known):  # Most prose need not be parsed.
            table = sniff_table(text.head, text.whole, known)
            if table and (suffix in TABLE_SUFFIXES or table.convincing):
                return csv_records(text.chunks, name, table)
    return json_records(text.chunks, name, reading) if suffix in _JSON_SUFFIXES else None
