"""The places that no command may write its output to, whatever its flags."""

import os
from pathlib import Path

from snuglm.core.errors import ELSEWHERE, UserError
from snuglm.store.hub.catalog import MARKER, OWN_NAME
from snuglm.store.run import NEEDED, RunFolder

DATA_HEADING = b'"snuglm-data"'
DATA_SUFFIXES = (".bin", ".jinja", ".crc")
DATA_NAMES = ("manifest.json", "tokenizer.json", "tokenizer_config.json")


def check_output(flag: str, given: Path, may_be_data: bool = False) -> None:
    """With `may_be_data`, the caller knows how to treat prepared data that is there."""
    path = Path(os.path.realpath(given))
    owner = None if may_be_data and (path.name == "data" or _is_data(path)) else _owner(path)
    if owner:
        error = UserError(f"--{flag} {given} is part of {owner}, which needs it. Choose another --{flag}.")
        raise error.advising("write it elsewhere", **{flag: ELSEWHERE})


def is_protected(path: Path) -> bool:
    return _owner(Path(os.path.realpath(path))) is not None


def _owner(path: Path) -> str | None:
    name = path.name.casefold()
    for folder in path.parents:
        if path.relative_to(folder).parts[0].casefold() in NEEDED and RunFolder(folder).exists:
            return f"the run {folder}"
    if _is_data(path):
        return f"the prepared data in {path}"
    if (name in DATA_NAMES or name.endswith(DATA_SUFFIXES)) and _is_data(path.parent):
        return f"the prepared data in {path.parent}"
    hub = path.parent if name == MARKER else path.parent.parent
    if (name == MARKER or OWN_NAME.fullmatch(name)) and (hub / MARKER).is_file():
        return f"the hub {hub}"
    return None


def _is_data(folder: Path) -> bool:
    try:
        with (folder / "manifest.json").open("rb") as file:
            return DATA_HEADING in file.read(100)
    except OSError:
        return False
