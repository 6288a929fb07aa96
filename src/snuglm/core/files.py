"""Writes that survive a kill or a full disk, and JSON files that carry a format version."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import math
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import psutil
import tenacity

from snuglm.core.errors import SnugError, UserError

T = TypeVar("T")
PARTIAL = ".snug-partial-"
SEAL = "content_sha256"  # snuglm 0.1 wrote none.
# Windows' errors for a file that another program has open, as a virus scanner has every new one:
# access denied, sharing violation, lock violation, and a folder whose files are not gone yet.
HELD = (5, 32, 33, 145)
# How long to wait for it: where the work cannot go on otherwise, and where a later tidying can make up.
PATIENT_SECONDS, BRIEF_SECONDS = 30.0, 1.0


class Damaged(SnugError):
    """A stored file is missing, cut short or altered."""


class DamagedData(Damaged):
    """Prepared data is damaged. A run that finds this out saves before it stops."""


def since_version(version: int, default: Any) -> Any:
    """A field that a format gained. It is written only where it is used, so older releases read the rest."""
    return dataclasses.field(default=default, metadata={"version": version})


def version_needed(value: Any) -> int:
    """The oldest version of its format that holds a dataclass."""
    if not dataclasses.is_dataclass(value):
        return 1
    pairs = [(field, getattr(value, field.name)) for field in dataclasses.fields(value)]
    used = [field.metadata.get("version", 1) for field, item in pairs if item != field.default]
    return max([1, *used, *(version_needed(item) for _, item in pairs)])


def to_plain(value: Any) -> Any:
    """Dataclasses, paths and tuples as strict JSON data; non-finite numbers become null."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        pairs = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        return {
            f.name: to_plain(item) for f, item in pairs if "version" not in f.metadata or item != f.default
        }
    if isinstance(value, Mapping):
        return {key: to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return str(value) if isinstance(value, Path) else value


def from_plain(cls: type[T], value: Any) -> T:
    """The inverse of `to_plain`. Raises ValueError if the data does not have the dataclass's types."""
    return msgspec.convert(value, cls, dec_hook=lambda kind, text: kind(text))


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sha256_of_json(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def is_held(error: BaseException) -> bool:
    return getattr(error, "winerror", None) in HELD


def _once_released(action: Callable[[], object], seconds: float) -> None:
    tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_held),
        wait=tenacity.wait_exponential(multiplier=0.01, max=0.5),
        stop=tenacity.stop_after_delay(seconds),
        reraise=True,
    )(action)


def rename(source: Path | str, target: Path, seconds: float = PATIENT_SECONDS) -> None:
    """`os.replace`, waiting while another program holds either file."""
    _once_released(lambda: os.replace(source, target), seconds)


def set_aside(path: Path) -> Path:
    """It may be somebody's edit, so it is kept."""
    names = (path.with_name(f".{path.name}.damaged-{number}") for number in itertools.count(1))
    target = next(name for name in names if not name.exists())
    rename(path, target)
    return target


def delete(file: Path) -> None:
    """Delete a file that must go, waiting while another program holds it."""
    _once_released(lambda: file.unlink(missing_ok=True), PATIENT_SECONDS)


def remove(path: Path) -> None:
    """Delete as much of a leftover file or folder as can be."""
    if path.is_dir() and not path.is_symlink():
        try:
            _once_released(lambda: shutil.rmtree(path), BRIEF_SECONDS)
        except OSError:
            shutil.rmtree(path, ignore_errors=True)
    else:
        with contextlib.suppress(OSError):
            _once_released(path.unlink, BRIEF_SECONDS)


def partial_path(target: Path, suffix: str = "") -> Path:
    """A hidden sibling that `clear_partials` removes once this process is gone."""
    return target.with_name(f".{target.name}{suffix}{PARTIAL}{os.getpid()}")


def clear_partials(folder: Path, *, locked: bool = False) -> None:
    """Remove what killed writers left in a folder; all of it if the caller holds the folder's lock."""
    for path in folder.glob(f".*{PARTIAL}*"):
        owner = path.name.rpartition(PARTIAL)[2]
        if locked or not (owner.isdigit() and psutil.pid_exists(int(owner))):
            remove(path)


def _sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # Some mounted drives cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def written_aside(target: Path, *, folder: bool = False) -> Iterator[Path]:
    """Yield a path to write; on success it is synced and renamed to `target`, replacing what was there.

    Whether replacing is allowed is for the caller to decide beforehand.
    """
    target = Path(os.path.realpath(target))
    partial = partial_path(target)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        clear_partials(target.parent)
        remove(partial)
        if folder:
            partial.mkdir()
        yield partial
        for path in [*(partial.rglob("*") if folder else ()), partial]:
            _sync(path)
        previous = partial_path(target, ".old")
        if folder and target.is_dir():
            rename(target, previous)
        try:
            rename(partial, target)
        finally:
            if previous.exists() and not target.exists():
                rename(previous, target)
        _sync(target.parent)
        remove(previous)
    except OSError as error:
        remedy = "Close the program that has it open" if is_held(error) else "Free some space"
        raise SnugError(
            f"Could not write {target}: {error.strerror or error}. "
            f"{remedy} or fix the permissions, then run the same command again."
        ) from error
    finally:
        remove(partial)


def write_text(path: Path, text: str) -> None:
    with written_aside(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="\n")


def write_versioned(path: Path, kind: str, version: int, content: Any, sealed: bool = True) -> None:
    """Write a dataclass or mapping as JSON, headed by `format: snuglm-KIND` and `version`.

    It is `sealed` with a checksum, unless it has one of its own.
    """
    plain = to_plain(content)
    seal = {SEAL: sha256_of_json(json.loads(json.dumps(plain)))} if sealed else {}
    record = {"format": f"snuglm-{kind}", "version": version} | plain | seal
    write_text(path, json.dumps(record, indent=1) + "\n")


def refuse_newer(place: object, kind: str, version: int, newest: int) -> None:
    if version > newest:
        raise UserError(
            f"{place} has {kind} format version {version}, from a newer snuglm; "
            f"this one reads up to version {newest}. Upgrade snuglm."
        )


def parse_versioned(raw: bytes, place: object, kind: str, newest: int) -> dict[str, Any]:
    """The content of a versioned file, without its heading. A newer version is refused."""
    try:
        record = json.loads(raw)
        found, version = record.pop("format"), int(record.pop("version"))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, OverflowError) as error:
        raise Damaged(f"{place} is damaged or is not a snuglm {kind} file.") from error
    if found != f"snuglm-{kind}":
        raise Damaged(f"{place} is not a snuglm {kind} file.")
    refuse_newer(place, kind, version, newest)
    if SEAL in record and record.pop(SEAL) != sha256_of_json(record):
        raise Damaged(f"{place} is damaged or was edited: it does not match its checksum.")
    return record


def read_versioned(path: Path, kind: str, newest: int) -> dict[str, Any]:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise Damaged(f"{path} cannot be read: {error.strerror}.") from error
    return parse_versioned(raw, path, kind, newest)
