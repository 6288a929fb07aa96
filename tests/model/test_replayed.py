"""Passes that are padded, recorded and replayed give the gradients of plain ones."""

import dataclasses

import numpy as np
import pytest
import torch
from gpu_stand_ins import with_graphs
from replaying import CASES, assert_same_gradients, batches, trainer

from snuglm.data.batches import Example


def packing(trained):
    trained.model.kernels = dataclasses.replace(trained.model.kernels, packed_attention="flash")
    return trained


@pytest.mark.parametrize("case", CASES)
def test_replayed_passes_give_the_same_gradients(monkeypatch, case):
    tapes = with_graphs(monkeypatch)
    replayed, plain = (packing(trainer(case, "cpu", tokens)) for tokens in (2000, 0))
    assert_same_gradients(replayed, plain, case, 1e-4)
    assert 4 <= len(tapes) <= 8


@pytest.mark.parametrize(("examples", "replayed"), [(2, True), (12, False)])
def test_a_beginning_that_many_examples_share_makes_a_pass_long(monkeypatch, examples, replayed):
    tapes = with_graphs(monkeypatch)
    trained = packing(trainer("the upper half", "cpu", 200))
    batch = [Example(np.array([5] * 100 + [at, at]), np.arange(102) > 99) for at in range(6, 6 + examples)]
    trained.step(trained.load(batch, 1), 1)
    assert bool(tapes) == replayed


def test_a_pass_is_not_replayed_over_the_activations_of_another(monkeypatch):
    with_graphs(monkeypatch)
    found = []
    for tokens in (2000, 0):
        trained = packing(trainer("adapters and tokens", "cpu", tokens))
        parts = [trained.load(examples, 1).parts[0] for examples in batches(True)]
        with trained.model.without_adapter():
            reference = trained._loss_of(parts[0]).detach()
        (trained._loss_of(parts[0]) * trained._loss_of(parts[1]) / reference).backward()
        found.append([each.grad for each in trained.parameters.values()])
    torch.testing.assert_close(*found, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("usual_share", "padded"), [(1.0, 512), (0.05, 128)])
def test_a_rare_long_pass_does_not_pad_those_after_it(monkeypatch, usual_share, padded):
    with_graphs(monkeypatch)
    trained = packing(trainer("the upper half", "cpu", 1000))
    trained.recipe = dataclasses.replace(trained.recipe, batch_size=2, context=500)
    trained.expect_lengths(usual_share)
    for step, lengths in enumerate([(20, 30), (480, 20), (25, 25)], start=1):
        batch = [Example(np.arange(at, at + n) % 50, np.arange(n) > 9) for at, n in enumerate(lengths)]
        trained.step(trained.load(batch, step), step)
    assert trained.model.replayed.sizes.tokens == padded


@pytest.mark.parametrize(
    ("kind", "usual_share", "rows"), [("cuda", 0.02, 8), ("cuda", 0.2, 3), ("cpu", 0.02, 1)]
)
def test_validation_on_a_gpu_takes_as_many_usual_rows_as_a_pass_holds(kind, usual_share, rows):
    trained = trainer("the upper half", "cpu", 0, micro_batch=1)
    trained.recipe = dataclasses.replace(trained.recipe, batch_size=8)
    trained.hardware = dataclasses.replace(trained.hardware, kind=kind)
    trained.expect_lengths(usual_share)
    assert trained.usual_rows == rows
