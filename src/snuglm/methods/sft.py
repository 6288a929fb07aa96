"""Supervised fine-tuning: the replies of conversations are the targets."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from snuglm.config.adapter import AdapterFlags
from snuglm.config.command_line import Command
from snuglm.config.fields import Fields
from snuglm.config.jobs import TrainingJob
from snuglm.config.reading import Reading
from snuglm.config.recipe import Recipe
from snuglm.config.settings import REQUIRED, setting
from snuglm.config.spec import ModelSpec
from snuglm.core.errors import UserError
from snuglm.core.events import Reporter
from snuglm.core.files import to_plain
from snuglm.data.batches import MOST_VISITS, BatchSource, Example, heavy_and_usual
from snuglm.data.chat.batches import OFTEN_VALIDATED, ChatBatches, ChatData, default_context, load_chat_data
from snuglm.data.chat.encoding import Encoding
from snuglm.data.chat.labels import with_rare_repeated
from snuglm.data.chat.preview import Preview, preview
from snuglm.data.chat.renderer import SPLIT, chat_tokenizer
from snuglm.data.chat.summary import UnknownColumns
from snuglm.data.tokenizer.tokenizer import Tokenizer
from snuglm.plan.sizing import BaseTraits
from snuglm.store.record import RunRecord
from snuglm.training.job import ResolvedJob
from snuglm.training.method import Method, NewRun, changed_flags
from snuglm.weights.locate import open_model
from snuglm.weights.new_tokens import named_tokens, untrained_tokens, why_learned

if TYPE_CHECKING:
    from snuglm.engine.engine import Engine
    from snuglm.plan.fitting import Plan
    from snuglm.plan.planner import Planner

FEWEST_STEPS = 30
LARGEST_SAMPLED = 256  # Reading larger batches only for a prediction would take too long.


@dataclass(frozen=True, kw_only=True)
class SftJob(TrainingJob):
    init: str = setting(REQUIRED, "The model to tune.", metavar="MODEL")
    data: tuple[str, ...] = setting(
        REQUIRED,
        "Conversations: JSONL, JSON, CSV, Excel, Parquet, or hf://datasets/OWNER/NAME.",
        metavar="FILE",
    )
    val: tuple[str, ...] = setting(
        (), "Conversations to validate on. Default: a share of --data.", metavar="FILE"
    )
    context: int | None = setting(None, "Most tokens in a conversation.", minimum=2, maximum=2**22)
    epochs: float | None = setting(None, "Passes over the conversations.", above=0, maximum=10**6)
    preview: bool = setting(False, "Show which tokens would be trained, and train nothing.")
    skip_bad_rows: bool = setting(False, "Go on even if most rows of a file cannot be used.")
    fields: Fields = Fields()
    adapter: AdapterFlags = AdapterFlags()
    reading: Reading = Reading()

    def __post_init__(self) -> None:
        if self.epochs and (self.recipe.steps or self.recipe.minutes):
            raise UserError("Give only one of --epochs, --steps and --minutes.")
        if self.recipe.context_warmup:
            raise UserError("--context-warmup is for pretraining; conversations are never cut. Drop it.")
        if self.recipe.priors:
            raise UserError("--priors is for a new model; tuning starts from --init. Drop it.")
        if self.recipe.negatives:
            raise UserError("--negatives is for pretraining; tuning scores every token. Drop it.")
        super().__post_init__()


@dataclass(frozen=True)
class Sizes:
    """What a plan needs to know of the data, in the units that --batch-size counts."""

    examples: int
    longest: int
    mean_length: float
    recipe: dict[str, Any] = field(default_factory=dict)  # The method's own fields.


class Sft(Method):
    name, command, summary = "chat", "sft", "Tune a model for chat."
    title, activity, chats = "Chat tuning", "Tuning", True
    Settings = SftJob
    uncompiled_because = "conversations differ in length, and each length would compile anew"
    fewest_validation_batches = 8  # Only the replies count, and they vary more than text does.
    steps_down = True
    trains_on_its_rows = True  # As they are, and not in pairs or on replies that it draws.
    job: SftJob

    def __init__(self, job: SftJob, resolved: ResolvedJob, report: Reporter) -> None:
        super().__init__(job, resolved, report)
        self._loaded: dict[Encoding, ChatData] = {}
        self._told = False

    def data(self, context: int) -> ChatData:
        """Of the run that is there if they are its conversations, and otherwise of a new one."""
        record = self.run.record() if self.run.exists else None
        if record and record.recipe.context == context and (data := self._data_of(record)):
            return self._tell(data)
        spec = self.base.spec if self.base_if_present and self.base else self.run.record().spec
        return self._accept(self._load(self._encoding(context, spec)))

    def _data_of(self, record: RunRecord) -> ChatData | None:
        """None if the files do not give the examples that the run began with."""
        encoding = self._encoding(record.recipe.context, record.spec)
        data = self._load(encoding)
        summaries = filter(None, (data.summary, data.val_summary))
        was_split = any(each.reason == SPLIT for summary in summaries for each in summary.reasons)
        if data.fingerprint != record.data_fingerprint and was_split:
            data = self._load(replace(encoding, split=False))
        return data if data.fingerprint == record.data_fingerprint else None

    def _context(self, spec: ModelSpec) -> int:
        return self.job.context or default_context(spec)

    def _encoding(self, context: int, spec: ModelSpec) -> Encoding:
        return Encoding(context, self.job.reading, self.job.fields, spec.vocab_size)

    def _load(self, encoding: Encoding, tokenizer: Tokenizer | None = None) -> ChatData:
        if encoding not in self._loaded:
            try:
                self._loaded[encoding] = self._read(encoding, tokenizer or self.tokenizer())
            except UnknownColumns as error:
                raise self._with_command(error) from None
        return self._loaded[encoding]

    def _read(self, encoding: Encoding, tokenizer: Tokenizer) -> ChatData:
        return load_chat_data(self.job.data, self.job.val, tokenizer, encoding, self.report)

    def _accept(self, data: ChatData) -> ChatData:
        if data.refusal and not self.job.skip_bad_rows:
            error = data.refusal.error()
            raise self._with_command(error) if isinstance(error, UnknownColumns) else error
        return self._tell(data)

    def _tell(self, data: ChatData) -> ChatData:
        for notice in () if self._told else data.notices:
            self.report(notice)
        self._told = True
        return data

    def _with_command(self, error: UnknownColumns) -> UserError:
        flags = dict.fromkeys(("prompt_field", "reply_field", "text_field")) | error.flags
        return UserError(f"{error.cause}\nIf these are the right columns, run:\n  {self.command_line(flags)}")

    def command_line(self, changes: Mapping[str, Any]) -> str:
        """This command with other values, to paste. None drops a flag."""
        # As a stage of `auto`, it is a command of its own.
        asked = self.resolved.asked if self.resolved.hub_part == "run" else Command.of(self.command, self.job)
        return asked.line(changes)

    def data_summary(self, record: RunRecord) -> dict[str, Any]:
        return to_plain(self.data(record.recipe.context).summary)

    def tokenizer(self) -> Tokenizer:
        if self.run.tokenizer.is_dir() and (self.run.checkpoints.steps() or self.base_if_present is None):
            return Tokenizer.load(self.run.tokenizer)
        assert self.base is not None
        return chat_tokenizer(self.base.tokenizer)

    def original_tokenizer(self, record: RunRecord) -> Tokenizer | None:
        base = self.base_if_present
        if not (base and record.base and base.fingerprint == record.base.fingerprint):
            return None
        return chat_tokenizer(base.tokenizer) if self.chats else base.tokenizer

    def batches(self, recipe: Recipe, engine: "Engine") -> BatchSource:
        source = ChatBatches(self.data(recipe.context), recipe.batch_size, recipe.seed, recipe.rare_turns)
        engine.expect(source.all_once())
        return source

    def describe_batch(self, recipe: Recipe) -> str:
        return f"{recipe.batch_size} conversations"

    def longest_example(self, record: RunRecord) -> int:
        return self.sizes(self.data(record.recipe.context), record.spec).longest

    def peak_batches(self, record: RunRecord) -> Iterator[list[Example]]:
        return self._heavy_batches(self.data(record.recipe.context), record.recipe, record.most_steps)

    def _heavy_batches(self, data: ChatData, recipe: Recipe, steps: int) -> Iterator[list[Example]]:
        together = self.together
        if recipe.batch_size > LARGEST_SAMPLED or (len(data.train) > MOST_VISITS and data.mostly_shared):
            return
        rows = with_rare_repeated(data.train, recipe.rare_turns)
        lengths = data.own_lengths(rows).reshape(-1, together).sum(1)
        for chosen in heavy_and_usual(lengths, recipe.batch_size, steps, recipe.seed):
            yield [row for at in chosen for row in rows[together * at : together * (at + 1)]]

    def mostly_shared(self, context: int) -> bool:
        return self.trains_on_its_rows and self.data(context).mostly_shared

    def usual_share(self, context: int, spec: ModelSpec) -> float:
        sizes = self.sizes(self.data(context), spec)
        return sizes.mean_length / sizes.longest

    def usual_passes(self, data: ChatData) -> float:
        """Over the rows, if it is likely to end before its last step."""
        return math.inf

    def sizes(self, data: ChatData, spec: ModelSpec) -> Sizes:
        return Sizes(len(data.train), data.longest, data.mean_length)

    def reads_standard_input(self) -> bool:
        return "-" in (*self.job.data, *self.job.val)

    def early_result(self) -> Preview | None:
        job = self.job
        if not job.preview:
            return None
        base = open_model(job.init, self.report, to_tune=True)
        context = self._context(base.spec)
        data = self._accept(self._load(self._encoding(context, base.spec), base.tokenizer))
        return preview(data, base.tokenizer, context, given_val=bool(job.val))

    def plan(self, planner: "Planner") -> NewRun:
        from snuglm.plan.usual_step import at_usual_speed

        assert self.base is not None
        job, most_seconds = self.job, self.resolved.most_seconds
        context = self._context(self.base.spec)
        self.base.spec.check_context(context)
        data = self.data(context)
        traits = self.base_traits(replace(self.base.spec, context=max(self.base.spec.context, context)))
        # The plan must fit a batch of the longest conversations; an ordinary one is shorter.
        sizes = self.sizes(data, self.base.spec)
        share = sizes.mean_length / sizes.longest

        asked = job.adapter.lora_tokens
        tokens = (
            named_tokens(self.base, asked) if asked else untrained_tokens(self.base) if self.chats else ()
        )

        def planned(planner: "Planner") -> "Plan":
            plan = self._tuning(planner, traits, sizes, tokens)
            if self.trains_on_its_rows:
                source = ChatBatches(data, min(plan.recipe.batch_size, LARGEST_SAMPLED), plan.recipe.seed)
                batches = [source.batch(step) for step in (1, 2, 3, 4)]
                count = len(data.train) + min(len(data.val), OFTEN_VALIDATED)
                heavy = self._heavy_batches(data, plan.recipe, plan.steps // 2)  # Before the median step.
                passes, hardware = self.usual_passes(data), planner.machine.hardware
                plan = at_usual_speed(plan, batches, count, passes, hardware, heavy, planner.usual_share)
                if plan.recipe.minutes:
                    plan = replace(plan, steps=planner.steps_of(plan))
            return replace(plan, steps=plan.recipe.steps or math.ceil(plan.steps / share))

        planner = replace(planner, mostly_shared=self.mostly_shared(context))
        planner = replace(planner, usual_share=self.usual_share(context, self.base.spec))
        if self.trains_on_its_rows:
            planner = replace(planner, likely_examples=self.usual_passes(data) * sizes.examples)
        plan = planned(replace(planner, measuring_seconds=0.3) if most_seconds else planner)
        if most_seconds and plan.steps * plan.step_seconds * share > most_seconds:
            steps = max(FEWEST_STEPS, int(most_seconds / (plan.step_seconds * share)))
            plan = planned(replace(planner, recipe=replace(planner.recipe, steps=steps), measuring_seconds=0))
            plan.reasons["steps"] = f"{steps:,}, as many as the budget has room for"
        if plan.recipe.lora_token_ids and not asked:
            plan.reasons["lora_tokens"] = why_learned(self.base, tokens)
        return NewRun(plan, context, self.tokenizer(), data.fingerprint, epochs=job.epochs)

    def _tuning(
        self, planner: "Planner", traits: BaseTraits, sizes: Sizes, tokens: tuple[int, ...]
    ) -> "Plan":
        return planner.tuning(
            traits, sizes.examples, sizes.longest, self.job.epochs, self.job.adapter, tokens
        )

    def own_differences(self, record: RunRecord) -> list[str]:
        asked = {name: getattr(self.job, name) for name in ("context", "epochs") if getattr(self.job, name)}
        was = vars(record.recipe) | {"epochs": record.epochs}
        base, adapter = self.base_if_present, record.recipe.adapter
        if adapter:  # A value that was left to its default may be spelled out.
            was |= {"lora_alpha": adapter.alpha, "base_dtype": record.recipe.frozen_dtype}
            was["lora_layers"] = adapter.layers or record.spec.layers
        if base and self.job.adapter.lora_tokens:
            was["lora_tokens"] = record.recipe.lora_token_ids
            asked["lora_tokens"] = named_tokens(base, self.job.adapter.lora_tokens)
        if found := changed_flags(was, asked | self.job.adapter.recipe_values()):
            return found
        if base and record.base and base.fingerprint != record.base.fingerprint:
            return []  # Another tokenizer would make the same conversations look different.
        can_read = base or self.run.tokenizer.is_dir()
        # A hub's run is restored first, so that its weights are here for the command that is offered.
        if not can_read or not self.run.exists or self._data_of(record):
            return []
        if self.run.checkpoints.steps() and self.run.record().id == record.id:
            raise self._other_data(record)
        return ["the data is not the conversations it was tuned on"]

    def _other_data(self, record: RunRecord) -> UserError:
        data = self._load(self._encoding(record.recipe.context, record.spec))
        reasons = [f"  {notice.text}" for notice in data.notices]
        out = self.run.unused_sibling()
        changes = {"init": self.run.folder, "out": out, "hub": None, "resume": None, "until_step": None}
        lines = [
            f"{self.run.folder} holds a different run: the data is not the conversations it was tuned on.",
            "If the files or the flags for columns changed, repeat its command or choose another --out.",
            "If not, the snuglm that began it misread some rows, or trained other tokens than their replies.",
            *(["They are now read like this:", *reasons] if reasons else []),
            "To go on from its weights with the data as it is now, run:",
            f"  {self.command_line(changes | {'skip_bad_rows': bool(data.refusal) or None})}",
        ]
        return UserError("\n".join(lines))
