"""Tells a tree of code from one of notes or of data, which decides how its JSON and CSV files are read."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import IO, Literal

from snuglm.data.screen import Screen
from snuglm.data.tally import Tally

Among = Literal["named", "data", "notes", "code"]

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


@dataclass(frozen=True, slots=True)
class Found:
    """A file to read. `version` changes when the content does, and is None for a pipe."""

    name: str
    size: int
    open: Callable[[], IO[bytes]]
    among: Among
    version: object = None


def suffix_of(name: str) -> str:
    """The extension in lower case, without the dot and whatever compression added."""
    stem, _, suffix = _COMPRESSED.sub("", re.split(r"[/\\]", name)[-1].lower()).rpartition(".")
    return suffix if stem else ""


def kind_of_tree(files: Collection[tuple[str, int]]) -> Among:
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


def screen_listing(
    paths: Iterable[str], control: Mapping[str, bytes], name: str, screen: Screen, tally: Tally
) -> list[str]:
    """The paths to read from a flat listing, as of an archive. `control` holds the CONTROL_FILES."""
    tree: dict[str, dict[str, None]] = {"": {}}
    for path in paths:
        folder = ""
        for part in path.split("/")[:-1]:
            tree.setdefault(folder, {})[part + "/"] = None
            folder += part + "/"
        tree.setdefault(folder, {})[path[len(folder) :]] = None

    kept: list[str] = []
    pending = [("", screen)]
    while pending:
        path, rules = pending.pop()
        verdict: Screen | str | None = rules.reason(path) if path else None
        if verdict is None and path in tree:
            names = {child.rstrip("/") for child in tree[path]}
            verdict = rules.enter(path, names, lambda child: control.get(path + child, b""))  # noqa: B023
        if isinstance(verdict, str):
            tally.skip(f"{name}/{path}".rstrip("/"), verdict)
        elif verdict is None:
            kept.append(path)
        else:
            children = sorted(tree[path], key=lambda child: child.rstrip("/"), reverse=True)
            pending += [(path + child, verdict) for child in children if child]
    return kept
