"""Uploads a finished export as plain files."""

import posixpath
import re
from pathlib import Path

from snuglm.core.errors import UserError
from snuglm.core.events import Notice, Reporter, silent
from snuglm.core.files import PARTIAL
from snuglm.core.units import format_size
from snuglm.store.hub.backend import NOT_A_FILE, Backend
from snuglm.store.hub.folder_backend import FolderBackend
from snuglm.store.hub.locations import backend_for
from snuglm.store.hub.retrying import retry

SIGNATURE = "snug.json"
# What a service or a desktop puts in a place that is otherwise empty.
NOT_CONTENT = {".gitattributes", ".DS_Store", "desktop.ini", "lost+found"}
# Files that loaders would pick up, wrongly, if an earlier export's stayed beside a new one's.
LOADED = re.compile(
    r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
    r"|(generation_config|tokenizer|tokenizer_config|special_tokens_map)\.json|chat_template\.jinja"
)
CONFIGS = ("config.json", "adapter_config.json")


def check_publish(location: str, report: Reporter = silent) -> None:
    """Fail now, not after training, if `publish` could not write to this location."""
    backend = backend_for(location)
    if SIGNATURE in _prepare(backend, report):
        report(Notice(f"{backend.location} holds an earlier export, which will be replaced."))


def publish(folder: Path, location: str, report: Reporter = silent) -> str:
    """Upload an exported folder, in place of an earlier export if there is one. Returns where it went."""
    backend = backend_for(location)
    if not (folder / SIGNATURE).is_file():
        raise UserError(
            f"{folder} is not a snuglm export: it has no {SIGNATURE}. Make one with `snug export`."
        )
    if isinstance(backend, FolderBackend) and backend.root.resolve().is_relative_to(folder.resolve()):
        if backend.root.resolve() == folder.resolve():
            return backend.location
        raise UserError(f"{backend.location} is inside the export itself. Publish somewhere else.")
    names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    # The signature goes first, so that an interrupted upload is known as ours and can be finished.
    # The config goes last, so that until then nothing loads as a model.
    names.sort(key=lambda name: (name != SIGNATURE, name in CONFIGS, name))
    files = {name: folder / name for name in names if PARTIAL not in name}
    _prepare(backend, report)
    size = format_size(sum(path.stat().st_size for path in files.values()))
    report(Notice(f"Publishing {size} to {backend.location}."))
    retry(backend, report, lambda: _upload(backend, files))
    return backend.location


def _prepare(backend: Backend, report: Reporter) -> list[str]:
    """Prove that the location is ours to write to. Returns the files it holds."""
    present = retry(backend, report, lambda: _earlier_export(backend))
    if warning := retry(backend, report, backend.prepare):
        report(Notice(warning, warning=True))
    return present


def _earlier_export(backend: Backend) -> list[str]:
    present = backend.sizes("")
    others = [name for name in present if name not in NOT_CONTENT and PARTIAL not in name]
    if others and SIGNATURE not in present:
        raise UserError(
            f"{backend.location} holds files that are not a snuglm export, such as {min(others)}. "
            "Publish to a new or empty location, other than the one given to --hub."
        )
    return [name for name, size in present.items() if size != NOT_A_FILE]


def _upload(backend: Backend, files: dict[str, Path]) -> None:
    earlier = _earlier_export(backend)
    configs = [name for name in earlier if name in CONFIGS]
    stale = [name for name in earlier if LOADED.fullmatch(name) and name not in files]
    backend.commit(files, delete=configs + stale)  # Without its config, a half-replaced export does not load.
    stored = {folder: backend.sizes(folder) for folder in set(map(posixpath.dirname, files))}
    for name, path in files.items():
        if stored[posixpath.dirname(name)].get(path.name) != path.stat().st_size:
            raise ConnectionError(f"the upload ended, but {name} is not there")
