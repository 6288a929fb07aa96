"""Putting an export in place, safely against kills, and without replacing anything that is not ours to.

An export is written aside and then moved in. A marker records what it was made from and its files' checksums.
"""

import contextlib
import fnmatch
import hashlib
import os
import shutil
from collections.abc import Callable, Container
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snuglm.core.errors import ELSEWHERE, SnugError, UserError
from snuglm.core.events import Notice, Reporter
from snuglm.core.files import (
    PARTIAL,
    Damaged,
    clear_partials,
    delete,
    partial_path,
    read_versioned,
    remove,
    rename,
    sha256_of,
    sha256_of_json,
    to_plain,
    write_versioned,
    written_aside,
)
from snuglm.core.units import format_size
from snuglm.data.tokenizer.files import TEMPLATE_FOLDER
from snuglm.store.run import RunFolder
from snuglm.weights.stored import MARKER, MARKER_VERSION, StoredModel

# Left beside a new model, any of these from an old one could be loaded in its stead.
MODEL_FILES = (
    *(
        "model*.safetensors",
        "model.safetensors.index.json",
        "adapter_model.safetensors",
        "adapter_config.json",
    ),
    *("config.json", "generation_config.json", "chat_template.jinja", "special_tokens_map.json"),
    *("added_tokens.json", "tekken.json", f"{TEMPLATE_FOLDER}/*.jinja"),
)
# Nothing loads without these, so they arrive last.
ENTRY_POINTS = ("config.json", "adapter_config.json")


@dataclass(frozen=True)
class Destination:
    folder: Path
    overwrite: bool = False
    # The files to write, if the folder is not the export's own. The first is the main one.
    only: tuple[str, ...] = ()

    @property
    def path(self) -> Path:
        return self.folder / self.only[0] if self.only else self.folder

    @property
    def marker(self) -> Path:
        return self.folder / (f".{self.only[0]}.{MARKER}" if self.only else MARKER)

    def earlier(self) -> dict[str, Any]:
        """The marker of the export that is there, or nothing."""
        with contextlib.suppress(Damaged, KeyError, TypeError, AttributeError):
            marker = read_versioned(self.marker, "export", MARKER_VERSION)
            plain = all(
                Path(name).name == name and entry["sha256"] for name, entry in marker["files"].items()
            )
            if plain and marker["request"]["format"]:
                return marker
        return {}

    def occupants(self) -> list[str]:
        """What is there now, of the names that the export has a claim on."""
        templates = [f"{TEMPLATE_FOLDER}/{path.name}" for path in self.folder.glob(f"{TEMPLATE_FOLDER}/*")]
        names = self.only or ([*os.listdir(self.folder), *templates] if self.folder.is_dir() else ())
        return sorted(name for name in names if os.path.lexists(self.folder / name) and PARTIAL not in name)


def deliver(
    stored: StoredModel,
    destination: Destination,
    settings: dict[str, Any],
    size: int,
    write: Callable[[Path], dict[str, str] | None],
    report: Reporter,
) -> int:
    """Have `write` fill an empty folder, unless the same export is there already. Returns its size.

    `write` may return the SHA-256 of some files, which are then not read again.
    """
    _check_place(stored, destination)
    tokenizer, folder = stored.tokenizer, destination.folder
    others = tokenizer.chat_template, stored.stop_ids, _companions_checksum(stored)

    def request_with(of_tokenizer: str) -> Any:
        return to_plain(settings | {"source": [stored.fingerprint, stored.spec, of_tokenizer, *others]})

    request = request_with(hashlib.sha256(tokenizer.definition.encode()).hexdigest())
    lineage = stored.run.lineage if stored.run else stored.fingerprint
    clear_partials(folder)
    earlier = destination.earlier()
    broken, edited = _inspect(folder, earlier.get("files", {}))
    # An earlier release's marker has the tokenizer's fingerprint, which takes up to a second to work out.
    is_same = earlier and (
        earlier["request"] == request or earlier["request"] == request_with(tokenizer.fingerprint)
    )
    if is_same and not broken and not (edited and destination.overwrite):
        report(Notice(f"{destination.path} is already up to date."))
        return sum((folder / name).stat().st_size for name in earlier["files"])
    if not destination.overwrite:
        licences = stored.inherited.licence_files
        _check_replaceable(destination, earlier, lineage, request["format"], edited, licences)
    _check_space(folder, size)

    # An existing folder stays where it is: it may be a mount, the working folder, or hold other files.
    in_place = bool(destination.only) or folder.exists()
    staged = partial_path(folder / "export") if in_place else folder
    try:
        with written_aside(staged, folder=True) as aside:
            known = write(aside) or {}
            files = {
                path.name: {"bytes": path.stat().st_size, "sha256": known.get(path.name) or sha256_of(path)}
                for path in sorted(aside.iterdir())
            }
            marker = {"native": stored.native, "lineage": lineage, "request": request, "files": files}
            write_versioned(aside / destination.marker.name, "export", MARKER_VERSION, marker)
        if in_place:
            _move_in(staged, destination, list(earlier.get("files", ())), list(files))
    except (SnugError, OSError) as error:
        cause = error if isinstance(error, OSError) else error.__cause__
        if not isinstance(cause, OSError):
            raise
        raise SnugError(
            f"Could not write {destination.path}: {cause.strerror or cause}. "
            "Free some space or fix the permissions, then run the same command again."
        ) from error
    finally:
        if in_place:
            remove(staged)
    return sum(entry["bytes"] for entry in files.values())  # type: ignore[misc]


def _companions_checksum(stored: StoredModel) -> str:
    tokenizer, inherited = stored.tokenizer, stored.inherited
    licences = {
        name: hashlib.sha256(content).hexdigest() for name, content in inherited.licence_files.items()
    }
    of_tokenizer = [tokenizer.definition, tokenizer.roles, tokenizer.chat_templates, tokenizer.settings]
    return sha256_of_json([*of_tokenizer, inherited.generation, inherited.licence_fields, licences])


def _check_place(stored: StoredModel, destination: Destination) -> None:
    folder, path = destination.folder, destination.path
    blocking = next((place for place in (folder, *folder.parents) if place.exists()), folder)
    if not blocking.is_dir():
        raise UserError(f"{blocking} is a file, where --out needs a folder. Choose another --out.")
    if destination.only:
        if path.is_dir():
            raise UserError(f"--out {path} is a folder. Choose another name for the file.")
        return
    base = stored.run and stored.run.base
    if folder.resolve() in (stored.folder, base and base.folder) or RunFolder(folder).exists:
        raise UserError(
            f"--out {folder} is a run, or the model being read. Choose a folder of its own."
        ).advising("write it elsewhere", out=ELSEWHERE)


def _inspect(folder: Path, files: dict[str, Any]) -> tuple[list[str], list[str]]:
    """The files that make the export unusable, and those that somebody may have changed on purpose."""
    broken, edited = [], []
    for name, entry in files.items():
        path, holds_weights = folder / name, name.lower().endswith((".safetensors", ".gguf"))
        if not path.is_file() or (holds_weights and path.stat().st_size < entry.get("bytes", 0)):
            broken.append(name)
        elif sha256_of(path) != entry["sha256"]:
            edited.append(name)
            if holds_weights:
                broken.append(name)
    return broken, edited


def _check_replaceable(
    destination: Destination,
    earlier: dict[str, Any],
    lineage: str,
    kind: str,
    edited: list[str],
    licences: Container[str],
) -> None:
    """Only what can be made again is replaced unasked: an untouched export of the same model or run."""
    path, occupants = destination.path, destination.occupants()
    if not occupants:
        return
    if not earlier:
        fault = f"{destination.folder / occupants[0]} already exists"
    elif earlier.get("lineage") != lineage or earlier["request"]["format"] != kind:
        fault = f"{path} already holds another export"
    elif edited:
        fault = f"{destination.folder / edited[0]} was changed after it was exported"
    elif added := [
        name
        for name in occupants
        if name not in earlier["files"] and (_is_model_file(name) or name in licences)
    ]:
        fault = f"{destination.folder / added[0]} was added after the export"
    else:
        return
    raise UserError(f"{fault}. Choose another --out, or add --overwrite.").advising(
        "write it elsewhere", out=ELSEWHERE
    )


def _is_model_file(name: str) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in MODEL_FILES)


def _check_space(folder: Path, size: int) -> None:
    volume = next(place for place in (folder.absolute(), *folder.absolute().parents) if place.exists())
    if (free := shutil.disk_usage(volume).free) < size:
        raise SnugError(
            f"Not enough disk space for {folder}: {format_size(free)} is free, and the export takes "
            f"{format_size(size)}. Free some space, or choose a smaller --dtype or another --out."
        )


def _move_in(staged: Path, destination: Destination, old: list[str], new: list[str]) -> None:
    """At every moment the marker's files are either its own or missing, so a rerun can finish the job."""
    stale = {*old, *(name for name in destination.occupants() if name in new or _is_model_file(name))}
    for name in sorted(stale, key=lambda name: name not in ENTRY_POINTS):
        delete(destination.folder / name)
    for name in [destination.marker.name, *sorted(new, key=lambda name: name in ENTRY_POINTS)]:
        rename(staged / name, destination.folder / name)
