import dataclasses

import pytest

from snuglm.config.execution import ExecutionFlags
from snuglm.config.recipe import RecipeFlags
from snuglm.config.shape import Shape
from snuglm.core.errors import UserError
from snuglm.plan.fitting import Machine
from snuglm.plan.planner import Planner
from snuglm.runtime.cards import named


def planned(nproc, collectives=True, **flags):
    hardware = dataclasses.replace(named("T4", nproc), indices=(0, 1), collectives=collectives)
    planner = Planner(
        RecipeFlags(steps=10, optimizer="adamw"), ExecutionFlags(**flags), Machine(hardware, nproc, nproc)
    )
    return planner.pretraining(Shape(preset="1.5b"), 8192)


def test_nothing_is_sharded_without_nccl():
    assert planned(2).execution.shard and not planned(2, collectives=False).execution.shard
    with pytest.raises(UserError, match="NCCL"):
        planned(2, collectives=False, shard=True)


def test_a_gpu_that_is_left_out_is_named_with_the_reason():
    assert "1 of 2 GPUs: the others are unlike" in planned(1).reasons["nproc"]
    assert "no NCCL" in planned(1, collectives=False).reasons["nproc"]
    assert "nproc" not in planned(2).reasons
