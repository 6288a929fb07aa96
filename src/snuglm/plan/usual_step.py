"""A tuning step on the rows as they are. Its settings must also fit a batch of the longest."""

import itertools
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import replace

from snuglm.config.execution import Execution
from snuglm.config.recipe import Recipe
from snuglm.config.spec import ModelSpec
from snuglm.data.batches import Example
from snuglm.engine.dealer import Deal, Dealer
from snuglm.engine.microbatch import PassLimits, keys_cost, target_cost
from snuglm.model.replayed import padded_tokens
from snuglm.plan.fitting import Plan
from snuglm.plan.memory import Load
from snuglm.plan.speed import NEW_KERNEL_SECONDS, SpeedModel
from snuglm.runtime import policy
from snuglm.runtime.hardware import Hardware

# One for each shape of product: three dozen in the blocks, and a dozen for the targets.
KERNELS_OF_A_PASS = 48


def _dealer(
    spec: ModelSpec,
    recipe: Recipe,
    execution: Execution,
    hardware: Hardware,
    together: int = 1,
) -> Dealer:
    lanes = policy.lanes(spec, recipe, execution, hardware)
    limits = PassLimits(
        execution.micro_batch,
        recipe.context,
        packs=spec.packs,
        one_pass=execution.in_backward,
        together=together,
        shared_cost=policy.shared_cost(spec, recipe, execution, hardware),
        target_cost=target_cost(spec),
        pass_cost=policy.pass_cost(spec, execution.precision, hardware),
        keys_cost=keys_cost(spec, execution.precision),
    )
    return Dealer(limits, lanes, policy.prefix_cost(spec, recipe, execution, hardware))


def loads(
    batches: Iterable[Sequence[Example]],
    spec: ModelSpec,
    recipe: Recipe,
    execution: Execution,
    hardware: Hardware,
    together: int = 1,
) -> list[Load]:
    """Of each batch, on one device. None is known where examples may be padded."""
    dealer = _dealer(spec, recipe, execution, hardware, together)
    if dealer.limits.shared_cost is None or execution.nproc > 1:
        return []
    return [
        Load(dealer.held(deal), len(deal.lanes), max(map(len, deal.lanes)), dealer.held_later(deal))
        for deal in map(dealer.deal, batches)
    ]


def _reach(deal: Deal) -> int:
    """The length of a row whose tokens see as many keys on average. Shared ones are seen too."""
    parts = [*deal.parts, deal.prefix] if deal.prefix else deal.parts
    branches = [branch for part in parts for branch in part.tree()]
    return sum(own * (2 * len(path) - own) for path, own in branches) // sum(own for _, own in branches)


def _computed(deal: Deal, prefix_cost: float) -> float:
    """A step waits for its fullest lane."""
    fullest = max(sum(part.tokens.numel() for part in lane) for lane in deal.lanes)
    return len(deal.lanes) * fullest + (deal.cached + prefix_cost if deal.prefix else 0)


def _new_kernels(dealt: Sequence[Deal], execution: Execution, hardware: Hardware) -> float:
    """The seconds in which a CPU builds a batch's kernels in bf16, since it keeps those of few lengths."""
    if not hardware.is_cpu or execution.precision == "fp32":
        return 0.0
    sizes = [part.tokens.numel() for deal in dealt for part in deal.lanes[0]]
    changes = sum(one != other for one, other in itertools.pairwise(sizes))
    return KERNELS_OF_A_PASS * NEW_KERNEL_SECONDS * changes / len(dealt)


def _padded(plan: Plan, dealt: Iterable[Deal], usual_share: float, hardware: Hardware) -> int:
    """The tokens of every replayed pass once these batches have come, or 0 if none is replayed."""
    step = plan.spec, plan.recipe, plan.execution, hardware
    if not (most := policy.usually_replayed(policy.replayed_tokens(*step), plan.recipe, usual_share)):
        return 0
    sizes = (part.tokens.numel() for deal in dealt for part in deal.parts)
    return padded_tokens(max((size for size in sizes if size <= most), default=0))


def at_usual_speed(
    plan: Plan,
    batches: Sequence[Sequence[Example]],
    count: int,
    passes: float,
    hardware: Hardware,
    heavy: Iterable[Sequence[Example]] = (),
    usual_share: float = 1.0,
) -> Plan:
    """The plan with the tokens a second of these batches, where rows may share tokens and few are targets.

    There are `count` examples, with those that are held out. The run takes at most `passes` over them.
    A CUDA graph pads each pass to the size that the `heavy` batches gave it.
    """
    spec, recipe, execution = plan.spec, plan.recipe, plan.execution
    examples = [example for batch in batches for example in batch]
    dealer = _dealer(spec, recipe, execution, hardware)
    dealt = list(map(dealer.deal, batches))
    computed = sum(_computed(deal, dealer.prefix_cost or 0) for deal in dealt)
    length = math.ceil(computed / len(examples))
    rows = min(recipe.batch_size, execution.micro_batch * recipe.context // length)
    # The longest rows decide whether there is room for graphs, and for keeping freed memory.
    hardware = replace(hardware, graphs=bool(policy.replayed_tokens(spec, recipe, execution, hardware)))
    targets = sum(example.targets for example in examples) / computed
    abreast = statistics.median(len(deal.lanes) for deal in dealt) > 1
    usual = replace(
        plan.speed or SpeedModel(hardware),
        hardware=replace(hardware, side_by_side=abreast),
        targets=targets,
        reach=statistics.median_low(map(_reach, dealt)),
        lean=not policy.keeps_freed_memory(spec, recipe, execution, hardware),
    )
    how = replace(recipe, context=length), replace(execution, micro_batch=max(1, rows))
    seen = itertools.chain(dealt, map(dealer.deal, heavy))
    padded = _padded(plan, seen, usual_share, hardware)
    fullest = (max(part.tokens.numel() for part in deal.parts) for deal in dealt)
    if padded and padded >= statistics.median_low(fullest):
        # Each pass counts as one row. A large batch was sampled in part.
        sampled = statistics.median_low(len(deal.parts) for deal in dealt)
        each = math.ceil(sampled * recipe.batch_size / len(batches[0]))
        how = replace(recipe, batch_size=each, context=padded), replace(execution, micro_batch=1)
        usual = replace(usual, targets=targets * length * recipe.batch_size / (each * padded), replayed=True)
    seconds = usual.step_seconds(spec, *how)
    if recipe.lora_layers and (room := policy.trunk_tokens(spec, recipe, execution, hardware)):
        passes = min(passes, plan.steps * recipe.batch_size / count)
        again = min(1, room / (count * length)) * max(0, 1 - 1 / passes)
        seconds -= again * (seconds - usual.step_seconds(replace(spec, layers=recipe.lora_layers), *how))
    if (spec.foreign and not recipe.adapter) or not policy.own_products(spec, execution.precision, hardware):
        seconds += _new_kernels(dealt, execution, hardware) * recipe.batch_size / len(batches[0])
    mean_length = sum(len(example.tokens) - 1 for example in examples) / len(examples)
    return replace(plan, step_seconds=seconds * recipe.context / mean_length)
