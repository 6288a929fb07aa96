"""Other people's tokenizers as transformers reads them: converted once, in a child process, and cached."""

import codecs
import contextlib
import hashlib
import json
import os
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from snuglm.core.cache import cache_folder
from snuglm.core.errors import SnugError, UserError
from snuglm.core.files import from_plain, read_versioned, sha256_of_json, write_versioned
from snuglm.data.tokenizer import converter
from snuglm.data.tokenizer.files import (
    AGAIN,
    DEFINITION,
    MODEL_CONFIG,
    SETTINGS,
    deciding_files,
    read_settings,
)

# Raise the version whenever the converter's result changes.
KIND, VERSION = "tokenizer", 1
# The entries of config.json by which transformers chooses the tokenizer's class.
CHOOSING = ("model_type", "model_name", "tokenizer_class", "transformers_version")


@dataclass(frozen=True)
class Converted:
    definition: str
    roles: dict[str, str]
    settings: dict[str, Any]


def convert(folder: Path) -> Converted:
    files = _inputs(folder)
    checksums = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    key = sha256_of_json([VERSION, version("transformers"), version("tokenizers"), checksums])
    entry = cache_folder("tokenizers") / f"{key}.json"
    with contextlib.suppress(SnugError, KeyError, ValueError):
        return from_plain(Converted, read_versioned(entry, KIND, VERSION)["converted"])
    outcome, settings = _run_converter(files), read_settings(folder / SETTINGS)
    if "fault" in outcome and DEFINITION in files and "auto_map" in settings:
        # The class is code that came with the model. That is never run, and tokenizer.json stands in for it.
        del settings["auto_map"]
        outcome = _run_converter(files | {SETTINGS: json.dumps(settings).encode()})
    if "fault" in outcome:
        raise UserError(
            f"{folder} has no usable tokenizer: transformers cannot read {', '.join(deciding_files(files))} "
            f"({textwrap.shorten(outcome['fault'], 240)}). Copy or download the files again, with the "
            f"model's {SETTINGS} and {MODEL_CONFIG}."
        )
    converted = from_plain(Converted, outcome)
    with contextlib.suppress(SnugError, OSError):
        write_versioned(entry, KIND, VERSION, {"converted": converted})
    return converted


def _inputs(folder: Path) -> dict[str, bytes]:
    """All that transformers is shown: so the cache's key is complete, and no code is within its reach."""
    try:
        names = deciding_files(path.name for path in folder.iterdir() if path.is_file())
        files = {name: (folder / name).read_bytes().removeprefix(codecs.BOM_UTF8) for name in names}
    except OSError as error:
        raise UserError(f"Cannot read {error.filename} ({error.strerror}). {AGAIN}") from error
    for name in names:
        if name.endswith(".json") and name != DEFINITION:
            read_settings(folder / name)  # The JSON errors of transformers do not name the file.
    config = read_settings(folder / MODEL_CONFIG)
    choosing = {name: config[name] for name in CHOOSING if name in config}
    return files | {MODEL_CONFIG: json.dumps(choosing).encode()}


def _run_converter(files: dict[str, bytes]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        folder, result = Path(scratch, "model"), Path(scratch, "result.json")
        folder.mkdir()
        for name, content in files.items():
            (folder / name).write_bytes(content)
        done = subprocess.run(
            # -P keeps the converter's neighbours from hiding libraries of the same name.
            [sys.executable, "-P", converter.__file__, folder, result],
            # tiktoken would cache a vocabulary under its temporary path.
            env=os.environ | {"HF_HUB_OFFLINE": "1", "TIKTOKEN_CACHE_DIR": ""},
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
        if done.returncode:
            last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise SnugError(
                f"transformers ended with status {done.returncode} while reading a tokenizer ({last}). "
                "Check that there is free memory and disk space, and run the command again."
            )
        return json.loads(result.read_bytes())
