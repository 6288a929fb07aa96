"""Finds the files that sources stand for."""

import os
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path

from snuglm.config.errors import UserError
from snuglm.config.reading import Reading


def sources_available(sources: Sequence[str]) -> bool:
    return all(source == "-" or source.startswith("hf://") or os.path.exists(source) for source in sources)


def find_files(sources: Sequence[str]) -> Iterator[Path]:
    if not sources:
        root = Path(sysconfig.get_path("stdlib"))
        yield from sorted(path for path in root.rglob("*.py") if "site-packages" not in path.parts)
    for path in map(Path, sources):
        if not path.exists():
            raise UserError(f"{path} does not exist.")
        yield from sorted(item for item in path.rglob("*") if item.is_file()) if path.is_dir() else [path]


def stamp_of(sources: Sequence[str], reading: Reading, out: Path) -> str | None:
    return None
