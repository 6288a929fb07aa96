"""What a model or a run is, without loading its weights."""

from dataclasses import dataclass, replace

from snuglm.config.execution import BYTES
from snuglm.config.model_jobs import InfoJob
from snuglm.config.recipe import Recipe
from snuglm.config.spec import ModelSpec
from snuglm.core.events import Reporter, silent
from snuglm.data.tokenizer.tokenizer import Tokenizer
from snuglm.store.record import Position
from snuglm.store.run import RunFolder
from snuglm.weights.locate import find_run, open_model


@dataclass(frozen=True)
class StageInfo:
    stage: str
    status: str  # done, unfinished, or "no checkpoint yet"
    init: str | None
    recipe: Recipe
    position: Position
    checkpoints: list[int]


@dataclass(frozen=True)
class Info:
    name: str
    architecture: str
    parameters: int
    spec: ModelSpec  # Only the sizes, for a family that transformers runs.
    wrapped: bool  # Whether it is one.
    shape: str
    dtype: str
    weight_bytes: int
    chat_template: bool
    stop_tokens: list[str]
    stages: list[StageInfo]  # Empty unless it is a run.


def describe(job: InfoJob, report: Reporter = silent) -> Info:
    run = find_run(job.model)
    if run and not run.checkpoints.steps():
        record, tokenizer = run.record(), Tokenizer.load(run.tokenizer)
        name, spec, dtype = str(run.folder.resolve()), record.spec, record.recipe.weights_dtype
        stops: tuple[int, ...] = (tokenizer.eos_id,)
    else:
        stored = open_model(job.model, report)
        name, spec, dtype, tokenizer = stored.name, stored.spec, stored.dtype, stored.tokenizer
        stops = stored.stop_ids
    parent = run and RunFolder(run.folder.parent)
    first = parent if run and parent and parent.exists and parent.chat.folder == run.folder else run
    return Info(
        name=name,
        architecture=spec.family,
        parameters=spec.parameters,
        spec=replace(spec, foreign=None),
        wrapped=spec.foreign is not None,
        shape=spec.describe(),
        dtype=dtype,
        weight_bytes=spec.parameters * BYTES[dtype],
        chat_template=bool(tokenizer.chat_template),
        stop_tokens=[tokenizer.backend.id_to_token(token) or str(token) for token in stops],
        stages=[_stage(each) for each in (first, first.chat) if each.exists] if first else [],
    )


def _stage(run: RunFolder) -> StageInfo:
    record, position, steps = run.record(), run.position(), run.checkpoints.steps()
    status = "done" if position.done else "unfinished" if steps else "no checkpoint yet"
    init = record.base.name if record.base else None
    return StageInfo(record.method, status, init, record.recipe, position, steps)
