"""A file to read, and what it lies among: code, notes or data. That decides how JSON and CSV are read."""

import contextlib
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import IO, Literal

from snuglm.data.read.formats.base import Unreadable

# A file is "named" if the user gave it, and not a folder or an archive that holds it.
Surroundings = Literal["named", "data", "notes", "code"]

CODE_SUFFIXES = frozenset(
    re.findall(
        r"\w+",
        "py pyi ipynb js jsx mjs ts tsx vue c h cc cpp hpp cu cs java kt scala go rs rb php swift lua pl r "
        "hs ml ex erl clj dart zig sh ps1 sql css",
    )
)
JSON_LINES_SUFFIXES = frozenset({"jsonl", "ndjson", "jsonlines"})
TABLE_SUFFIXES = frozenset({"csv", "tsv", "tab", "psv"})
_DATA_SUFFIXES = JSON_LINES_SUFFIXES | TABLE_SUFFIXES | {"json", "parquet", "arrow", "xlsx"}
_COMPRESSED = re.compile(r"(\.(gz|gzip|bz2|xz|zst|zstd))+$")


@contextlib.contextmanager
def _explain_os_errors(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = f"cannot be read: {error.strerror or error}"
        raise Unreadable(f"{name} {reason}. Check the file and its permissions.", reason) from error


@dataclass(frozen=True, slots=True)
class SourceFile:
    """A file to read. `version` changes when the content does, and is None for a pipe."""

    name: str
    size: int
    open: Callable[[], IO[bytes]]
    among: Surroundings
    version: object = None
    explain_errors: Callable[[str], contextlib.AbstractContextManager[None]] = _explain_os_errors
    companion: str = ""  # Why to skip it, if it only accompanies a saved page or a chat export.
    in_program: bool = False  # Whether it lies among code that is more than a page's styles and scripts.


def suffix_of(name: str) -> str:
    """The extension in lower case, without the dot and whatever compression added."""
    stem, _, suffix = _COMPRESSED.sub("", re.split(r"[/\\]", name)[-1].lower()).rpartition(".")
    return suffix if stem else ""


def surroundings_of(files: Collection[tuple[str, int]]) -> Surroundings:
    """From (name, size): code if any file is source code, else data if most bytes are in data files."""
    data = notes = 0
    for name, size in files:
        suffix = suffix_of(name)
        if suffix in CODE_SUFFIXES:
            return "code"
        if suffix in _DATA_SUFFIXES:
            data += size
        elif not re.search(r"(^|[/\\])(readme|licen[sc]e)[^/\\]*$", name.lower()):
            notes += size
    return "data" if data > notes or len(files) == 1 else "notes"
