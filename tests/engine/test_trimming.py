"""A step that must be lean returns the heap's holes as it goes."""

import pytest
from engines import differing, engine, examples, state, steps
from runs import command
from support import snug

from snuglm.config.execution import Execution
from snuglm.core.units import GIB, MIB
from snuglm.engine import trimming
from snuglm.runtime import policy
from snuglm.training.method import Method


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [({}, 6), ({"recompute_layers": 3}, 6), ({"optimizer": "adamw", "lora_rank": 4, "lora_layers": 1}, 2)],
    ids=str,
)
def test_it_looks_at_each_trained_block_in_forward_and_backward(monkeypatch, settings, wanted):
    looks = []
    monkeypatch.setattr(trimming.Trimmer, "trim", lambda _: looks.append(1))
    lean, roomy = engine({"layers": 3}, memory_limit=GIB, **settings), engine({"layers": 3}, **settings)
    steps(roomy, [examples()])
    lean.loss(examples())
    assert not looks
    steps(lean, [examples()])
    assert len(looks) == wanted and not differing(state(lean), state(roomy))


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        ({}, 1),
        ({"recompute_layers": 3}, 1),
        ({"optimizer": "adamw", "lora_rank": 4, "lora_layers": 1}, 0),
        ({"optimizer": "adamw", "lora_rank": 4, "lora_layers": 1, "group_size": 2}, 1),
    ],
    ids=str,
)
def test_the_holes_are_returned_before_the_tables_gradients_and_before_rollouts(
    monkeypatch, settings, wanted
):
    lean, released = engine({"layers": 3}, memory_limit=GIB, **settings), []
    table = lean.model.model.embed_tokens.weight
    monkeypatch.setattr(trimming.Trimmer, "trim", lambda _: None)
    monkeypatch.setattr(trimming, "release_freed_memory", lambda: released.append(table.grad))
    steps(lean, [examples()])
    assert released == [None] * wanted


def test_a_tight_limit_leaves_only_small_holes():
    found = [policy.reused_bytes(Execution(1, memory_limit=limit)) for limit in (1, GIB // 2, 64 * GIB, None)]
    assert found == [MIB, 2 * MIB, 16 * MIB, 16 * MIB]


def test_a_run_that_barely_fits_leaves_only_small_holes(prose_data, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr("snuglm.engine.engine.tune_allocator", lambda *given: asked.append(given))
    for spare in (0, 32 * MIB, 512 * MIB):
        monkeypatch.setattr(Method, "predicted_peak", lambda *_, spare=spare: GIB - spare)
        run = command(prose_data, tmp_path / str(spare), "--memory-limit", "1GiB", steps=1)
        assert snug(*run).code == 0
        assert asked[-1] == (False, {0: 1, 32: 2, 512: 4}[spare // MIB] * MIB)


def test_holes_stay_while_they_do_not_raise_the_peak(monkeypatch):
    trimmer, heap, left = trimming.Trimmer(), {}, []
    monkeypatch.setattr(trimming, "resident_sizes", lambda: (sum(heap.values()) * MIB, 0))
    monkeypatch.setattr(trimming, "release_freed_memory", lambda: heap.update(holes=0))
    for live, holes in [(500, 30), (500, 10), (800, 10), (400, 300), (700, 300), (700, 100)]:
        heap.update(live=live, holes=holes)
        trimmer.trim()
        left.append(heap["holes"])
    assert left == [0, 10, 0, 300, 0, 100]
