"""Whatever the flags, the planner gives a plan that honours them, or a refusal that names one."""

import json
import random

import pytest
from support import snug

from snuglm.config.adapter import AdapterFlags
from snuglm.config.execution import ExecutionFlags
from snuglm.config.recipe import RecipeFlags
from snuglm.config.rules import in_backward_conflict
from snuglm.config.shape import Shape
from snuglm.core.errors import UserError
from snuglm.plan.fitting import Machine
from snuglm.plan.planner import Planner
from snuglm.plan.sizing import BaseTraits
from snuglm.runtime.cards import named

CHOICES = [
    ["--gpus 2", "--gpus 3", "--nproc 2"],
    ["--preset 5m", "--preset 1.5b", "--layers 2 --width 64"],
    ["--steps 1", "--steps 5000", "--minutes 0.01"],
    ["--context 16", "--context 8192"],
    ["--batch-size 1", "--batch-size 5", "--batch-size 64"],
    ["--micro-batch 1", "--micro-batch 2", "--micro-batch 100"],
    ["--in-backward", "--in-backward", "--no-in-backward"],
    ["--shard", "--no-shard"],
    ["--clip 0", "--clip 0.5"],
    ["--grad-checkpoint", "--no-grad-checkpoint", "--recompute-layers 1", "--recompute-layers 99"],
    ["--compile", "--no-compile"],
    ["--optimizer adamw", "--optimizer lion", "--lr 0", "--muon-lr 0.01"],
    ["--weights-dtype bf16", "--precision fp32", "--precision bf16"],
    ["--memory-limit 1", "--memory-limit 1GiB", "--memory-limit 3GiB"],
    ["--priors", "--negatives 100", "--dropout 0.1", "--context-warmup 1"],
]


def check(flags):
    outcome = snug("plan", *flags.split(), "--json")
    if outcome.code:
        assert outcome.code == 2 and "--" in outcome.err, f"{flags}: {outcome.err}"
        return None
    plan = json.loads(outcome.out)
    execution, recipe = plan["execution"], plan["recipe"]
    assert plan["fits"] == (plan["advice"] is None), flags
    if "--in-backward" in flags:
        assert execution["in_backward"], flags
    if execution["in_backward"]:
        settled = {name: execution[name] for name in ("micro_batch", "nproc", "shard")}
        assert not in_backward_conflict(clip=recipe["clip"], batch_size=recipe["batch_size"], **settled), (
            flags
        )
    return plan


def test_in_backward_takes_its_batch_from_the_micro_batch():
    plan = check("--in-backward --micro-batch 2 --gpu T4")
    assert plan["fits"] and plan["recipe"]["batch_size"] == plan["execution"]["micro_batch"] == 2
    assert "to fit" not in plan["reasons"]["batch_size"]


@pytest.mark.parametrize("always", ["", "--in-backward --micro-batch 2"])
def test_any_flags_give_a_plan_or_a_refusal(always):
    pick = random.Random(0)
    for _ in range(20):
        flags = [pick.choice(group) for group in CHOICES if pick.random() < 0.45]
        check(" ".join(["--gpu", pick.choice(["T4", "M2", "H100"]), *flags, always]))


@pytest.mark.parametrize("lower", [False, True])
def test_tuning_and_resuming_too(lower):
    pick, spec = random.Random(0), Shape(layers=2, width=64).resolve(512)
    begun = Planner(RecipeFlags(steps=9, batch_size=6, clip=0), ExecutionFlags(), Machine(named("T4")))
    recipe = begun.pretraining(Shape(layers=2, width=64), 512).recipe
    planned = 0
    for _ in range(30):
        learned = RecipeFlags(
            batch_size=pick.choice([None, None, 1, 6]), clip=pick.choice([None, None, 0, 1])
        )
        flags = ExecutionFlags(
            in_backward=pick.choice([True, True, None]),
            micro_batch=pick.choice([None, 1, 2, 50]),
            shard=pick.choice([None, None, True, False]),
            memory_limit=pick.choice([None, None, 2**30]),
        )
        nproc = pick.choice([1, 2])
        try:
            planner = Planner(learned, flags, Machine(named("T4", nproc), nproc, nproc), flags_give_way=lower)
            plans = [
                planner.tuning(
                    BaseTraits(spec, True, 1.0),
                    pick.choice([3, 5000]),
                    64,
                    None,
                    AdapterFlags(pick.choice([None, 4])),
                ),
                planner.resumed(spec, recipe, 5),
            ]
        except UserError as error:
            assert "--in-backward" in str(error)
            continue
        planned += 1
        assert all(plan.fits or "fit" in planner.shortfall(plan) for plan in plans)
        assert all(plan.execution.in_backward for plan in plans) or not flags.in_backward
    assert planned > 7
