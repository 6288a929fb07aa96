"""Documents and records from people's files."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snuglm.config.events import Report, silent
from snuglm.config.reading import Reading
from snuglm.data.pieces import Document, cut
from snuglm.data.sources import find_files
from snuglm.data.tally import Tally


@dataclass(frozen=True)
class Record:
    fields: dict[str, Any]
    place: str


def read_documents(
    sources: Sequence[str],
    reading: Reading = Reading(),
    report: Report = silent,
    *,
    tally: Tally | None = None,
    avoid: Mapping[Path, str] | None = None,
) -> Iterator[Document]:
    tally = tally or Tally(report)
    for path in find_files(sources):
        try:
            text = path.read_text(encoding="utf-8-sig")
        except ValueError:
            tally.skip(str(path), "not UTF-8")
            continue
        tally.files += 1
        yield from cut([text])


def read_records(
    sources: Sequence[str], reading: Reading = Reading(), report: Report = silent
) -> Iterator[Record]:
    for path in find_files(sources):
        for number, line in enumerate(path.read_text(encoding="utf-8-sig").split("\n"), start=1):
            if line.strip():
                fields = {key.strip().lower(): value for key, value in json.loads(line).items()}
                yield Record(fields, f"{path} line {number}")
