"""The file of replies: a line for each row, added as it is done, so that a killed job goes on from it."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from snuglm.core.errors import SnugError, UserError
from snuglm.core.files import read_versioned, to_plain, write_versioned

KIND, VERSION = "replies", 1
ADDED = ("reply", "stopped")
REMEDY = "Give another --out, or delete it to start again."


def line_of(row: Mapping[str, Any], reply: str, stopped: bool) -> bytes:
    """A column of the row that has the name of an added one is kept, with `input_` before its name."""
    line = {}
    for name, value in row.items():
        if name in ADDED:
            while name in row:
                name = f"input_{name}"
        line[name] = value
    text = json.dumps(to_plain(line) | {"reply": reply, "stopped": stopped}, ensure_ascii=False, default=str)
    # JSON may hold these as they are, but many readers take them for the end of a line.
    for char in "\x85\u2028\u2029":
        text = text.replace(char, f"\\u{ord(char):04x}")
    return f"{text}\n".encode(errors="backslashreplace")


@contextlib.contextmanager
def continued(
    path: Path, rows: Sequence[Mapping[str, Any]], settings: dict[str, Any]
) -> Iterator[tuple[IO[bytes], list[bool]]]:
    """The file, open at its end, and `stopped` of each row that it has already."""
    record, lock = path.with_name(f".{path.name}.snug"), path.with_name(f".{path.name}.lock")
    if path.exists() and not path.is_file():
        raise UserError(f"--out {path} is not a file. Give one, such as replies.jsonl.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock, timeout=0):
            stopped, end = _kept(path, record, rows, settings) if path.exists() else ([], 0)
            write_versioned(record, KIND, VERSION, settings)
            with path.open("ab") as file:
                file.truncate(end)
                yield file, stopped
    except Timeout:
        raise UserError(f"Another process is writing {path}. Wait for it, or give another --out.") from None
    except OSError as error:
        raise SnugError(
            f"Could not write {path}: {error.strerror or error}. "
            "Free some space or fix the permissions, then run the same command again."
        ) from error


def _kept(
    path: Path, record: Path, rows: Sequence[Mapping[str, Any]], settings: dict[str, Any]
) -> tuple[list[bool], int]:
    """Of the whole lines: whether each reply stopped, and their size. A kill can leave part of one more."""
    if not path.stat().st_size:
        return [], 0
    if not record.exists():
        raise UserError(f"{path} exists, and was not written by this command. {REMEDY}")
    earlier = read_versioned(record, KIND, VERSION)
    if changed := [name for name, value in to_plain(settings).items() if earlier.get(name) != value]:
        raise UserError(f"{path} holds replies made with another {', '.join(changed)}. {REMEDY}")
    stopped, end = list[bool](), 0
    with path.open("rb") as file:
        for line in file:
            if not line.endswith(b"\n"):
                break
            try:
                found = json.loads(line)
                same = found == json.loads(line_of(rows[len(stopped)], found["reply"], found["stopped"]))
            except (ValueError, LookupError, TypeError):
                same = False
            if not same:
                raise UserError(f"{path}, line {len(stopped) + 1}, is not that row of --prompts. {REMEDY}")
            stopped.append(found["stopped"])
            end += len(line)
    return stopped, end
