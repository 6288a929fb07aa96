"""The time of a tuning step on the rows as they are. A plan is made for a batch of the longest."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from snuglm.data.batches import Example
from snuglm.engine.microbatch import MicroBatch, PassLimits, split_among_lanes, split_batch, target_cost
from snuglm.plan.fitting import Plan
from snuglm.plan.speed import SpeedModel
from snuglm.runtime import policy
from snuglm.runtime.group import Group
from snuglm.runtime.hardware import Hardware


def _tokens(passes: Sequence[MicroBatch]) -> int:
    return sum(each.tokens.numel() for each in passes)


def _work(batch: Sequence[Example], limits: PassLimits, lanes: int) -> int:
    """In tokens. A step waits for its fullest lane."""
    shares = split_among_lanes(batch, limits, lanes) if lanes > 1 else []
    fullest = max(map(_tokens, shares), default=0)
    return lanes * fullest or _tokens(split_batch(batch, limits, Group(), torch.device("cpu")))


def at_usual_speed(
    plan: Plan, batches: Sequence[Sequence[Example]], count: int, passes: float, hardware: Hardware
) -> Plan:
    """The plan with the tokens a second of these batches, where rows may share tokens and few are targets.

    There are `count` examples, with those that are held out. The run takes at most `passes` over them.
    """
    spec, recipe, execution = plan.spec, plan.recipe, plan.execution
    kernels = policy.kernels(hardware, execution.precision, spec.vocab_size)
    shared_cost = policy.shared_cost(spec, recipe, execution, hardware)
    limits = PassLimits(execution.micro_batch, recipe.context, shared_cost=shared_cost)
    limits = replace(limits, target_cost=target_cost(spec), pass_cost=kernels.pass_cost)
    examples = [example for batch in batches for example in batch]
    lanes = policy.lanes(spec, recipe, execution, hardware)
    computed = sum(_work(batch, limits, lanes) for batch in batches)
    length = math.ceil(computed / len(examples))
    rows = min(recipe.batch_size, execution.micro_batch * recipe.context // length)
    # The longest rows decide whether there is room for graphs.
    hardware = replace(hardware, graphs=bool(policy.replayed_tokens(spec, recipe, execution, hardware)))
    longest = SpeedModel(hardware, launches=plan.launches)
    usual = replace(longest, targets=sum(example.targets for example in examples) / computed)
    how = replace(recipe, context=length), replace(execution, micro_batch=max(1, rows))
    seconds = usual.step_seconds(spec, *how)
    if recipe.lora_layers and (room := policy.trunk_tokens(spec, recipe, execution, hardware)):
        passes = min(passes, plan.steps * recipe.batch_size / count)
        again = min(1, room / (count * length)) * max(0, 1 - 1 / passes)
        seconds -= again * (seconds - usual.step_seconds(replace(spec, layers=recipe.lora_layers), *how))
    seconds *= plan.step_seconds / longest.step_seconds(spec, recipe, execution)
    mean_length = sum(len(example.tokens) - 1 for example in examples) / len(examples)
    return replace(plan, step_seconds=seconds * recipe.context / mean_length)
