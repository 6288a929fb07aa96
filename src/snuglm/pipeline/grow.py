"""Writing a grown model as a Hugging Face folder."""

import dataclasses
from pathlib import Path

from snuglm.config.model_jobs import GrowJob
from snuglm.config.spec import ModelSpec
from snuglm.core.errors import UserError
from snuglm.core.events import Reporter, silent
from snuglm.model.grow import Growth, larger_spec
from snuglm.pipeline.export import export_folder
from snuglm.store.tensors import StoredTensor
from snuglm.weights.export.destination import Destination
from snuglm.weights.locate import open_model
from snuglm.weights.stored import StoredModel


@dataclasses.dataclass(frozen=True)
class Grown:
    path: Path
    parameters: int
    parameters_before: int
    spec: ModelSpec


def grow(job: GrowJob, report: Reporter = silent) -> Grown:
    stored = open_model(job.model, report)
    spec = larger_spec(stored.spec, job.layers, job.width, job.mlp)
    if spec == stored.spec:
        raise UserError(f"{job.model} has that shape already ({spec.describe()}). Give a larger one.")
    return grow_to(stored, spec, job.out, report, job.overwrite)


def grow_to(
    stored: StoredModel, spec: ModelSpec, out: Path, report: Reporter = silent, overwrite: bool = False
) -> Grown:
    old = stored.spec
    # Widening rescales the trained weights, which half precision would then round.
    dtype = stored.dtype if (spec.width, spec.head_dim) == (old.width, old.head_dim) else "fp32"
    growth, shapes = Growth(old, spec, stored.weight), spec.shapes()

    def tensor(name: str) -> StoredTensor:
        return StoredTensor.computed(shapes[name], "float32", lambda: growth(name))

    grown = dataclasses.replace(stored, spec=spec, tensor=tensor)
    export_folder(grown, Destination(out, overwrite), dtype, report)
    return Grown(out, spec.parameters, old.parameters, spec)
