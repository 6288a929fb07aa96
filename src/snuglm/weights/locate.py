"""From what a user calls MODEL to the model: a run folder, a Hugging Face folder or a Hugging Face id."""

import contextlib
import dataclasses
import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from snuglm.config.execution import BYTES, TORCH_NAMES
from snuglm.config.spec import ModelSpec
from snuglm.core.errors import SnugError, UserError
from snuglm.core.events import Reporter, silent
from snuglm.data.chat.renderer import stop_ids
from snuglm.data.tokenizer.tokenizer import Tokenizer
from snuglm.store.record import BaseRecord
from snuglm.store.run import RunFolder
from snuglm.weights.hf_config import read_spec
from snuglm.weights.hf_folder import CONFIG, open_folder, read_json, weights_here
from snuglm.weights.merging import merging, with_vocabulary
from snuglm.weights.stored import SourceRun, StoredModel

KINDS = "Give a run folder, a Hugging Face folder, or an id such as HuggingFaceTB/SmolLM2-135M."


def open_model(name: str, report: Reporter = silent, to_tune: bool = False) -> StoredModel:
    folder = _local_folder(name)
    if folder is None:
        from snuglm.weights.download import download_model

        return open_folder(download_model(name, report), name, report, to_tune)
    if run := find_run(name):
        return open_run_model(run.folder, report)
    if (folder / CONFIG).is_file():
        return open_folder(folder, str(folder), report, to_tune)
    if (folder / "adapter_config.json").is_file():
        raise UserError(
            f"{name} is an adapter without its base. Give the run it came from, or a merged export."
        )
    if RunFolder(folder.parent.parent).exists and folder.parent.name == "checkpoints":
        raise UserError(f"{name} is one checkpoint. Give its run folder, {folder.parent.parent}.")
    raise UserError(f"{name} holds no model: it has neither run.json nor {CONFIG}. {KINDS}")


def model_config(name: str, report: Reporter = silent) -> tuple[ModelSpec, str, int]:
    """A model's spec, the type of its weights and about how many bytes of them a run would download."""
    folder = _local_folder(name)
    if find_run(name):
        stored = open_model(name, report)
        return stored.spec, stored.dtype, 0
    if folder is None:
        from snuglm.weights.download import download_config

        folder = download_config(name, report)
    values = read_json(folder / CONFIG)
    dtype = {full: short for short, full in TORCH_NAMES.items()}.get(
        str(values.get("dtype") or values.get("torch_dtype")), "fp32"
    )
    spec = read_spec(values, folder / CONFIG, report)
    here, is_whole = weights_here(folder)
    return spec, dtype, 0 if is_whole else max(0, spec.parameters * BYTES[dtype] - here)


def model_if_here(name: str) -> StoredModel | None:
    """The model as tuning would open it. None if that would download weights, or fails."""
    from snuglm.weights.download import download_config, download_tokenizer

    with contextlib.suppress(SnugError):
        if _local_folder(name):
            return open_model(name, to_tune=True)
        if weights_here(folder := download_config(name, silent))[1]:
            download_tokenizer(name, silent)  # Another program may have cached it without its template.
            return open_folder(folder, name, silent, to_tune=True)
    return None


def find_run(name: str) -> RunFolder | None:
    """The run that a name stands for: its chat stage, once that has a checkpoint."""
    run = RunFolder(Path(os.path.expanduser(name)))
    if run.chat.exists and run.chat.checkpoints.steps():
        return run.chat
    return run if run.exists else None


def load_tokenizer(name: str, report: Reporter = silent) -> Tokenizer:
    folder = _local_folder(name)
    if folder is None:
        from snuglm.weights.download import download_tokenizer

        return Tokenizer.load(download_tokenizer(name, report))
    run = find_run(name) or RunFolder(folder)
    if run.exists:
        run.check_tokenizer(run.record())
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


def open_run_model(folder: Path, report: Reporter = silent) -> StoredModel:
    """The model of this very run, even if it has a chat stage."""
    folder = folder.resolve()
    run, parent = RunFolder(folder, report), RunFolder(folder.parent)
    checkpoint, record = run.model_checkpoint(), run.record()
    run.check_tokenizer(record)
    tokenizer, recorded = Tokenizer.load(run.tokenizer), record.base
    adapter, learned = record.recipe.adapter, checkpoint.stored_tensors()
    if not record.tokenizer_files:
        run.check_describes(record, checkpoint)
    base = None
    if recorded and adapter:
        base = with_vocabulary(find_base(recorded, folder, report), record.spec.vocab_size)
    is_stage = parent.exists and parent.chat.folder == folder

    def hash_weights() -> str:
        own = checkpoint.weights_fingerprint
        return hashlib.sha256(f"{base.fingerprint}+{own}".encode()).hexdigest() if base else own

    return StoredModel(
        name=str(folder),
        folder=folder,
        spec=record.spec,
        tokenizer=tokenizer,
        tensor=merging(base, learned, adapter) if base and adapter else learned.__getitem__,
        dtype="fp32" if base else record.recipe.weights_dtype,
        native=recorded is None or recorded.native,
        stop_ids=tuple(dict.fromkeys([*stop_ids(tokenizer), *(recorded.stop_ids if recorded else ())])),
        hash_weights=hash_weights,
        run=SourceRun(record, checkpoint, (parent.record() if is_stage else record).id, base),
    )


def find_base(recorded: BaseRecord, folder: Path, report: Reporter) -> StoredModel:
    """Known by its weights: the run and its base may have been moved together."""
    fault = "its weights have changed"
    try:
        if folder not in (Path(recorded.name), RunFolder(Path(recorded.name)).chat.folder):
            named = open_model(recorded.name, report, to_tune=True)
            if named.fingerprint == recorded.fingerprint:
                return named
    except SnugError as error:
        fault = str(error).partition(". ")[0]
    if kept := open_kept_base(folder, recorded):
        return kept
    for candidate in _other_places(recorded, folder):
        with contextlib.suppress(SnugError):
            is_run = RunFolder(candidate).exists
            found = open_run_model(candidate) if is_run else open_model(str(candidate), to_tune=True)
            if found.fingerprint == recorded.fingerprint:
                return found
    raise UserError(
        f"{folder} holds only adapters for {recorded.name}, and that model cannot be used: {fault}. "
        "Put it back as it was, there or beside the run."
    )


def open_kept_base(folder: Path, recorded: BaseRecord) -> StoredModel | None:
    """A run's own copy of the model that it began from, if it has a sound one."""
    kept = RunFolder(folder).base
    with contextlib.suppress(SnugError):
        if (
            kept.is_dir()
            and (found := open_model(str(kept), to_tune=True)).fingerprint == recorded.fingerprint
        ):
            return dataclasses.replace(found, name=recorded.name)
    return None


def _other_places(recorded: BaseRecord, folder: Path) -> Iterator[Path]:
    was = Path(recorded.name)
    beside = (folder.parent / was.name, folder.parent / was.parent.name / was.name)
    for place in (was, folder.parent, *beside):
        if place.is_dir() and place.resolve() != folder:
            yield place.resolve()
