"""From what a user calls MODEL to the model: a run folder, a Hugging Face folder or a Hugging Face id."""

import contextlib
import hashlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from snuglm.config.errors import SnugError, UserError
from snuglm.config.events import Report, silent
from snuglm.data.chat import stop_ids
from snuglm.data.tokenizer import Tokenizer
from snuglm.infer.hf_folder import CONFIG, open_folder
from snuglm.infer.stored import StoredModel, Training
from snuglm.store.checkpoint import Checkpoint
from snuglm.store.record import Origin
from snuglm.store.run import RunFolder

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["StoredModel", "find_run", "load_tokenizer", "open_model", "open_run"]

KINDS = "Give a run folder, a Hugging Face folder, or an id such as HuggingFaceTB/SmolLM2-135M."


def open_model(name: str, report: Report = silent) -> StoredModel:
    folder = _local_folder(name)
    if folder is None:
        from snuglm.infer.download import download_model

        return open_folder(download_model(name, report), name, report)
    if run := find_run(name):
        return open_run(run.folder, report)
    if (folder / CONFIG).is_file():
        return open_folder(folder, str(folder), report)
    if (folder / "adapter_config.json").is_file():
        raise UserError(
            f"{name} is an adapter without its base. Give the run it came from, or a merged export."
        )
    if RunFolder(folder.parent.parent).exists and folder.parent.name == "checkpoints":
        raise UserError(f"{name} is one checkpoint. Give its run folder, {folder.parent.parent}.")
    raise UserError(f"{name} holds no model: it has neither run.json nor {CONFIG}. {KINDS}")


def find_run(name: str) -> RunFolder | None:
    """The run that a name stands for: its chat stage, once that has a checkpoint."""
    run = RunFolder(Path(os.path.expanduser(name)))
    if run.chat.exists and run.chat.shelf.steps():
        return run.chat
    return run if run.exists else None


def load_tokenizer(name: str, report: Report = silent) -> Tokenizer:
    folder = _local_folder(name)
    if folder is None:
        from snuglm.infer.download import download_tokenizer

        return Tokenizer.load(download_tokenizer(name, report))
    run = find_run(name) or RunFolder(folder)
    return Tokenizer.load(run.tokenizer if run.tokenizer.is_dir() else folder)


def _local_folder(name: str) -> Path | None:
    """None if the name can only be a Hugging Face id."""
    path = Path(os.path.expanduser(name))
    if name and path.is_dir():
        return path.resolve()
    if path.is_file():
        what = (
            "GGUF is for llama.cpp and is not read back" if path.suffix == ".gguf" else "a model is a folder"
        )
        raise UserError(f"{name} is a file, and {what}. {KINDS}")
    # A mistyped path should not be sent to a server.
    is_id = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII) and path.parent.name != "runs"
    if not is_id or (path.parent.is_dir() and path.parent.name.islower() and name.islower()):
        raise UserError(f"{name} does not exist. {KINDS}")
    return None


def open_run(folder: Path, report: Report = silent) -> StoredModel:
    """The model of this very run, even if it has a chat stage."""
    folder = folder.resolve()
    run, parent = RunFolder(folder, report), RunFolder(folder.parent)
    record, checkpoint = run.record(), run.model_checkpoint()
    tokenizer, origin = Tokenizer.load(run.tokenizer), record.origin
    base = _find_base(origin, folder, report) if origin and record.recipe.lora_rank else None
    is_stage = parent.exists and parent.chat.folder == folder

    def hash_weights() -> str:
        own = checkpoint.weights_fingerprint
        return hashlib.sha256(f"{base.fingerprint}+{own}".encode()).hexdigest() if base else own

    return StoredModel(
        name=str(folder),
        folder=folder,
        spec=record.spec,
        tokenizer=tokenizer,
        weight=_merging(base, checkpoint) if base else checkpoint.tensor,
        # Rounding a merged matrix to half precision would lose much of a small update.
        dtype="fp32" if base else record.recipe.weights_dtype,
        native=origin is None or origin.native,
        stop_ids=tuple(dict.fromkeys([*stop_ids(tokenizer), *(origin.stop_ids if origin else ())])),
        hash_weights=hash_weights,
        training=Training(record, checkpoint, (parent.record() if is_stage else record).id, base),
    )


def _merging(base: StoredModel, checkpoint: Checkpoint) -> Callable[[str], "Tensor"]:
    saved = set(checkpoint.names)

    def weight(name: str) -> "Tensor":
        from snuglm.model.projection import merge_adapter

        down, up = (name.removesuffix("weight") + part for part in ("lora_a", "lora_b"))
        if down not in saved:
            return base.weight(name)
        return merge_adapter(base.weight(name), checkpoint.tensor(down), checkpoint.tensor(up))

    return weight


def _find_base(origin: Origin, folder: Path, report: Report) -> StoredModel:
    """Known by its weights: the run and its base may have been moved together."""
    fault = "its weights have changed"
    try:
        if folder not in (Path(origin.name), RunFolder(Path(origin.name)).chat.folder):
            named = open_model(origin.name, report)
            if named.fingerprint == origin.fingerprint:
                return named
    except SnugError as error:
        fault = str(error).partition(". ")[0]
    for candidate in _other_places(origin, folder):
        with contextlib.suppress(SnugError):
            is_run = RunFolder(candidate).exists
            found = open_run(candidate) if is_run else open_folder(candidate, str(candidate), silent)
            if found.fingerprint == origin.fingerprint:
                return found
    raise UserError(
        f"{folder} holds only adapters for {origin.name}, and that model cannot be used: {fault}. "
        "Put it back as it was, there or beside the run."
    )


def _other_places(origin: Origin, folder: Path) -> Iterator[Path]:
    was = Path(origin.name)
    beside = (folder.parent / was.name, folder.parent / was.parent.name / was.name)
    for place in (was, folder.parent, *beside):
        if place.is_dir() and place.resolve() != folder:
            yield place.resolve()
