"""What every format shares: the record, the limits and the ways to fail."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Literal

from snuglm.core.errors import SnugError, UserError, first_line, require

RECORD_CHARS = 64_000_000
JSON_DEPTH = 100
# Text compresses 3 to 10 times and logs up to about 100. Small files may expand as they like.
EXPANSION_RATIO = 500
EXPANSION_FLOOR = 100_000_000
CONTAINER_DEPTH = 6


@dataclass(frozen=True, slots=True)
class Record:
    """A row or an object. Keys are in lower case and stripped; `place` names the file and the line."""

    fields: dict[str, Any]
    place: str
    sheet: str = ""
    names: tuple[str, ...] = field(default=(), compare=False)  # The keys as the file spells them.
    container: Literal["json", "table", "arrow"] = "json"
    file: str = ""
    fault: "Malformed | None" = None  # Of a line that could not be parsed, in a file that goes on after it.


class Unwanted(UserError):
    """A file that holds nothing to learn from. It is skipped, and the message is the reason."""

    def __init__(self, reason: str, warn: bool = False) -> None:
        super().__init__(reason)
        self.warn = warn


class Unreadable(UserError):
    """A file whose bytes cannot be had or decoded. In a folder it is skipped with a warning."""

    def __init__(self, message: str, reason: str) -> None:
        super().__init__(message)
        self.reason = reason


class Malformed(UserError):
    """Text that is not the JSON or the table that it seemed to be."""

    def __init__(self, fault: str, remedy: str) -> None:
        super().__init__(f"{fault}. {remedy}, or read the file as plain text with --no-records.")
        self.advice = f"{fault}. {remedy}."


class Excludable(UserError):
    """A fault that stops the work, and that leaving one file out would get past."""

    def __init__(self, message: str) -> None:
        super().__init__(f"{message} Or leave the file out with --exclude.")


def too_long(place: str) -> Malformed:
    fault = f"{place} starts a record of more than {RECORD_CHARS:,} characters, which is the limit"
    return Malformed(fault, "Look for an unclosed quote, split the record")


def too_large(name: str) -> Excludable:
    return Excludable(f"{name} holds more than {RECORD_CHARS:,} characters, which is the limit. Split it.")


def document_library(module: str, name: str) -> ModuleType:
    """Import a library of the `documents` extra. Without it, the rest of a folder is still read."""
    try:
        return require(module, "documents", f"Reading {name}")
    except UserError as error:
        reason = "needs the documents extra; in the snuglm checkout, run: pip install '.[documents]'"
        raise Unreadable(str(error), reason) from error


@contextlib.contextmanager
def blame_file(name: str, kind: str) -> Iterator[None]:
    """Blame the file for whatever a library raises while it reads one: they raise nearly every class."""
    try:
        yield
    except (SnugError, MemoryError):
        raise
    except Exception as error:
        detail = first_line(error)[:120] or type(error).__name__
        raise Unreadable(
            f"{name} is not a whole {kind} file ({detail}). Copy or download it again, "
            "or leave it out with --exclude.",
            f"a damaged {kind} file",
        ) from error


def normalize_key(name: str) -> str:
    """A key or column name without the differences that people do not mean."""
    return name.replace("\ufeff", "").strip().lower()


def unique_names(names: Iterable[str]) -> list[str]:
    """Normalized names. A column without one gets its number, and a second `text` becomes `text (2)`."""
    seen: Counter[str] = Counter()
    unique = []
    for number, name in enumerate(names, start=1):
        name = normalize_key(name) or str(number)
        seen[name] += 1
        unique.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return unique


def normalize_text(text: str) -> str:
    """Line ends as `\\n`, and U+FFFD for half of a surrogate pair, which JSON can spell and UTF-8 cannot."""
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
