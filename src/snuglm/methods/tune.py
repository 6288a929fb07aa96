"""The training stage of `tune`: sft with rows held out for a verdict, and defaults for a task."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, cast

from snuglm.config.model_jobs import Loading
from snuglm.config.recipe import Recipe
from snuglm.config.settings import flag, given_values
from snuglm.config.spec import ModelSpec
from snuglm.core.errors import ELSEWHERE, OutOfMemory, SnugError, UserError
from snuglm.core.events import Notice, silent
from snuglm.core.files import Damaged
from snuglm.core.units import format_duration, format_size
from snuglm.data.chat.batches import ChatData
from snuglm.data.chat.encoding import Encoding, Rows
from snuglm.data.chat.holdout import SPLIT, Sides, SplitData, read_sides, split_data, write_sides
from snuglm.data.tokenizer.tokenizer import Tokenizer
from snuglm.evals.metrics import Metric, metrics_named
from snuglm.methods.sft import Sft, Sizes
from snuglm.methods.tune_job import TuneJob
from snuglm.methods.tune_recipe import QuickTuning
from snuglm.plan import tune_defaults
from snuglm.plan.sizing import BaseTraits
from snuglm.runtime import policy
from snuglm.runtime.hardware import Hardware
from snuglm.store.record import RunRecord
from snuglm.training.method import NewRun
from snuglm.weights.inherited import Inherited
from snuglm.weights.stored import StoredModel

if TYPE_CHECKING:
    from snuglm.evals.questions import Question
    from snuglm.evals.scores import Scored
    from snuglm.evals.trial import Trial
    from snuglm.evals.verdict import Verdict
    from snuglm.plan.fitting import Plan
    from snuglm.plan.planner import Planner

# Of a time budget, for exporting and for the report.
ENDING_SECONDS = 6.0


@dataclass
class Judged:
    """What a method makes of the held-out rows."""

    before: "Scored"
    after: "Scored"
    verdict: "Verdict"
    metric: str | None  # The one that the replies are shown by.
    warnings: list[str] = field(default_factory=list)
    remedies: list[tuple[str, dict[str, Any]]] = field(default_factory=list)  # Why, and the flags to change.
    rollouts: dict[str, int] | None = None


class TuneSft(Sft):
    name, command, title = "tune-sft", "tune --method sft", "Tuning on conversations"
    stage_of_tune = judged_apart = True
    Settings = TuneJob
    fewest_validation_batches, fewest_steps_to_validate = 16, 20
    rows: ClassVar[Rows] = "conversations"
    unit: ClassVar[str] = "conversations"  # What --batch-size counts.
    validates: ClassVar[bool] = True  # Whether rows are held out to choose the checkpoint.
    # The flags of `Feedback` that it takes. The run's record keeps those that have a default here.
    feedback_defaults: ClassVar[tuple[tuple[str, Any], ...]] = ()
    job: TuneJob

    def check(self) -> None:
        """What would only fail after a download or after training is tried first."""
        job, takes = self.job, dict(self.feedback_defaults)
        metrics_named(job.scoring.metric)
        method = self.command.removeprefix("tune ")
        refused = given_values(job.feedback).keys() - takes.keys()
        refused |= {"dropout"} if takes and job.recipe.dropout else set()
        refused |= {"shard"} if job.execution.shard and not self.can_shard else set()
        if refused:
            raise UserError(f"{flag(min(refused))} is not for {method}. Drop it, or give another --method.")

    def setting(self, name: str) -> Any:
        return self.record.learning_flags[name]

    def recorded_values(self) -> dict[str, Any]:
        defaults = {name: value for name, value in self.feedback_defaults if value is not None}
        return defaults | {
            name: value for name, value in given_values(self.job.feedback).items() if name in defaults
        }

    def asked_values(self) -> dict[str, Any]:
        given = given_values(self.job.feedback)
        return {
            name: given[name]
            for name, default in self.feedback_defaults
            if name in given and default is not None
        }

    def describe_batch(self, recipe: Recipe) -> str:
        return f"{recipe.batch_size} {self.unit}"

    def shared_cost(self, spec: ModelSpec) -> float | None:
        """As `Kernels.shared_cost`, for this model on this device."""
        from snuglm.runtime.detect import detect

        hardware = detect(self.job.execution.device)
        precision = policy.precision(hardware, self.job.execution.precision)[0]
        return policy.kernels(hardware, precision, spec.vocab_size).shared_cost if spec.packs else None

    def _encoding(self, context: int, spec: ModelSpec) -> Encoding:
        return replace(super()._encoding(context, spec), rows=self.rows)

    def split(self, record: RunRecord) -> SplitData:
        """Of the run that is there. What became of the rows was told when it began."""
        return cast(SplitData, self._data_of(record))

    def _read(self, encoding: Encoding, tokenizer: Tokenizer) -> ChatData:
        data = super()._read(encoding, tokenizer)
        return split_data(data, bool(self.job.val), tokenizer, self.validates, self._earlier_sides)

    @cached_property
    def _earlier_sides(self) -> Sides | None:
        """Of the run that this one goes on from. Once it has begun, its own say the same."""
        earlier = Path(self.job.init).expanduser() / SPLIT
        if not (self.job.extend or earlier.exists()):
            return None
        for path in (self.run.folder / SPLIT, earlier) if self.run.checkpoints.steps() else (earlier,):
            with contextlib.suppress(Damaged):
                return replace(read_sides(path), may_judge_trained=path == earlier and not self.job.extend)
        text = (
            f"It is not known which rows {self.job.init} was trained on, so some may be judged now. See "
            "--val."
        )
        self.report(Notice(text, warning=True))
        return None

    def plan(self, planner: "Planner") -> NewRun:
        new = super().plan(planner)
        plan, data = new.plan, cast(SplitData, self.data(new.context))
        if self.chats and self.trains_on_its_rows:
            hardware, by_heart = planner.machine.hardware, self._only_by_heart(data)
            plan = QuickTuning(self.job, data, self.tokenizer(), hardware, self.stored_dtype, by_heart).of(
                plan
            )
        sizes, about = self.sizes(data, plan.spec), "at most about" if plan.recipe.ends_early else "about"
        seconds = plan.steps * plan.step_seconds * sizes.mean_length / sizes.longest
        plan.reasons["time"] = f"{about} {format_duration(seconds)} of tuning, and scoring before and after"
        return replace(new, plan=plan, keep_best=data.val_is_held_out)

    def later_reasons(self, plan: "Plan", hardware: Hardware) -> dict[str, str]:
        """Scoring can take more memory than tuning does."""
        assert self.base is not None
        peak = max(self.predicted_peak(self.record, hardware), self._scoring_peak(self.record, self.base))
        return {"memory": f"about {format_size(peak)} of {format_size(plan.limit)}"}

    def _only_by_heart(self, data: SplitData) -> bool:
        """In a sample or a mean, the rows that an earlier run learned would hide the new ones."""
        return bool(self.job.extend or self._earlier_sides or not data.val_is_held_out)

    def usual_passes(self, data: ChatData) -> float:
        is_long = self.job.has_length or not self.chats or self._only_by_heart(cast(SplitData, data))
        return math.inf if is_long else tune_defaults.USUAL_PASSES

    def defaults(self, sizes: Sizes, batch_size: int | None, spec: ModelSpec) -> tune_defaults.Defaults:
        return tune_defaults.for_conversations(sizes.examples, sizes.mean_length, batch_size, spec)

    def _tuning(
        self, planner: "Planner", traits: BaseTraits, sizes: Sizes, tokens: tuple[int, ...]
    ) -> "Plan":
        job, given, reasons = self.job, planner.recipe, {}
        usual, suit = (
            self.defaults(sizes, given.batch_size, traits.spec),
            f"to suit {sizes.examples:,} {self.unit}",
        )
        recipe, epochs = replace(given, batch_size=usual.batch_size), job.epochs
        if not given.batch_size:
            reasons["batch_size"] = f"{usual.batch_size}, {suit}"
        if not (epochs or given.steps or given.minutes):
            epochs, reasons["epochs"] = usual.epochs, f"{usual.epochs:.2g}, {suit}"
        adapter = job.adapter
        if given.lr is None and given.muon_lr is None and given.optimizer in (None, "adamw"):
            if not job.full and self.chats and self.trains_on_its_rows:
                layers = adapter.lora_layers
                if not (layers or tokens or adapter.lora_targets) and (layers := self._layers(traits.spec)):
                    adapter = replace(adapter, lora_layers=layers)
                    reasons["lora_layers"] = f"{layers}: the upper half, since the replies are labels"
                recipe = replace(recipe, lr=tune_defaults.rate_for_layers(usual.lr, layers, traits.spec))
            elif not job.full:
                recipe = replace(recipe, lr=usual.lr)
            elif self.feedback_defaults:  # Feedback moves a model far faster than examples do.
                recipe = replace(recipe, lr=float(f"{usual.lr / 30:.2g}"))
        planner = replace(planner, recipe=recipe)
        plan = planner.tuning(
            traits, sizes.examples, sizes.longest, epochs, adapter, tokens, job.full, sizes.recipe
        )
        return replace(plan, reasons=reasons | plan.reasons)

    def _layers(self, spec: ModelSpec) -> int | None:
        assert self.base is not None
        return tune_defaults.layers_for(self.data(self._context(self.base.spec)).train, spec)

    def own_differences(self, record: RunRecord) -> list[str]:
        if self.job.full and record.recipe.adapter:
            return ["it trains an adapter, and --full trains every weight"]
        if record.recipe.polyak_cap and (flags := self.job.flags_for_adamw):
            return [f"it takes Polyak steps, and {flag(min(flags))} turns them off"]
        return super().own_differences(record)

    def _other_data(self, record: RunRecord) -> UserError:
        """Only an extension knows which rows the weights were trained on, and judges others."""
        error = UserError(
            f"{self.run.folder} holds a different run: it began with other rows, or other flags for them. "
            "Repeat its command to continue it."
        )
        error.advising(
            "go on from its model with the data as it is now", **self.resolved.extension(self.run.folder)
        )
        return error.advising("tune afresh", out=ELSEWHERE)

    def before_training(self, record: RunRecord) -> float:
        """Scores the model as it is. A metric that fails does so now, and not after the training."""
        from snuglm.evals.scores import scored

        write_sides(self.run.folder / SPLIT, self.split(record).sides)
        if self.base_if_present is None:
            return ENDING_SECONDS
        if not (self.run.scores / "before.json").exists():
            self.predicted_before = self._scoring_peak(record, self.base_if_present)
        try:
            before = self.trial(record, self.base_if_present, "before")
        except OutOfMemory as error:  # Lighter settings for training would not help.
            raise SnugError(str(error)) from error
        metrics = self.metrics()
        if metrics and not (self.job.scoring.metric or self.feedback_defaults):
            self.report(Notice(f"The metric is {metrics[0].name}: {metrics[0].meaning}. See --metric."))
        self.report(Notice(f"Before tuning: {scored(self.questions, before.answers, metrics).summary}."))
        return before.seconds + ENDING_SECONDS

    def inherited(self) -> Inherited:
        """With one right reply, sampling only loses: what is served should be what is judged."""
        return super().inherited().greedy() if self.has_one_right_reply() else super().inherited()

    def metrics(self) -> list[Metric]:
        """Of the replies to the held-out rows. The first decides the verdict."""
        from snuglm.evals.scores import metrics_for

        return metrics_for(self.job.scoring.metric, self.questions)

    def max_tokens(self, record: RunRecord) -> int:
        from snuglm.evals.questions import room_for_replies

        return self.job.scoring.max_tokens or room_for_replies(self.questions)

    def has_one_right_reply(self) -> bool:
        from snuglm.evals.scores import metrics_for

        return any(metric.name != "overlap" for metric in metrics_for((), self.questions))

    def judge(self, record: RunRecord, before: "Scored", after: "Scored", groups: Sequence[int]) -> Judged:
        """`groups` tells which rows are near-duplicates."""
        from snuglm.evals.verdict import judge

        metrics = self.metrics()
        return Judged(
            before, after, judge(before, after, metrics, groups), metrics[0].name if metrics else None
        )

    @cached_property
    def questions(self) -> "list[Question]":
        """The rows that judge the result."""
        from snuglm.evals.questions import read_questions

        record = self.begun() or self.run.record()
        encoding, judged = self._encoding(record.recipe.context, record.spec), self.split(record).judged
        return read_questions(self.job.val or self.job.data, self.tokenizer(), encoding, silent, only=judged)

    def _loading(self, record: RunRecord) -> Loading:
        flags = self.job.execution
        # A model that needed 4 bits to be tuned would take very long to answer in any more.
        dtype: Any = "nf4" if record.recipe.frozen_dtype == "nf4" else "auto"
        return Loading(flags.device, dtype, flags.offload, flags.memory_limit)

    def _scoring_peak(self, record: RunRecord, model: StoredModel) -> int:
        from snuglm.infer.decoder import shared_length
        from snuglm.infer.placement import place, within
        from snuglm.plan.scoring import predict_scoring
        from snuglm.runtime.detect import detect

        hardware, loading = detect(self.job.execution.device), self._loading(record)
        with contextlib.suppress(OutOfMemory):  # The trial says so.
            dtype, offload = place(model.spec, model.dtype, loading, hardware, "both", silent)
            asked = [each.prompt for each in self.questions if each.prompt]
            prompts, common = list(map(len, asked)), shared_length(min(asked or [[]]), max(asked or [[]]))
            lengths = [len(example.tokens) for each in self.questions for example in each.examples]
            reply = self.max_tokens(record)
            hardware = within(hardware, loading.memory_limit)
            tuned = model.dtype if record.recipe.adapter else record.recipe.weights_dtype
            peak = max(
                predict_scoring(model.spec, hardware, dtype, stored, lengths, prompts, reply, offload, common)
                for stored in {model.dtype, tuned}
            )
            return min(peak, hardware.memory)
        return 0

    def trial(self, record: RunRecord, model: StoredModel, when: str) -> "Trial":
        from snuglm.evals.trial import trial

        loading, max_tokens = self._loading(record), self.max_tokens(record)
        path = self.run.scores / f"{when}.json"
        return trial(model, self.questions, max_tokens, loading, path, when.capitalize(), self.report)
