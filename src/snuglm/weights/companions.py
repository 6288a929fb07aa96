"""Which small files of a Hub repository to fetch with a model: its tokenizer, templates and licence."""

import contextlib
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub import HfApi, errors

from snuglm.core.cache import cache_folder
from snuglm.core.errors import SnugError, UserError
from snuglm.core.files import read_versioned, sha256_of_json, write_versioned
from snuglm.data.tokenizer import files
from snuglm.weights.inherited import CARD, GENERATION_CONFIG, is_licence

KIND, VERSION = "download", 1
OTHERS = (files.MODEL_CONFIG, GENERATION_CONFIG, CARD, files.TEMPLATE, f"{files.TEMPLATE_FOLDER}/*.jinja")
# Asked for one by one where a mirror serves files but no list of them.
USUAL = (
    *(files.SETTINGS, files.SPECIAL_TOKENS, files.ADDED_TOKENS, files.TEMPLATE, files.MODEL_CONFIG),
    *(f"{files.TEMPLATE_FOLDER}/tool_use.jinja", GENERATION_CONFIG, CARD),
    *("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "USE_POLICY.md"),
)


def fetch_companions(name: str, snapshot: Path, fetch: Callable[[str], Path | None]) -> None:
    """Into `snapshot`, the folder of one commit. A receipt spares later commands the network."""
    receipt = cache_folder("downloads") / f"{sha256_of_json(str(snapshot))}.json"
    with contextlib.suppress(SnugError, KeyError, TypeError):
        if all((snapshot / file).exists() for file in read_versioned(receipt, KIND, VERSION)["files"]):
            return
    # Another program may have cached the model without these files, and it must still open offline.
    usable = files.has_vocabulary(snapshot) and any(snapshot.glob("*.safetensors"))
    usable |= all((snapshot / file).exists() for file in (files.DEFINITION, files.SETTINGS))
    try:
        info = HfApi().model_info(name, revision=snapshot.name, timeout=10)
        listed = [file.rfilename for file in info.siblings or ()]
    except errors.HfHubHTTPError:
        listed = []
    except Exception:  # The client lets its HTTP library's own errors through.
        if usable:
            return
        listed = []
    try:
        names = listed or [*USUAL, *([files.DEFINITION] if fetch(files.DEFINITION) else files.VOCABULARIES)]
        fetched = [file for file in _wanted(names) if fetch(file)]
    except UserError:
        if usable:
            return
        raise
    with contextlib.suppress(SnugError, OSError):
        write_versioned(receipt, KIND, VERSION, {"files": fetched})


def _wanted(names: list[str]) -> list[str]:
    """The tokenizer's settings come last, so a download that was cut short does not pass for usable."""
    others = [name for name in names if is_licence(name) or any(fnmatchcase(name, kind) for kind in OTHERS)]
    return sorted([*others, *files.deciding_files(names)], key=lambda name: name == files.SETTINGS)
