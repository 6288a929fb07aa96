"""Pretraining: every token of prepared text is a target."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from snuglm.config.jobs import TrainingJob
from snuglm.config.recipe import Recipe
from snuglm.config.settings import REQUIRED, setting
from snuglm.config.shape import Shape
from snuglm.config.spec import ModelSpec
from snuglm.core.errors import UserError
from snuglm.data.text.agreement import suits
from snuglm.data.text.batches import TextBatches
from snuglm.data.tokenizer.tokenizer import TURN_END, TURN_START, Tokenizer
from snuglm.plan.sizing import FRESH_EPOCHS
from snuglm.store.record import RunRecord
from snuglm.training.method import Method, NewRun, changed_flags
from snuglm.weights.stored import StoredModel

if TYPE_CHECKING:
    from snuglm.model.weights import WeightSource
    from snuglm.plan.planner import Planner

LONGEST_CONTINUED_CONTEXT = 1024


@dataclass(frozen=True, kw_only=True)
class TrainJob(TrainingJob):
    init: str | None = setting(None, "Continue pretraining from this model.", metavar="MODEL")
    data: Path = setting(REQUIRED, "A folder written by `snug prepare`.", metavar="DATA")
    shape: Shape = Shape()


class Pretraining(Method):
    name, command, summary = "pretrain", "train", "Pretrain on prepared data, or continue a run."
    title, activity, chats = "Pretraining", "Training", False
    Settings = TrainJob
    job: TrainJob

    @property
    def data_folder(self) -> Path:
        return self.job.data

    def tokenizer(self) -> Tokenizer:
        return self.dataset.tokenizer

    def original_tokenizer(self, record: RunRecord) -> Tokenizer | None:
        return self.dataset.tokenizer if self.dataset.fingerprint == record.data_fingerprint else None

    def batches(self, recipe: Recipe, engine: object = None) -> TextBatches:
        return TextBatches(self.dataset, recipe.batch_size, recipe.context, recipe.seed, recipe.cuts_windows)

    def describe_batch(self, recipe: Recipe) -> str:
        return f"{recipe.batch_size} x {recipe.context} tokens"

    def first_weights(self, record: RunRecord) -> "WeightSource | None":
        from snuglm.model.init import first_weight
        from snuglm.model.priors import Priors

        spec, recipe, special = record.spec, record.recipe, self.dataset.tokenizer.special_ids
        # A tokenizer may part its documents with one of them, which pretraining then learns.
        markers = [special[text] for text in (TURN_START, TURN_END) if text in special]
        markers = [token for token in markers if token != self.dataset.tokenizer.start_id]
        if recipe.priors:
            return Priors(spec, recipe.seed, self.dataset.train.stretches, markers)
        shapes = spec.shapes()
        return lambda name: first_weight(
            name, shapes[name], spec, recipe.seed, recipe.unit_embedding(spec), markers
        )

    def plan(self, planner: "Planner") -> NewRun:
        dataset, shape, base, traits = self.dataset, self.job.shape, self.base, None
        if base:
            self._check_fits_base(base)
            shape = replace(shape, context=shape.context or min(base.spec.context, LONGEST_CONTINUED_CONTEXT))
            base.spec.check_context(shape.context or 0)
            traits = self.base_traits(base.spec)
        vocab_size = base.spec.vocab_size if base else dataset.vocab_size
        plan = planner.pretraining(shape, vocab_size, dataset.train.tokens, traits)
        self.batches(plan.recipe)  # Refuses text that is too short, before anything is written.
        plan = replace(plan, recipe=replace(plan.recipe, cuts_windows=bool(plan.recipe.context_warmup)))
        if base:
            plan = replace(plan, spec=replace(base.spec, context=max(base.spec.context, plan.recipe.context)))
        repeats = plan.steps * plan.recipe.batch_tokens > FRESH_EPOCHS * dataset.train.tokens
        tokenizer = base.tokenizer if base else dataset.tokenizer
        return NewRun(plan, plan.recipe.context, tokenizer, dataset.fingerprint, keep_best=repeats)

    def own_differences(self, record: RunRecord) -> list[str]:
        begun = replace(record.spec, context=record.recipe.context)
        found = _shape_changes(begun, self.job.shape.resolve(begun.vocab_size, begun))
        if record.recipe.draws_errors and self.job.recipe.negatives == 0 == record.recipe.negatives:
            found.append("--negatives 0 asks for the exact gradient, but it draws its errors")
        if record.data_fingerprint != self.dataset.fingerprint:
            found.append(f"the data in {self.job.data} is not the data it was trained on")
        return found

    def _check_fits_base(self, base: StoredModel) -> None:
        if not suits(self.dataset, base.tokenizer, self.report):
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


def _shape_changes(was: ModelSpec, asked: ModelSpec) -> list[str]:
    with_same_windows = replace(asked, window=was.window, short_layers=was.short_layers)
    found = changed_flags(vars(was), vars(with_same_windows))
    if was.short_layers != asked.short_layers:
        found.append("--window-pattern was another")
    return found
