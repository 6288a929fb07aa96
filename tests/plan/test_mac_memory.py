"""A Mac's GPU gets only part of the memory, and `plan` says what it assumed."""

import dataclasses

import pytest
from support import snug

from snuglm.config.execution import ExecutionFlags
from snuglm.core.units import GIB
from snuglm.plan.fitting import Machine
from snuglm.runtime.cards import named


@pytest.mark.parametrize(
    ("flags", "total", "usable"),
    [
        ("--gpu M2", 8, 5.33),
        ("--gpu M2 --memory-limit 16GiB", 16, 10.67),
        ("--gpu M2 --memory-limit 8GiB", 8, 5.33),
        ("--gpu M2 --memory-limit 4GiB", 8, 4),
        ("--gpu T4", 15, 14.55),
        ("--gpu T4 --memory-limit 12GiB", 15, 12),
    ],
)
def test_plan_says_what_it_assumed(flags, total, usable):
    command = ["plan", "--preset", "5m", *flags.split()]
    plan = snug(*command, "--json").json
    assert (plan["total_memory_bytes"], round(plan["memory_limit_bytes"] / GIB, 2)) == (total * GIB, usable)
    assert f"{total:.2f} GiB assumed, {usable:.2f} GiB usable" in snug(*command).out


@pytest.mark.parametrize(("free", "limit", "usable"), [(4, 16, 10.67), (4, 9, 9), (12, 16, 12)])
def test_a_limit_does_not_give_a_real_macs_gpu_everything(free, limit, usable):
    mac = dataclasses.replace(named("M2"), memory=free * GIB, total_memory=16 * GIB, rated_flops=())
    assert round(Machine(mac).limit(ExecutionFlags(memory_limit=limit * GIB)) / GIB, 2) == usable
