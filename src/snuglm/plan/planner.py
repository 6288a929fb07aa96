"""From the flags given to a whole plan: model, recipe and execution."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from snuglm.config.errors import UserError
from snuglm.config.execution import ExecutionFlags
from snuglm.config.jobs import DEFAULT_MINUTES
from snuglm.config.recipe import Recipe, RecipeFlags
from snuglm.config.rules import check_together
from snuglm.config.settings import given_values
from snuglm.config.shape import Shape
from snuglm.config.spec import ModelSpec
from snuglm.config.units import format_count
from snuglm.plan import sizing
from snuglm.plan.advice import execution_reasons, freed, shortfall
from snuglm.plan.fitting import SAVERS, Fitter, Machine, Plan
from snuglm.plan.speed import Speed, measure
from snuglm.runtime import policy

# Of a time budget, what validation, saving and the ending take.
OVERHEAD = 0.04
LONGEST_AUTOMATIC_STEP = 5.0
LARGEST_UPDATE_SHARE = 0.2


@dataclass(frozen=True)
class Start:
    """A trained model to go on from."""

    spec: ModelSpec
    native: bool
    embedding_rms: float


@dataclass(frozen=True)
class Planner:
    recipe: RecipeFlags
    flags: ExecutionFlags
    machine: Machine
    spent_seconds: float = 0.0  # Of a time budget, outside training.
    lower: bool = False  # Whether execution flags that cannot fit give way.
    measuring_seconds: float | None = None  # None: only as long as a time budget calls for.

    def __post_init__(self) -> None:
        check_together(self.recipe, self.flags, self.machine.nproc)

    def pretraining(
        self, shape: Shape, vocab_size: int, data_tokens: int | None = None, start: Start | None = None
    ) -> Plan:
        def planned(speed: Speed) -> tuple[Fitter, Recipe]:
            if start or shape.sets_size:
                return self._drafted(shape.resolve(vocab_size, start and start.spec), speed, data_tokens)
            return self._sized(shape, vocab_size, speed, data_tokens)

        fitter, draft = planned(Speed(self.machine.hardware))
        fitter, draft = planned(self._measured(fitter, draft))

        def rates(recipe: Recipe, steps: int) -> dict[str, float]:
            epochs = steps * recipe.batch_tokens / (data_tokens or math.inf)
            fresh = sizing.pretraining_rates(fitter.spec, recipe, steps, epochs)
            if start is None:
                return fresh
            gentle = sizing.tuning_rates(fitter.spec, recipe, steps, start.embedding_rms)
            if not start.native:
                return gentle
            # Our own models were trained at these rates, and take half of them again without harm.
            halved = {name: fresh[name] / 2 for name in ("lr", "muon_lr", "embedding_lr")}
            halved["embedding_lr"] = min(halved["embedding_lr"], start.embedding_rms / 10)
            return fresh | halved | {"warmup_steps": gentle["warmup_steps"]}

        plan = self._finished(fitter, draft, rates)
        tokens = plan.steps * plan.recipe.batch_tokens
        seen = f"about {format_count(tokens)} tokens"
        seen += f", {tokens / data_tokens:.2g} passes over the text" if data_tokens else ""
        reasons = {}
        if not (start or shape.sets_size):
            reasons["size"] = f"the largest that learns enough from {seen}"
        if self.recipe.batch_size is None:
            batch = f"{plan.recipe.batch_size} x {plan.recipe.context} tokens"
            reasons["batch_size"] = f"{batch}, for about {plan.steps:,} steps"
        if self.recipe.dropout is None and plan.recipe.dropout:
            reasons["dropout"] = f"{plan.recipe.dropout:g}: the run sees {seen}"
        return dataclasses.replace(plan, reasons=reasons | plan.reasons)

    def tuning(self, start: Start, examples: int, longest: int, epochs: float | None, lora_rank: int) -> Plan:
        """The recipe's context is the longest conversation, which is what must fit."""
        batch_size = self.recipe.batch_size or max(1, min(32, examples // 16, round(examples**0.5 / 4) + 4))
        per_epoch = examples / batch_size
        passes = epochs or (3 if examples < 2000 else 2 if examples < 20_000 else 1)
        # A handful of conversations needs more passes, or the model never learns to end its turn.
        steps = math.ceil(passes * per_epoch if epochs else max(passes * per_epoch, min(100, 20 * per_epoch)))
        length: dict[str, Any] = {} if self.recipe.minutes else {"steps": steps}
        base = Recipe(batch_size, longest, optimizer="adamw", lora_rank=lora_rank, **length)
        draft = dataclasses.replace(base, **self._given())
        # Conversations differ in length, and each new length would be compiled again.
        fitter = Fitter(
            start.spec,
            dataclasses.replace(self.flags, compile=False),
            self.machine,
            Speed(self.machine.hardware),
        )
        fitter = dataclasses.replace(fitter, speed=self._measured(fitter, draft))
        plan = self._finished(
            fitter,
            draft,
            lambda recipe, count: sizing.tuning_rates(start.spec, recipe, count, start.embedding_rms),
        )
        reasons = {}
        if self.recipe.batch_size is None:
            reasons["batch_size"] = f"{plan.recipe.batch_size}, to suit {examples:,} conversations"
        if not (epochs or self.recipe.steps or self.recipe.minutes):
            reasons["epochs"] = f"{steps / per_epoch:.2g}, to suit {examples:,} conversations"
        return dataclasses.replace(plan, reasons=reasons | plan.reasons)

    def resumed(self, spec: ModelSpec, recipe: Recipe, seconds_left: float) -> Plan:
        """New execution settings for a run that has begun. Its recipe stands."""
        if self.flags.in_backward:
            stands = RecipeFlags(batch_size=recipe.batch_size, clip=recipe.clip)
            check_together(stands, self.flags, self.machine.nproc)
        fitter = self._fitter(spec, Speed(self.machine.hardware), seconds_left)
        return self._fitted(fitter, recipe, frozenset())

    def require_fit(self, plan: Plan, begun: bool = False) -> None:
        if not plan.fits:
            raise UserError(self.shortfall(plan, begun))

    def shortfall(self, plan: Plan, begun: bool = False) -> str:
        return shortfall(self._fitter(plan.spec, Speed(self.machine.hardware), 0), plan, begun)

    @property
    def _seconds(self) -> float:
        budget = 60 * (self.recipe.minutes or DEFAULT_MINUTES)
        return max(0.1 * budget, (1 - OVERHEAD) * budget - self.spent_seconds)

    def _given(self) -> dict[str, Any]:
        implied = {"optimizer": "muon"} if self.recipe.muon_lr is not None else {}
        return implied | given_values(self.recipe)

    def _fitter(self, spec: ModelSpec, speed: Speed, seconds: float) -> Fitter:
        hardware = self.machine.hardware
        worth = hardware.can_compile and seconds >= policy.seconds_to_repay_compiling(hardware)
        return Fitter(spec, self.flags, self.machine, speed, worth)

    def _measured(self, fitter: Fitter, draft: Recipe) -> Speed:
        hardware, seconds = self.machine.hardware, self.measuring_seconds
        if seconds is None:
            seconds = min(2.0, self._seconds / 300) if draft.minutes else 0
        plan = fitter.fit(draft, SAVERS - self._given().keys())
        if not seconds or hardware.rated_flops:
            return Speed(hardware)
        return measure(plan.spec, plan.recipe, plan.execution, hardware, seconds)

    def _drafted(self, spec: ModelSpec, speed: Speed, data_tokens: int | None) -> tuple[Fitter, Recipe]:
        """The recipe without its rates: how long, and in what batches."""
        given = self._given()
        length: dict[str, Any] = {} if "steps" in given else {"minutes": DEFAULT_MINUTES}
        draft = dataclasses.replace(Recipe(1, spec.context, **length), **given)
        fitter = self._fitter(spec, speed, self._seconds if draft.minutes else 0)
        if "batch_size" not in given:
            draft = dataclasses.replace(draft, batch_size=self._batch_size(fitter, draft, data_tokens))
        if draft.steps:
            fitter = self._fitter(spec, speed, draft.steps * sum(self._costs(fitter, draft)))
        return fitter, draft

    def _costs(self, fitter: Fitter, recipe: Recipe) -> tuple[float, float]:
        """Seconds for a step's passes and for its update, memory aside."""
        rows = max(1, policy.micro_batch_tokens(self.machine.hardware) // recipe.context)
        execution = dataclasses.replace(fitter.plain(rows), compile=fitter.worth_compiling)
        arguments = (fitter.spec, recipe, execution)
        return fitter.speed.passes_seconds(*arguments), fitter.speed.update_seconds(*arguments)

    def _batch_size(self, fitter: Fitter, draft: Recipe, data_tokens: int | None) -> int:
        nproc, large = self.machine.nproc, dataclasses.replace(draft, batch_size=256 * self.machine.nproc)
        passes, update = self._costs(fitter, large)
        per_token = passes / large.batch_tokens
        # A batch must be large enough to keep the device busy, and to outweigh the update.
        overhead = sum(self._costs(fitter, dataclasses.replace(draft, batch_size=nproc)))
        overhead = max(update, overhead - per_token * nproc * draft.context)
        efficient = overhead * (1 / LARGEST_UPDATE_SHARE - 1) / per_token
        if draft.steps:
            tokens = max(efficient, sizing.batch_tokens(sizing.tokens_wanted(fitter.spec)))
            tokens = min(tokens, LONGEST_AUTOMATIC_STEP / per_token)
        else:
            total = self._seconds / per_token
            tokens = max(sizing.batch_tokens(total), min(efficient, total / 200))
        tokens = min(tokens, (data_tokens or math.inf) / 8)
        rows = max(1.0, tokens / draft.context / nproc)
        return nproc * max(self.flags.micro_batch or 1, 2 ** round(math.log2(rows)))

    def _sized(
        self, shape: Shape, vocab_size: int, speed: Speed, data_tokens: int | None
    ) -> tuple[Fitter, Recipe]:
        chosen = None
        for spec in sizing.candidates(shape, vocab_size):
            if data_tokens and not shape.context:
                spec = dataclasses.replace(
                    shape, context=max(2, min(spec.context, data_tokens // 8))
                ).resolve(vocab_size, spec)
            fitter, draft = self._drafted(spec, speed, data_tokens)
            plan = fitter.fit(draft)
            enough = self._steps(plan) * draft.batch_tokens >= sizing.tokens_wanted(spec)
            supported = data_tokens is None or sizing.text_supports(spec, data_tokens)
            if chosen and not (enough and supported and (plan.fits or self.lower)):
                break
            if (
                chosen
                and not plan.fits
                and not dataclasses.replace(fitter, flags=freed(self.flags)).fit(draft).fits
            ):
                break
            chosen = fitter, draft
        assert chosen is not None
        return chosen

    def _steps(self, plan: Plan) -> int:
        return plan.recipe.steps or max(1, int(self._seconds / plan.step_seconds))

    def _fitted(self, fitter: Fitter, draft: Recipe, changeable: frozenset[str]) -> Plan:
        # Settings that were only defaults give way before those that were asked for, unless `lower`.
        plan, lowered = fitter.fit(draft, changeable if not self.lower else changeable & {"clip"}), {}
        if self.lower and not plan.fits:
            if fitter.flags != freed(fitter.flags):
                lowered = {"memory_limit": "the execution flags given do not fit, so they are lowered"}
            compile = fitter.flags.compile
            fitter = dataclasses.replace(
                fitter, flags=dataclasses.replace(freed(fitter.flags), compile=compile and None)
            )
            plan = fitter.fit(draft, changeable)
        return dataclasses.replace(plan, reasons=lowered | execution_reasons(fitter, draft, plan))

    def _finished(
        self, fitter: Fitter, draft: Recipe, rates: Callable[[Recipe, int], dict[str, float]]
    ) -> Plan:
        given = self._given()
        # A rate that was given belongs to the optimizer it was given for.
        changeable = SAVERS - given.keys() - ({"optimizer"} if "lr" in given else set())
        plan = self._fitted(fitter, draft, changeable)
        for _ in range(2):  # Dropout costs memory, which may change the settings that the rates follow.
            numbers: dict[str, Any] = rates(plan.recipe, self._steps(plan))
            if "lr" in given:
                numbers["embedding_lr"] *= given["lr"] / numbers["lr"]
            numbers = {
                name: type(value)(f"{value:.3g}") if isinstance(value, float) else value
                for name, value in numbers.items()
            }
            draft = dataclasses.replace(draft, **numbers | given)
            plan = self._fitted(fitter, draft, changeable)
        return dataclasses.replace(plan, steps=self._steps(plan))
