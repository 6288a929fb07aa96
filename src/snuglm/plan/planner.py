"""From the flags given to a whole plan: model, recipe and execution."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from snuglm.config.adapter import USUAL_RANKS, AdapterFlags
from snuglm.config.execution import ExecutionFlags
from snuglm.config.jobs import DEFAULT_MINUTES
from snuglm.config.recipe import Recipe, RecipeFlags
from snuglm.config.rules import check_together
from snuglm.config.settings import flag, given_values
from snuglm.config.shape import Shape
from snuglm.config.spec import ModelSpec
from snuglm.core.errors import UserError
from snuglm.core.units import format_count, format_size
from snuglm.optim.schedule import pieces
from snuglm.plan import batching, pretraining, sizing
from snuglm.plan.advice import execution_reasons, shortfall, without_memory_flags
from snuglm.plan.fitting import SAVERS, Fitter, Machine, Plan
from snuglm.plan.measuring import measure
from snuglm.plan.sizing import BaseTraits
from snuglm.plan.speed import SpeedModel
from snuglm.runtime import policy

# Of a time budget, what validation, saving and the ending take.
OVERHEAD = 0.04
# A run shorter than this is not kept waiting for a measurement that only predicts its speed.
SECONDS_WORTH_MEASURING = 0.3

Rates = Callable[[Recipe, int], dict[str, Any]]


@dataclass(frozen=True)
class Planner:
    """Only a time budget lets a measurement change the plan, so a run by steps can be repeated exactly."""

    recipe: RecipeFlags
    flags: ExecutionFlags
    machine: Machine
    spent_seconds: float = 0.0  # Of a time budget, outside training.
    flags_give_way: bool = False  # Whether execution flags that cannot fit give way.
    measuring_seconds: float | None = None  # None: as long as the run's length repays.
    stored_dtype: str = "fp32"  # Of the weights that the run begins from.
    mostly_shared: bool = False  # Whether the examples are mostly a beginning that they share.
    usual_share: float = 1.0  # Of the longest example's tokens, what the mean one has.
    likely_examples: float = math.inf  # After so many the run is likely to end, though it has steps left.

    def __post_init__(self) -> None:
        check_together(self.recipe, self.flags, self.machine.nproc)
        sharded = self.flags.shard or self.flags.in_backward
        if sharded and self.machine.nproc > 1 and not self.machine.hardware.collectives:
            raise UserError(
                "On several GPUs, --shard and --in-backward need NCCL, which this PyTorch lacks. "
                "Drop them, or use --nproc 1."
            )

    def pretraining(
        self, shape: Shape, vocab_size: int, data_tokens: int | None = None, base: BaseTraits | None = None
    ) -> Plan:
        self._check(base.spec if base else None, has_adapter=False)

        def drafted(speed: SpeedModel) -> tuple[Fitter, Recipe]:
            if base or shape.sets_size:
                spec = shape.resolve(vocab_size, base.spec if base else None)
                return self._drafted(spec, speed, data_tokens, continued=base is not None)
            return self._sized(shape, vocab_size, speed, data_tokens)

        def rates(recipe: Recipe, steps: int) -> dict[str, Any]:
            tokens = steps * recipe.batch_tokens
            epochs = tokens / (data_tokens or math.inf)
            priors = pretraining.priors(fitter.spec, recipe, tokens, self.recipe.priors, base is not None)
            numbers = sizing.pretraining_rates(
                fitter.spec, replace(recipe, priors=priors), steps, epochs, base
            )
            return numbers | {"priors": priors}

        fitter, draft = drafted(self._nominal)
        speed = self._measured(fitter, draft)
        if draft.minutes:
            fitter, draft = drafted(speed)
        plan = self._finished(fitter, draft, rates, speed)
        if plan.recipe.priors:
            plan = replace(plan, spec=replace(plan.spec, rope_theta=pretraining.PRIORS_ROPE_THETA))
        shortened = self.recipe.context_warmup is None and not base and self._gains_from_short_sequences(plan)
        if shortened:
            plan = replace(plan, recipe=replace(plan.recipe, context_warmup=sizing.CONTEXT_WARMUP))
        tokens = plan.steps * plan.recipe.batch_tokens
        seen = f"about {format_count(tokens)} tokens"
        seen += f" ({tokens / data_tokens:,.2f} epochs)" if data_tokens else ""
        reasons = {}
        if not (base or shape.sets_size):
            reasons["size"] = f"the best guess for {seen}"
        if self.recipe.batch_size is None:
            reasons["batch_size"] = f"{plan.recipe.batch_size}, for about {plan.steps:,} steps"
        if self.recipe.priors is None and plan.recipe.priors:
            reasons["priors"] = "on: the model starts from token counts, and able to copy from its context"
        if self.recipe.negatives is None and plan.recipe.negatives:
            reasons["negatives"] = f"{plan.recipe.negatives:,}, since scoring every token is much of the work"
        if plan.recipe.draws_errors:
            reasons["draws_errors"] = (
                "on where the fused kernels run: faster, and right on average; --negatives 0 is exact"
            )
        if shortened:
            reasons["context_warmup"] = f"{sizing.CONTEXT_WARMUP}: short sequences first suit a small batch"
        if self.recipe.dropout is None and plan.recipe.dropout:
            reasons["dropout"] = f"{plan.recipe.dropout:g}, with more weight decay, since the text repeats"
        return replace(plan, reasons=reasons | plan.reasons)

    def _gains_from_short_sequences(self, plan: Plan) -> bool:
        """Not where steps and batch were both spelled out, nor where each length would compile anew.

        Nor with priors: in a short sequence there is little to copy, and the circuit withers.
        """
        spelled_out = self.recipe.steps and self.recipe.batch_size
        small = (
            plan.recipe.batch_size <= sizing.SMALL_BATCH
            and pieces(replace(plan.recipe, context_warmup=1), 0) > 1
        )
        return small and not (spelled_out or plan.execution.compile or plan.recipe.priors)

    def tuning(
        self,
        base: BaseTraits,
        examples: int,
        longest: int,
        epochs: float | None,
        adapter: AdapterFlags,
        tokens: tuple[int, ...] = (),
        full: bool | None = None,
        fixed: Mapping[str, Any] | None = None,
    ) -> Plan:
        """The recipe's context is the longest conversation, which is what must fit.

        `tokens` are learned beside an adapter, if there is one. `full` is whether every weight is trained;
        left open, it is if that fits. `fixed` has a method's own fields of the recipe.
        """
        self._check(base.spec, has_adapter=not full)
        batch_size = self.recipe.batch_size or batching.conversations_per_step(examples)
        steps = None if self.recipe.minutes else batching.tuning_steps(examples, batch_size, epochs)
        fitter = self._fitter(base.spec, self._nominal, 0)
        plain = replace(Recipe(batch_size, longest, steps, optimizer="adamw"), **self._given(), **fixed or {})
        wanted = full is False or self.flags.offload not in (None, "none")
        drafts = [
            replace(plain, **values, lora_token_ids=tokens if values else ())
            for values in ([{}] if full else adapter.choices(wanted))
        ]
        fitting = (each for each in drafts if self._fitted(fitter, each, self._changeable()).fits_device)
        draft = next(fitting, drafts[-1])

        def rates(recipe: Recipe, count: int) -> dict[str, Any]:
            return sizing.tuning_rates(base, recipe, count)

        plan = self._finished(fitter, draft, rates, self._measured(fitter, draft))
        if plan.recipe.batch_size != batch_size and not (self.recipe.steps or self.recipe.minutes):
            steps = batching.tuning_steps(examples, plan.recipe.batch_size, epochs)
            plan = replace(plan, recipe=replace(plan.recipe, steps=steps), steps=steps)
        reasons = {}
        if draft.adapter and not adapter.lora_rank:
            limit = format_size(plan.limit)
            why = f"the most that fits in {limit}" if draft.lora_rank < USUAL_RANKS[0] else "the usual rank"
            if not plan.fits_device:
                why = "the least that is tried"
            elif not drafts[0].adapter:
                why += f"; only adapters are trained, since training every weight does not fit in {limit}"
            reasons["lora_rank"] = f"{draft.lora_rank}: {why}"
        if self.recipe.batch_size is None:
            reasons["batch_size"] = f"{plan.recipe.batch_size}, to suit {examples:,} conversations"
        if not (epochs or self.recipe.steps or self.recipe.minutes):
            passes = plan.steps * plan.recipe.batch_size / examples
            reasons["epochs"] = f"{passes:.2g}, to suit {examples:,} conversations"
        return replace(plan, reasons=reasons | plan.reasons)

    def resumed(self, spec: ModelSpec, recipe: Recipe, steps_left: int) -> Plan:
        """New execution settings for a run that has begun. Its recipe stands."""
        check_together(
            RecipeFlags(batch_size=recipe.batch_size, clip=recipe.clip), self.flags, self.machine.nproc
        )
        self._check(spec, has_adapter=bool(recipe.adapter))
        seconds = steps_left * sum(batching.costs(self._fitter(spec, self._nominal, 0), recipe))
        return self._fitted(self._fitter(spec, self._nominal, seconds), recipe, frozenset())

    def require_fit(self, plan: Plan, begun: bool = False) -> None:
        if not plan.fits:
            raise UserError(self.shortfall(plan, begun))

    def shortfall(self, plan: Plan, begun: bool = False) -> str:
        return shortfall(self._fitter(plan.spec, self._nominal, 0), plan, begun)

    def _check(self, spec: ModelSpec | None, has_adapter: bool) -> None:
        if self.flags.offload not in (None, "none") and not has_adapter:
            raise UserError(
                "--offload is for the frozen weights under an adapter, and this run trains every weight. "
                "Drop it."
            )
        if spec and spec.foreign:
            asked = {"compile": self.flags.compile, "dropout": self.recipe.dropout}
            asked |= {"negatives": self.recipe.negatives, "priors": self.recipe.priors}
            for name in (name for name, value in asked.items() if value):
                raise UserError(f"{flag(name)} is for Llama and Qwen models, not {spec.family}. Drop it.")

    @property
    def _nominal(self) -> SpeedModel:
        return SpeedModel(self.machine.hardware)

    @property
    def _seconds(self) -> float:
        budget = 60 * (self.recipe.minutes or DEFAULT_MINUTES)
        return max(0.1 * budget, (1 - OVERHEAD) * budget - self.spent_seconds)

    def _given(self) -> dict[str, Any]:
        implied = {"optimizer": "muon"} if self.recipe.muon_lr is not None else {}
        return implied | given_values(self.recipe)

    def _changeable(self) -> frozenset[str]:
        given = self._given()
        # A rate that was given belongs to the optimizer it was given for.
        return SAVERS - given.keys() - ({"optimizer"} if "lr" in given else set())

    def _entailed(self) -> frozenset[str]:
        """What --in-backward settles, fit or not: no clipping, and a batch of one --micro-batch."""
        if not self.flags.in_backward:
            return frozenset()
        return (
            frozenset({"clip", "batch_size"} if self.flags.micro_batch else {"clip"}) - self._given().keys()
        )

    def _fitter(self, spec: ModelSpec, speed: SpeedModel, seconds: float) -> Fitter:
        hardware = self.machine.hardware
        worth = hardware.can_compile and seconds >= policy.seconds_to_repay_compiling(hardware)
        compiles = worth and not spec.foreign
        rows = self.mostly_shared, self.usual_share
        return Fitter(spec, self.flags, self.machine, speed, compiles, self.stored_dtype, *rows)

    def _measured(self, fitter: Fitter, draft: Recipe) -> SpeedModel:
        hardware, seconds = self.machine.hardware, self.measuring_seconds
        plan = self._fitted(fitter, draft, self._changeable())
        if seconds is None:
            steps = min(self.steps_of(plan), self.likely_examples / plan.recipe.batch_size)
            length = steps * plan.step_seconds
            seconds = (
                min(2.0, max(0.3, length / 200)) if draft.minutes or length > SECONDS_WORTH_MEASURING else 0
            )
        if not seconds or not plan.fits or hardware.rated_flops:
            return self._nominal
        return measure(plan.spec, plan.recipe, plan.execution, hardware, seconds, self.usual_share)

    def _drafted(
        self, spec: ModelSpec, speed: SpeedModel, data_tokens: int | None, continued: bool = False
    ) -> tuple[Fitter, Recipe]:
        """The recipe without its rates: how long, and in what batches."""
        given = self._given()
        draft = replace(
            Recipe(1, spec.context, minutes=None if "steps" in given else DEFAULT_MINUTES), **given
        )
        fitter = self._fitter(spec, speed, self._seconds if draft.minutes else 0)
        if "batch_size" not in given:
            rows = batching.sequences_per_step(fitter, draft, self._seconds, data_tokens)
            draft = replace(draft, batch_size=rows)
        if "negatives" not in given and not continued:
            draft = replace(draft, negatives=pretraining.negatives(spec, draft))
        if given.get("negatives") != 0 and not continued and pretraining.draws_errors(spec, draft):
            can = policy.can_draw_errors(spec, fitter.plain(1).precision, self.machine.hardware)
            draft = replace(draft, draws_errors=can)
        if draft.steps:
            fitter = self._fitter(spec, speed, draft.steps * sum(batching.costs(fitter, draft)))
        return fitter, draft

    def _sized(
        self, shape: Shape, vocab_size: int, speed: SpeedModel, data_tokens: int | None
    ) -> tuple[Fitter, Recipe]:
        """The largest model that gets enough tokens, has enough text, and fits without harming its recipe."""
        chosen = None
        for spec in sizing.candidates(shape, vocab_size, data_tokens):
            fitter, draft = self._drafted(spec, speed, data_tokens)
            plan = self._fitted(fitter, draft, self._entailed())
            tokens = self.steps_of(plan) * plan.recipe.batch_tokens
            asked = self.recipe.priors
            priors = pretraining.priors(spec, plan.recipe, tokens, None, False) if asked is None else asked
            if chosen and not (plan.fits and sizing.suits(spec, tokens, data_tokens, priors)):
                break
            chosen = fitter, draft
        assert chosen is not None
        return chosen

    def steps_of(self, plan: Plan) -> int:
        return plan.recipe.steps or max(1, int(self._seconds / plan.step_seconds))

    def _fitted(self, fitter: Fitter, draft: Recipe, changeable: frozenset[str]) -> Plan:
        reasons = {}
        loose = replace(fitter, flags=without_memory_flags(fitter.flags))
        # Execution flags give way before the recipe does, since they do not change what is learned.
        harmless = changeable & ({"clip"} | self._entailed())
        if self.flags_give_way and loose != fitter and not fitter.fit(draft, harmless).fits:
            fitter, reasons = (
                loose,
                {"memory_limit": "the execution flags given do not fit, so they give way"},
            )
        plan = fitter.fit(draft, changeable)
        return replace(plan, reasons=reasons | execution_reasons(fitter, draft, plan))

    def _finished(self, fitter: Fitter, draft: Recipe, rates: Rates, speed: SpeedModel) -> Plan:
        given = self._given()

        def fitted(recipe: Recipe) -> Plan:
            plan = self._fitted(fitter, recipe, self._changeable())
            plan = replace(plan, step_seconds=speed.step_seconds(plan.spec, plan.recipe, plan.execution))
            plan = replace(plan, speed=speed)
            return replace(plan, steps=self.steps_of(plan))

        plan = fitted(draft)
        for _ in range(2):  # Dropout takes memory, which may change the settings that the rates follow.
            numbers = rates(plan.recipe, plan.steps)
            numbers["embedding_lr"] *= given.get("lr", numbers["lr"]) / numbers["lr"]
            rounded = {name: type(value)(float(f"{value:.3g}")) for name, value in numbers.items()}
            plan = fitted(replace(draft, **rounded | given))
        return plan
