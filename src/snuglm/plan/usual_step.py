"""The time of a tuning step on the rows as they are. A plan is made for a batch of the longest."""

import math
from collections.abc import Sequence
from dataclasses import replace

from snuglm.data.batches import Example
from snuglm.engine.microbatch import PassLimits, computed_tokens
from snuglm.plan.fitting import Plan
from snuglm.plan.speed import SpeedModel
from snuglm.runtime import policy
from snuglm.runtime.hardware import Hardware


def at_usual_speed(plan: Plan, batches: Sequence[Sequence[Example]], hardware: Hardware) -> Plan:
    """The plan with the tokens a second of these batches, where rows may share tokens and few are targets."""
    spec, recipe, execution = plan.spec, plan.recipe, plan.execution
    kernels = policy.kernels(hardware, execution.precision, spec.vocab_size)
    shared_cost = None if spec.foreign or recipe.dropout else kernels.shared_cost
    limits = PassLimits(execution.micro_batch, recipe.context, shared_cost=shared_cost)
    examples = [example for batch in batches for example in batch]
    computed = sum(computed_tokens(batch, limits) for batch in batches)
    length = math.ceil(computed / len(examples))
    rows = min(recipe.batch_size, execution.micro_batch * recipe.context // length)
    usual = SpeedModel(hardware, targets=sum(example.targets for example in examples) / computed)
    seconds = usual.step_seconds(
        spec, replace(recipe, context=length), replace(execution, micro_batch=max(1, rows))
    )
    seconds *= plan.step_seconds / SpeedModel(hardware).step_seconds(spec, recipe, execution)
    mean_length = sum(len(example.tokens) - 1 for example in examples) / len(examples)
    return replace(plan, step_seconds=seconds * recipe.context / mean_length)
