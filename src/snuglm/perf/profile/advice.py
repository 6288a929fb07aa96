"""Advice that follows from a profile's figures. Each piece gives its figure and names a flag."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from snuglm.core.units import format_size
from snuglm.plan.fitting import HEADROOM, Plan
from snuglm.plan.memory import predict
from snuglm.runtime import policy
from snuglm.runtime.hardware import Hardware


@dataclass(frozen=True)
class Figures:
    plan: Plan
    hardware: Hardware
    phase_ms: Mapping[str, float]
    memory: Mapping[str, int]  # By kind.
    operator_ms: Mapping[str, float]  # Of the whole step; empty if they were not timed.

    @property
    def step_ms(self) -> float:
        return sum(self.phase_ms.values())

    def fits(self, **changes: Any) -> bool:
        plan = self.plan
        execution = dataclasses.replace(plan.execution, **changes)
        return predict(plan.spec, plan.recipe, execution, self.hardware).peak <= plan.limit * (1 - HEADROOM)


def advise(figures: Figures) -> list[str]:
    """For speed first, then one piece for memory."""
    rules = (_precision, _optimizer, _spare_memory, _operators, _vocabulary, _largest_memory)
    return [piece for rule in rules for piece in rule(figures)]


def _precision(figures: Figures) -> Iterator[str]:
    hardware, execution = figures.hardware, figures.plan.execution
    best = policy.precision(hardware)[0]
    used = {"--precision": execution.precision}
    if figures.plan.recipe.optimizer == "muon":
        used["--muon-precision"] = execution.muon_precision
    for flag, precision in used.items():
        if precision not in hardware.native:
            yield f"This device only emulates {precision}, which is slow. Use {flag} {best}."
        elif precision == "fp32" != best:
            yield f"This device runs {best} natively, and faster than fp32. Use {flag} {best}."


def _optimizer(figures: Figures) -> Iterator[str]:
    recipe, update = figures.plan.recipe, figures.phase_ms["optimizer"]
    share = update / figures.step_ms
    if share > 0.25:
        # The update costs the same at any batch size.
        batch = recipe.batch_size * 2 ** math.ceil(math.log2(4 * share / (1 - share)))
        remedy = f"--batch-size {batch} would bring it under 20%"
        if recipe.optimizer == "muon":
            remedy += "; --optimizer adamw is cheaper per step, but learns less from each"
        yield f"The optimizer takes {share:.0%} of the step. {remedy}."


def _spare_memory(figures: Figures) -> Iterator[str]:
    plan = figures.plan
    execution, batch_size, limit = plan.execution, plan.recipe.batch_size, format_size(plan.limit)
    if execution.recompute_layers and figures.fits(recompute_layers=0):
        repeated = figures.phase_ms["forward"] * execution.recompute_layers / plan.spec.layers
        yield (
            f"Recomputing costs up to {repeated / figures.step_ms:.0%} of the step, which would fit in "
            f"{limit} without it. Use --no-grad-checkpoint."
        )
    useful = policy.pass_tokens(plan.spec, figures.hardware) // plan.recipe.context
    larger = range(min(useful, math.ceil(batch_size / execution.nproc)), 2 * execution.micro_batch - 1, -1)
    if rows := next((rows for rows in larger if figures.fits(micro_batch=rows)), None):
        yield (
            f"The batch takes {execution.accumulation(batch_size)} passes, and fewer would fit in {limit}. "
            f"Use --micro-batch {rows}."
        )
    if execution.shard and not execution.in_backward and figures.fits(shard=False):
        yield f"Every pass gathers the shards, and a whole copy would fit in {limit}. Use --no-shard."


def _operators(figures: Figures) -> Iterator[str]:
    plan, hardware, busy = figures.plan, figures.hardware, sum(figures.operator_ms.values())
    if not busy:
        return

    def share(*marks: str) -> float:
        return sum(ms for name, ms in figures.operator_ms.items() if any(m in name for m in marks)) / busy

    attention, products = share("attention"), share("::mm", "::addmm", "::bmm", "::baddbmm")
    exchange = share("c10d::", "nccl", "record_param_comms")
    compilable = hardware.can_compile and not plan.execution.compile
    if attention > 0.3:
        windows = "" if plan.spec.window or plan.spec.layers == 1 else "--window-pattern SSSL or "
        yield (
            f"Attention takes {attention:.0%} of the operators' time. "
            f"Use {windows}--context {plan.recipe.context // 2}, if the text allows."
        )
    if exchange > 0.25:
        yield (
            f"Exchanges between devices take {exchange:.0%} of the operators' time. "
            "A larger --batch-size and --micro-batch do more work for each."
        )
    if not hardware.is_cpu and busy < 0.7 * figures.step_ms:
        yield (
            f"The GPU waits for the host for {1 - busy / figures.step_ms:.0%} of the step. "
            f"Use {'--compile or ' if compilable else ''}a larger --batch-size and --micro-batch."
        )
    elif compilable and (rest := 1 - products - attention - exchange) > 0.3:
        yield (
            f"Operators other than products and attention take {rest:.0%} of the time. "
            "--compile fuses many of them, which repays its start-up in a long run."
        )


def _vocabulary(figures: Figures) -> Iterator[str]:
    spec = figures.plan.spec
    share = 6 * spec.vocab_size * spec.width / spec.flops_per_token(figures.plan.recipe.context)
    if share > 0.5:
        yield (
            f"The output head does {share:.0%} of the arithmetic. A model this small is better served by "
            f"--vocab-size {spec.vocab_size // 4} when preparing the data."
        )


def _largest_memory(figures: Figures) -> Iterator[str]:
    plan = figures.plan
    recipe, execution = plan.recipe, plan.execution
    rows = execution.rows(recipe.batch_size)
    shard = {"--shard": execution.nproc > 1 and not execution.shard}
    halve = {"--weights-dtype bf16": recipe.weights_dtype != "bf16"}
    options = {
        "activations": {
            f"--micro-batch {rows // 2}": rows > 1 and not execution.in_backward,
            f"--batch-size {recipe.batch_size // 2}": rows > 1 and execution.in_backward,
            "--grad-checkpoint": execution.recompute_layers < plan.spec.layers,
        },
        "optimizer": shard | halve | {"--optimizer lion": recipe.optimizer != "lion"},
        "gradients": shard | {"--in-backward": not execution.in_backward} | halve,
        "weights": shard | halve,
    }
    kind = max(options, key=lambda kind: figures.memory[kind])
    flags = " or ".join(flag for flag, applies in options[kind].items() if applies)
    name = "optimizer state" if kind == "optimizer" else kind
    yield (
        f"The largest kind of memory is {name}, at {format_size(figures.memory[kind])}. "
        f"If memory is short, use {flags or 'a smaller --preset, --depth or --context'}."
    )
