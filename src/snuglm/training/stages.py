"""What differs between pretraining and chat tuning: the data, the starting model and the plan."""

import dataclasses
import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from snuglm.config.errors import SnugError, UserError
from snuglm.config.events import Report
from snuglm.config.jobs import SftJob, TrainJob
from snuglm.config.recipe import Recipe
from snuglm.config.settings import flag, given_values
from snuglm.config.spec import EMBEDDING, ModelSpec
from snuglm.data.batches import BatchSource, TextBatches
from snuglm.data.chat import chat_tokenizer
from snuglm.data.chat_batches import ChatBatches, ChatData, default_context, load_chat_data
from snuglm.data.text.shards import Dataset
from snuglm.data.tokenizer import Tokenizer
from snuglm.infer.locate import StoredModel, open_model, open_run
from snuglm.plan.fitting import Plan
from snuglm.plan.planner import Planner
from snuglm.plan.sizing import FRESH_EPOCHS, Start
from snuglm.store.record import RunRecord
from snuglm.store.run import RunFolder

LONGEST_CONTINUED_CONTEXT = 1024
FEWEST_TUNING_STEPS = 30


@dataclass(frozen=True)
class Beginning:
    plan: Plan
    context: int
    tokenizer: Tokenizer
    data_fingerprint: str
    keep_best: bool = False
    epochs: float | None = None


class Stage:
    name: str

    def __init__(self, job: TrainJob | SftJob, run: RunFolder, report: Report) -> None:
        self.job, self.run, self.report = job, run, report

    def begin(self, planner: Planner, most_seconds: float | None) -> Beginning:
        raise NotImplementedError

    def batches(self, recipe: Recipe) -> BatchSource:
        raise NotImplementedError

    def tokenizer(self) -> Tokenizer:
        raise NotImplementedError

    def working(self, recipe: Recipe) -> Recipe:
        """The recipe that the engine and the planner see."""
        return recipe

    def differences(self, record: RunRecord) -> list[str]:
        """What this command asks for that the recorded run is not. Flags left out ask for nothing."""
        if record.stage != self.name:
            return [f"it is a run of `snug {'sft' if record.stage == 'chat' else 'train'}`"]
        found = _changed(vars(record.recipe), given_values(self.job.recipe))
        if self.job.execution.in_backward and record.recipe.clip:
            found.append(f"--clip was {record.recipe.clip:g}, and --in-backward would turn clipping off")
        base = self.base_if_present
        if self.job.init and not record.origin:
            found.append("it began without --init")
        elif base and record.origin and base.fingerprint != record.origin.fingerprint:
            found.append(f"--init was another model, {record.origin.name} as it was then")
        return found

    @cached_property
    def base(self) -> StoredModel | None:
        if self.job.init is None:
            return None
        named = RunFolder(Path(self.job.init))
        if named.chat.folder.resolve() == self.run.folder.resolve():  # Or it would begin from itself.
            return open_run(named.folder, self.report)
        if named.folder.resolve() == self.run.folder.resolve():
            raise UserError(f"--init and --out are both {self.run.folder}. Choose another --out.")
        return open_model(self.job.init, self.report)

    @cached_property
    def base_if_present(self) -> StoredModel | None:
        """A run with a checkpoint of all its weights can go on without the model it began from."""
        try:
            return self.base
        except SnugError:
            return None

    def _start(self, spec: ModelSpec) -> Start:
        assert self.base is not None
        sample = self.base.weight(EMBEDDING)[:: max(1, spec.vocab_size // 512)].float()
        return Start(spec, self.base.native, float(sample.square().mean().sqrt()))


class Pretraining(Stage):
    name = "pretrain"
    job: TrainJob

    @cached_property
    def dataset(self) -> Dataset:
        return Dataset.open(self.job.data)

    def tokenizer(self) -> Tokenizer:
        return self.dataset.tokenizer

    def batches(self, recipe: Recipe) -> BatchSource:
        return TextBatches(self.dataset, recipe.batch_size, recipe.context, recipe.seed)

    def begin(self, planner: Planner, most_seconds: float | None) -> Beginning:
        dataset, shape, base, start = self.dataset, self.job.shape, self.base, None
        if base:
            self._check_fits_base(base)
            shape = replace(shape, context=shape.context or min(base.spec.context, LONGEST_CONTINUED_CONTEXT))
            start = self._start(base.spec)
        vocab_size = base.spec.vocab_size if base else dataset.vocab_size
        plan = planner.pretraining(shape, vocab_size, dataset.train.tokens, start)
        self.batches(plan.recipe)  # Refuses text that is too short, before anything is written.
        if base:
            plan = replace(plan, spec=replace(base.spec, context=max(base.spec.context, plan.recipe.context)))
        repeats = plan.steps * plan.recipe.batch_tokens > FRESH_EPOCHS * dataset.train.tokens
        tokenizer = base.tokenizer if base else dataset.tokenizer
        return Beginning(plan, plan.recipe.context, tokenizer, dataset.fingerprint, repeats)

    def _check_fits_base(self, base: StoredModel) -> None:
        if base.tokenizer.fingerprint != self.dataset.tokenizer.fingerprint:
            raise UserError(
                f"{self.job.data} was prepared with another tokenizer than that of {self.job.init}. "
                f"Prepare it again with --tokenizer {self.job.init}."
            )
        asked = self.job.shape.resolve(base.spec.vocab_size, base.spec)
        if changes := _shape_changes(replace(base.spec, context=asked.context), asked):
            raise UserError(
                f"--init {self.job.init} has another shape: {'; '.join(changes)}. "
                "Drop the shape flags, or make the model larger with `snug grow` first."
            )

    def differences(self, record: RunRecord) -> list[str]:
        found = super().differences(record)
        if record.stage == self.name:
            begun = replace(record.spec, context=record.recipe.context)
            found += _shape_changes(begun, self.job.shape.resolve(begun.vocab_size, begun))
            if record.data_fingerprint != self.dataset.fingerprint:
                found.append(f"the data in {self.job.data} is not the data it was trained on")
        return found


class Tuning(Stage):
    name = "chat"
    job: SftJob

    def __init__(self, job: SftJob, run: RunFolder, report: Report) -> None:
        super().__init__(job, run, report)
        self._loaded: dict[int, ChatData] = {}

    def tokenizer(self) -> Tokenizer:
        if self.base_if_present is None and self.run.tokenizer.is_dir():
            return Tokenizer.load(self.run.tokenizer)
        assert self.base is not None
        return chat_tokenizer(self.base.tokenizer)

    def _data(self, context: int) -> ChatData:
        if context not in self._loaded:
            job = self.job
            self._loaded[context] = load_chat_data(
                job.data, job.val, job.reading, self.tokenizer(), context, self.report
            )
        return self._loaded[context]

    def batches(self, recipe: Recipe) -> BatchSource:
        return ChatBatches(self._data(recipe.context), recipe.batch_size, recipe.seed)

    def working(self, recipe: Recipe) -> Recipe:
        return replace(recipe, context=self._data(recipe.context).longest)

    def begin(self, planner: Planner, most_seconds: float | None) -> Beginning:
        assert self.base is not None
        job, context = self.job, self.job.context or default_context(self.base.spec)
        data = self._data(context)
        start = self._start(replace(self.base.spec, context=max(self.base.spec.context, context)))

        def planned(planner: Planner) -> Plan:
            plan = planner.tuning(start, len(data.train), data.longest, job.epochs, job.lora_rank or 0)
            # The plan is for a batch of the longest conversations; an ordinary one is shorter.
            share = data.mean_length / data.longest
            steps = plan.recipe.steps or math.ceil(plan.steps / share)
            return replace(plan, steps=steps)

        plan = planned(replace(planner, measuring_seconds=0.3) if most_seconds else planner)
        step_seconds = plan.step_seconds * data.mean_length / data.longest
        if most_seconds and plan.steps * step_seconds > most_seconds:
            steps = max(FEWEST_TUNING_STEPS, int(most_seconds / step_seconds))
            plan = planned(replace(planner, recipe=replace(planner.recipe, steps=steps), measuring_seconds=0))
            plan = replace(
                plan, reasons=plan.reasons | {"steps": f"{steps:,}, as many as the budget has room for"}
            )
        return Beginning(plan, context, self.tokenizer(), data.fingerprint, epochs=job.epochs)

    def differences(self, record: RunRecord) -> list[str]:
        found = super().differences(record)
        if record.stage == self.name:
            job = self.job
            asked = {"context": job.context, "lora_rank": job.lora_rank, "epochs": job.epochs}
            was = vars(record.recipe) | {"epochs": record.epochs}
            found += _changed(was, {name: value for name, value in asked.items() if value})
            can_read = self.base_if_present or self.run.tokenizer.is_dir()
            if (
                not found
                and can_read
                and self._data(record.recipe.context).fingerprint != record.data_fingerprint
            ):
                found.append("the data is not the conversations it was tuned on")
        return found


def _changed(was: dict[str, object], asked: dict[str, object]) -> list[str]:
    return [
        f"{flag(name)} was {'not set' if was[name] is None else was[name]}, not {value}"
        for name, value in asked.items()
        if was[name] != value
    ]


def _shape_changes(was: ModelSpec, asked: ModelSpec) -> list[str]:
    names = [field.name for field in dataclasses.fields(was) if field.name not in ("window", "short_layers")]
    found = _changed(vars(was), {name: getattr(asked, name) for name in names})
    return found + ["--window-pattern was another"] * (was.short_layers != asked.short_layers)
