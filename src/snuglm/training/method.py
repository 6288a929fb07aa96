"""What the loop asks of a way of training. Imports no torch."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from snuglm.config.jobs import TrainingJob
from snuglm.config.recipe import Recipe
from snuglm.config.settings import flag, given_values
from snuglm.config.spec import ModelSpec
from snuglm.core.errors import ELSEWHERE, SnugError, UserError
from snuglm.core.events import Reporter
from snuglm.core.files import Damaged, to_plain
from snuglm.data.batches import BatchSource, Example
from snuglm.data.text.shards import MANIFEST, Dataset, damage_in
from snuglm.data.tokenizer.tokenizer import Tokenizer
from snuglm.engine.objectives import Objective
from snuglm.plan.sizing import BaseTraits
from snuglm.store.record import Position, RunRecord
from snuglm.store.run import RunFolder
from snuglm.training.job import ResolvedJob
from snuglm.weights.inherited import Inherited
from snuglm.weights.locate import find_base, open_kept_base, open_model, open_run_model
from snuglm.weights.stored import StoredModel

if TYPE_CHECKING:
    from snuglm.engine.engine import Engine
    from snuglm.model.weights import WeightSource
    from snuglm.plan.fitting import Plan
    from snuglm.plan.memory import Load
    from snuglm.plan.planner import Planner
    from snuglm.runtime.hardware import Hardware


@dataclass(frozen=True)
class NewRun:
    plan: "Plan"
    context: int  # The limit that the run's record keeps. The plan is for the longest example there is.
    tokenizer: Tokenizer
    data_fingerprint: str
    keep_best: bool = False
    epochs: float | None = None


class Method(ABC):
    """One invocation's data and starting model. Every process has one; only the leader plans."""

    name: ClassVar[str]  # In run.json. It never changes.
    command: ClassVar[str]
    summary: ClassVar[str]  # In `snug --help`.
    title: ClassVar[str]  # In `info` and on the model card.
    activity: ClassVar[str]  # On the progress bar.
    chats: ClassVar[bool]  # Whether its model answers messages, or only continues text.
    Settings: ClassVar[type[TrainingJob]]
    recorded_flags: ClassVar[tuple[str, ...]] = ()  # Its own settings that a run must keep to the end.
    stage_of_tune: ClassVar[bool] = False  # If so, it is no command by itself.
    uncompiled_because: ClassVar[str | None] = None
    fewest_validation_batches: ClassVar[int] = 0
    fewest_steps_to_validate: ClassVar[int] = 100  # A shorter run is validated only at its end.
    steps_down: ClassVar[bool] = False  # Whether it goes on with lighter settings when out of memory.
    judged_apart: ClassVar[bool] = False  # Whether a later stage compares its model with the first.
    can_shard: ClassVar[bool] = True
    together: ClassVar[int] = 1  # So many examples of `peak_batches` count as one in --batch-size.
    predicted_before: int = 0  # The peak of what `before_training` did in this process.
    record: RunRecord  # Once the run is open, in every process.

    def __init__(self, job: Any, resolved: ResolvedJob, report: Reporter) -> None:
        self.job: TrainingJob = job
        self.resolved, self.report, self.run = resolved, report, RunFolder(resolved.out, report)

    @abstractmethod
    def tokenizer(self) -> Tokenizer: ...

    @abstractmethod
    def plan(self, planner: "Planner") -> NewRun:
        """Choose the model, the recipe and the execution of a new run."""

    @abstractmethod
    def batches(self, recipe: Recipe, engine: "Engine") -> BatchSource: ...

    @abstractmethod
    def describe_batch(self, recipe: Recipe) -> str: ...

    @abstractmethod
    def own_differences(self, record: RunRecord) -> list[str]:
        """What the method's own settings and data ask for that the recorded run is not."""

    def objective(self) -> Objective:
        return Objective()

    def longest_example(self, record: RunRecord) -> int:
        """What memory must have room for. It may be well below the recipe's limit."""
        return record.recipe.context

    def step_recipe(self, record: RunRecord) -> Recipe:
        """As the engine and the planner need it, with the longest example there is as its context."""
        return replace(record.recipe, context=self.longest_example(record))

    def peak_batches(self, record: RunRecord) -> Iterator[list[Example]]:
        """Those of the run that may make its peak, if examples differ in length and are known beforehand."""
        return iter(())

    def peak_loads(self, record: RunRecord, hardware: "Hardware") -> "list[Load]":
        """Of the `peak_batches`, where it is known how they are dealt."""
        from snuglm.plan.usual_step import loads

        step = record.spec, self.step_recipe(record), record.execution, hardware
        return loads(self.peak_batches(record), *step, self.together)

    def predicted_peak(self, record: RunRecord, hardware: "Hardware") -> int:
        """Of training on the batches as they are. The settings would also fit one of the longest examples."""
        from snuglm.plan.memory import predict

        step = record.spec, self.step_recipe(record), record.execution, hardware
        share = self.usual_share(record.recipe.context, record.spec)
        known = self.peak_loads(record, hardware)
        peaks = (predict(*step, self.stored_dtype, load, share).peak for load in known)
        return max(peaks, default=predict(*step, self.stored_dtype, None, share).peak)

    def mostly_shared(self, context: int) -> bool:
        """Whether the examples are mostly a beginning that they share."""
        return False

    def usual_share(self, context: int, spec: ModelSpec) -> float:
        """Of the longest example's tokens, what the mean one has."""
        return 1.0

    def first_weights(self, record: RunRecord) -> "WeightSource | None":
        """Of a run with no base. None leaves them random."""
        return None

    def original_tokenizer(self, record: RunRecord) -> Tokenizer | None:
        """What that run was given when it began, if that is at hand."""
        return None

    def inherited(self) -> Inherited:
        """What a new run keeps beside its tokenizer. Its record is known by then."""
        return self.base.inherited if self.base else Inherited()

    def later_reasons(self, plan: "Plan", hardware: "Hardware") -> dict[str, str]:
        """What can be said of a new run's plan only once its record is known."""
        return {}

    def before_training(self, record: RunRecord) -> float:
        """The leader's work once the run is planned. Gives the seconds of a budget to keep for the end."""
        return 0.0

    def amended(self, record: RunRecord, position: Position) -> RunRecord:
        """The record of a run that has begun, with any change that the method allows and notes."""
        return record

    def early_result(self) -> object:
        """A result that stands in for training, such as a preview."""
        return None

    def data_summary(self, record: RunRecord) -> dict[str, Any] | None:
        """What became of the rows of the data, if it has rows."""
        return None

    def reads_standard_input(self) -> bool:
        return False

    @property
    def data_folder(self) -> Path | None:
        """Prepared data, if the method has any. It travels through a hub with the run."""
        return None

    @cached_property
    def dataset(self) -> Dataset:
        assert self.data_folder is not None
        try:
            if missing := not (self.data_folder / MANIFEST).is_file() and damage_in(self.data_folder):
                raise Damaged(missing)
            dataset = Dataset(self.data_folder)
            dataset.verify(report=self.report)
        except Damaged as fault:
            raise Damaged(
                f"{fault} Run the command that prepared it again, or give the run's --hub."
            ) from fault
        return dataset

    def begun(self) -> RunRecord | None:
        """The record of the run that this command goes on with, once that has a checkpoint."""
        if hasattr(self, "record"):
            return self.record
        with contextlib.suppress(Damaged):  # Opening the run mends that, or says so.
            return self.run.record() if self.run.checkpoints.steps() else None
        return None

    def recorded_values(self) -> dict[str, Any]:
        return to_plain({name: getattr(self.job, name) for name in self.recorded_flags})

    def asked_values(self) -> dict[str, Any]:
        """Those that a run must have been begun with."""
        return self.recorded_values()

    def differences(self, record: RunRecord) -> list[str]:
        """What this command asks for that the recorded run is not. Flags left out ask for nothing."""
        if record.method != self.name:
            return [f"it is a run of `snug {self.resolved.commands.get(record.method, record.method)}`"]
        found = changed_flags(vars(record.recipe), given_values(self.job.recipe))
        found += changed_flags(record.learning_flags, self.asked_values())
        if self.job.execution.in_backward and record.recipe.clip:
            found.append(f"--clip was {record.recipe.clip:g}, and --in-backward would turn clipping off")
        base = self.base_if_present
        if self.job.init and not record.base:
            found.append("it began without --init")
        elif base and record.base and base.fingerprint != record.base.fingerprint:
            found.append(f"--init was another model, {record.base.name} as it was then")
        return found + self.own_differences(record)

    @cached_property
    def base(self) -> StoredModel | None:
        """The model that --init names; or if that has changed since the run began, the run's own copy."""
        if self.job.init is None:
            return None
        recorded = (begun := self.begun()) and begun.base
        try:
            named = self._named_base(self.job.init)
        except SnugError:
            if recorded and (kept := open_kept_base(self.run.folder, recorded)):
                return kept
            raise
        if begun and recorded and named.fingerprint != recorded.fingerprint:
            places = (recorded.name, str(RunFolder(Path(recorded.name)).chat.folder))
            if named.name in places or self.job.init in (begun.named or ()):
                with contextlib.suppress(SnugError):
                    return find_base(recorded, self.run.folder.resolve(), self.report)
        return named

    def _named_base(self, name: str) -> StoredModel:
        named = RunFolder(Path(name))
        if named.folder.resolve() == self.run.folder.resolve():
            error = UserError(f"--init and --out are both {self.run.folder}. Choose another --out.")
            raise error.advising("go on from it in a new folder", out=ELSEWHERE)
        # Not its chat stage, which is this run, or is tuned again after it.
        if named.chat.folder.resolve() == self.run.folder.resolve() or (
            self.resolved.extends and not self.chats
        ):
            return open_run_model(named.folder, self.report)
        return open_model(name, self.report, to_tune=self.chats)

    @cached_property
    def base_if_present(self) -> StoredModel | None:
        """A run with a checkpoint of all its weights can go on without the model it began from."""
        try:
            return self.base
        except SnugError:
            return None

    def base_traits(self, spec: ModelSpec) -> BaseTraits:
        assert self.base is not None
        table = self.base.tensor(spec.embedding)
        sample = table.rows_at(range(0, table.rows, max(1, table.rows // 512))).float()
        return BaseTraits(spec, self.base.native, float(sample.square().mean().sqrt()))

    @property
    def stored_dtype(self) -> str:
        return self.base_if_present.dtype if self.base_if_present else "fp32"


def changed_flags(was: Mapping[str, object], asked: Mapping[str, object]) -> list[str]:
    def shown(value: object) -> object:
        if value is None or value == ():
            return "not set"
        return " ".join(map(str, value)) if isinstance(value, tuple | list) else value

    return [
        f"{flag(name)} was {shown(was.get(name))}, not {shown(value)}"
        for name, value in asked.items()
        if was.get(name) != value
    ]
