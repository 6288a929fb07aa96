"""Passes that run side by side learn what one pass does, whichever lane is ahead."""

import dataclasses
import os
import random
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch
from engines import VOCABULARY, differing, engine, examples, state, steps

from snuglm.config.execution import Execution
from snuglm.config.recipe import Recipe
from snuglm.config.shape import Shape
from snuglm.data.batches import Example
from snuglm.engine.microbatch import PassLimits, split_among_lanes
from snuglm.engine.objectives import Objective
from snuglm.runtime import policy
from snuglm.runtime.hardware import Hardware
from snuglm.runtime.lanes import in_lanes

SETTINGS = [
    {"optimizer": "muon", "dropout": 0.1},
    {"optimizer": "adamw", "recompute_layers": 1},
    {"optimizer": "adamw", "lora_rank": 4},
]


def trained_in(lanes, batches, objective=None, **settings):
    trained = engine(batch_size=12, **settings)
    trained.lanes, trained.objective = lanes, objective or trained.objective
    assert len(trained.load(batches[0], 1).lanes) == (lanes if lanes > 1 else 0)
    return trained, steps(trained, batches)


def conversations(seed):
    draw = np.random.default_rng(seed)
    rows = [
        np.array([*[5] * 8 * (at % 2), *draw.integers(VOCABULARY, size=draw.integers(6, 9))])
        for at in range(12)
    ]
    return [Example(row, np.arange(len(row)) > 3) for row in rows]


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("lanes", [2, 3])
def test_losses_and_weights_are_those_of_one_lane(settings, lanes):
    batches = [examples(0, (17,) * 12), conversations(1), conversations(2)]
    (one, alone), (several, together) = (trained_in(count, batches, **settings) for count in (1, lanes))
    for ours, theirs in zip(together, alone, strict=True):
        torch.testing.assert_close(
            (ours.loss, ours.grad_norm), (theirs.loss, theirs.grad_norm), rtol=1e-4, atol=0
        )
    for name, wanted in state(one).items():
        assert (state(several)[name] - wanted).norm() <= 2e-3 * wanted.norm(), name
    assert several.loss(batches[0]) == pytest.approx(one.loss(batches[0]), rel=1e-4)
    for ours, theirs in zip(several.log_probs(batches[1]), one.log_probs(batches[1]), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-2)


def test_no_bit_depends_on_which_lane_is_ahead():
    class Dawdling(Objective):
        def loss(self, model, part):
            time.sleep(draw.random() / 100)
            return super().loss(model, part)

    draw, batches = random.Random(0), [examples(seed, (17,) * 12) for seed in range(3)]
    first, *others = (state(trained_in(3, batches, Dawdling())[0]) for _ in range(3))
    assert [differing(first, other) for other in others] == [[], []]


THREADS = """
import ctypes, sys, threading, torch
from snuglm.runtime.lanes import in_lanes

if sys.argv[1] == "hidden":
    ctypes.CDLL = lambda name: None
calls, real = [], torch.set_num_threads
torch.set_num_threads = lambda count: calls.append(count) or real(count)

def counts(_=None):
    lines = torch.__config__.parallel_info().splitlines()
    return {int(line.split()[-1]) for line in lines if "_threads() :" in line and "interop" not in line}

before, later = counts(), []
assert in_lanes(2, counts, range(2)) == [{1}, {1}]
(thread := threading.Thread(target=lambda: later.append(counts()))).start()
thread.join()
assert counts() == later[0] == before
print(bool(calls), max(before) > 1)
"""


@pytest.mark.parametrize("libraries", ["reached", "hidden"])
def test_lanes_leave_other_threads_as_they_were(libraries):
    environment = os.environ | {"OMP_NUM_THREADS": "2", "MKL_NUM_THREADS": "2"}
    command = [sys.executable, "-c", THREADS, libraries]
    is_set, is_wide = subprocess.check_output(command, env=environment, text=True).split()
    is_reached = libraries == "reached" and sys.platform == "linux" and torch.backends.mkl.is_available()
    assert is_set == ("False" if is_reached else is_wide)


def test_a_lane_has_one_core_and_its_failure_waits_for_the_others():
    threads, ended, both = torch.get_num_threads(), [], threading.Barrier(2)

    def work(fails):
        both.wait()
        if fails:
            raise MemoryError
        time.sleep(0.05)
        ended.append(torch.get_num_threads())

    with pytest.raises(MemoryError):
        in_lanes(2, work, [True, False])
    assert ended == [1] and torch.get_num_threads() == threads


def test_lanes_are_even_and_are_passed_over_where_they_would_repeat_work():
    def sizes(rows):
        batch = [Example(np.array(row), np.ones(len(row), bool)) for row in rows]
        lanes = split_among_lanes(batch, PassLimits(4, 400, shared_cost=1 / 16), 2)
        return sorted(sum(part.tokens.numel() for part in lane) for lane in lanes)

    assert sizes([[at] * (count + 1) for at, count in enumerate((300, 250, 100, 120))]) == [370, 400]
    assert sizes([[at] * (count + 1) for at, count in enumerate((90, 90, 60, 60, 60))]) == [180, 180]
    assert sizes([[*[at // 2] * 100, *[at + 9] * 21] for at in range(4)]) == [140, 140]
    assert sizes([[*range(300), *[at] * 20] for at in range(8)]) == []
    assert sizes([[0] * 300, [1] * 20]) == []


@pytest.mark.parametrize(
    ("has", "precision", "length", "count"),
    [
        ({"native": ("fp32", "bf16")}, "bf16", 100, 0),
        ({"native": ("fp32", "bf16")}, "bf16", 400, 2),
        ({"native": ("fp32", "bf16")}, "fp32", 100, 2),
        ({}, "bf16", 100, 2),
        ({"slow_blas": True}, "fp32", 40, 0),
        ({"slow_blas": True}, "fp32", 200, 2),
    ],
)
def test_short_passes_are_not_divided_where_products_cost_little(has, precision, length, count):
    hardware = Hardware("cpu", "CPU", 1, 2**34, 2**34, threads=2, **has)
    cost = policy.pass_cost(Shape(preset="5m").resolve(97), precision, hardware)
    batch = [Example(np.full(length + 1, at)) for at in range(2)]
    assert len(split_among_lanes(batch, PassLimits(2, 400, pass_cost=cost), 2)) == count


@pytest.mark.parametrize(("by_columns", "own", "count"), [(True, 22, 0), (True, 100, 2), (False, 22, 2)])
def test_short_passes_are_not_divided_where_each_lane_would_copy_the_weights(by_columns, own, count):
    hardware = Hardware("cpu", "CPU", 1, 2**34, 2**34, threads=2, products_by_columns=by_columns)
    cost = policy.pass_cost(Shape(preset="5m").resolve(97), "fp32", hardware)
    limits = PassLimits(8, 400, shared_cost=1 / 16, pass_cost=cost)
    batch = [Example(np.array([*range(24), *[at] * own]), np.ones(24 + own, bool)) for at in range(8)]
    assert len(split_among_lanes(batch, limits, 2)) == count


def test_lanes_count_the_head_for_targets_alone():
    batch = [
        Example(np.full(101, at), np.arange(101) > 100 - count) for at, count in enumerate((90, 80, 20, 10))
    ]
    for order in (batch, batch[::2] + batch[1::2]):
        lanes = split_among_lanes(order, PassLimits(4, 400, target_cost=0.25), 2)
        assert [sum(len(part.targets) for part in lane) for lane in lanes] == [100, 100]


def test_lanes_need_few_cores_ready_weights_and_room():
    cpu = Hardware("cpu", "CPU", 1, 2**34, 2**34, threads=2)
    spec, recipe, execution = Shape(preset="15m").resolve(8192), Recipe(4, 512), Execution(4)

    def lanes(**changes):
        parts = (recipe, execution, cpu)
        own = ({name: value for name, value in changes.items() if hasattr(part, name)} for part in parts)
        return policy.lanes(
            spec, *(dataclasses.replace(part, **each) for part, each in zip(parts, own, strict=True))
        )

    assert (lanes(), lanes(threads=4), lanes(lora_rank=8, base_dtype="bf16")) == (2, 4, 2)
    assert lanes(memory_limit=2**33) == 2
    for change in (
        *({"threads": 16}, {"kind": "cuda"}, {"micro_batch": 1}, {"memory_limit": 2**30}, {"nproc": 2}),
        *({"lora_rank": 8, "base_dtype": "nf4"}, {"lora_rank": 8, "offload": "disk"}, {"context": 8}),
    ):
        assert lanes(**change) == 1, change
