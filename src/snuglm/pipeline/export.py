"""Taking a model elsewhere."""

import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from snuglm.config.execution import BYTES
from snuglm.config.model_jobs import ExportJob
from snuglm.core.events import Notice, Reporter, silent
from snuglm.methods import method_named
from snuglm.store.record import Position
from snuglm.store.run import RunFolder
from snuglm.weights.export.card import model_card
from snuglm.weights.export.destination import Destination, deliver
from snuglm.weights.export.hf import DEFAULT_SHARD_MB, write_adapter, write_folder
from snuglm.weights.locate import model_config, open_model
from snuglm.weights.stored import SourceRun, StoredModel

ROUNDING = (
    "The merged weights are then rounded to {}, which can lose part of what the adapter learned. "
    "--dtype fp32 and --format peft keep all of it."
)


@dataclass(frozen=True)
class Exported:
    path: Path
    bytes: int
    format: str
    dtype: str
    modelfile: Path | None = None


def export(job: ExportJob, report: Reporter = silent) -> Exported:
    if job.kind == "gguf":
        _check_gguf(job)
    return export_opened(open_model(job.model, report), job, report)


def export_opened(stored: StoredModel, job: ExportJob, report: Reporter) -> Exported:
    dtype = job.dtype or stored.dtype
    if run := stored.run:
        position = RunFolder(stored.folder).position()
        if not position.done:
            report(Notice(f"The run is not finished; exporting step {run.checkpoint.step:,}."))
        if run.base and job.kind != "peft":
            if effect := _effect_of_merging(run, position):
                report(Notice(effect))
            if dtype != "fp32":
                report(Notice(ROUNDING.format(dtype)))
    if job.kind == "gguf":
        return _export_gguf(stored, job, dtype, report)
    destination = Destination(job.out, job.overwrite)
    if job.kind == "hf":
        size = export_folder(stored, destination, dtype, report, job.max_shard_mb or DEFAULT_SHARD_MB)
        return Exported(job.out, size, "hf", dtype)
    write = partial(write_adapter, stored, dtype=dtype, card=_card(stored, dtype, adapter=True))
    size = deliver(stored, destination, {"format": "peft", "dtype": dtype}, 0, write, report)
    if stored.run and (base := stored.run.base) and base.run:
        report(Notice(f"peft cannot read a run as its base: export {base.name} too, and load that.", True))
    return Exported(job.out, size, "peft", dtype)


def export_folder(
    stored: StoredModel,
    destination: Destination,
    dtype: str,
    report: Reporter,
    shard_mb: float = DEFAULT_SHARD_MB,
) -> int:
    settings = {"format": "hf", "dtype": dtype, "max_shard_mb": shard_mb}
    write = partial(
        write_folder, stored, dtype=dtype, shard_mb=shard_mb, card=_card(stored, dtype), report=report
    )
    return deliver(stored, destination, settings, stored.spec.parameters * BYTES[dtype], write, report)


def _effect_of_merging(run: SourceRun, position: Position) -> str | None:
    dtype = run.record.recipe.frozen_dtype
    if dtype in BYTES:
        return None
    text = f"The adapter was trained on {dtype} weights, and is merged into the original ones."
    if position.merged_val_loss is None or position.rounded_val_loss is None:
        return f"{text} What that does to the loss is measured when a run with validation data ends."
    before, after = position.rounded_val_loss, position.merged_val_loss
    when = (
        "" if run.checkpoint.step == position.step else f", as measured at the last step, {position.step:,}"
    )
    return f"{text} That takes the validation loss from {before:.4f} to {after:.4f}{when}."


def _card(stored: StoredModel, dtype: str, adapter: bool = False) -> str:
    title = method_named(stored.run.record.method).title if stored.run else ""
    return model_card(stored, dtype, title, adapter)


def _check_gguf(job: ExportJob) -> None:
    """Refuse what cannot be written before any weights are downloaded."""
    from snuglm.weights.export.ggml import library
    from snuglm.weights.export.gguf_settings import describe

    if job.dtype == "q4_k_m":
        library()
    if not os.path.isdir(os.path.expanduser(job.model)):
        describe(model_config(job.model)[0], silent)


def _export_gguf(stored: StoredModel, job: ExportJob, dtype: str, report: Reporter) -> Exported:
    from snuglm.weights.export.gguf_file import GgufFile
    from snuglm.weights.export.gguf_settings import describe
    from snuglm.weights.export.modelfile import modelfile_name, write_modelfile

    path = job.out if job.out.suffix.lower() == ".gguf" else job.out / "model.gguf"
    modelfile = path.with_name(modelfile_name(path))
    description = describe(stored.spec, report)
    file = GgufFile(stored, description, dtype)

    def write(folder: Path) -> None:
        file.write(folder / path.name, report)
        write_modelfile(stored, folder / modelfile.name, path.name, description.usual_context, report)

    destination = Destination(path.parent, job.overwrite, (path.name, modelfile.name))
    deliver(stored, destination, {"format": "gguf", "dtype": dtype}, file.tensor_bytes, write, report)
    return Exported(path, path.stat().st_size, "gguf", dtype, modelfile)
