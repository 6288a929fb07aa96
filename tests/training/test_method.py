"""What a method may ask of the loop, beyond what pretraining and sft do."""

import numpy as np
import torch
from engines import examples
from hypothesis import given, settings
from hypothesis import strategies as st
from models import reference_model, write_rows
from runs import assert_identical, metrics
from support import snug

from snuglm import methods
from snuglm.data.batches import Example
from snuglm.engine.microbatch import PassLimits, split_batch
from snuglm.engine.objectives import Objective
from snuglm.runtime.group import Group


class PerExample(Objective):
    def count(self, examples):
        return len(examples)


class Rollouts(methods.Sft):
    """Its batches depend on the weights."""

    name = command = "rollouts"
    title = "Rolling out"

    def objective(self):
        return PerExample()

    def batches(self, recipe, engine):
        source = super().batches(recipe, engine)
        weight = engine.model.head.weight
        source.prefetch = False
        source.batch = lambda step, pieces: [
            Example(np.arange(9) + int(weight.detach().abs().sum() * 1e3) % 200)
        ]
        return source


def test_a_method_in_the_table_trains_resumes_and_is_described(tmp_path, monkeypatch):
    monkeypatch.setattr("snuglm.pipeline.train.METHODS", [*methods.METHODS, Rollouts])
    monkeypatch.setattr(methods, "METHODS", [*methods.METHODS, Rollouts])
    reference_model(tmp_path / "base")
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Who paints?", "response": "The miller"}])
    flags = ["--init", tmp_path / "base", "--data", rows, "--steps", 4, "--out"]
    for name, pause in (("whole", 4), ("parts", 2), ("parts", 4)):
        assert snug("rollouts", *flags, tmp_path / name, "--until-step", pause).code == 0
    assert_identical(tmp_path / "parts", tmp_path / "whole")
    assert metrics(tmp_path / "whole")[0]["loss"] > 8 * 4  # Summed over an example's 8 targets.
    assert "Rolling out" in snug("info", tmp_path / "whole").out
    assert "a run of `snug rollouts`" in snug("sft", *flags, tmp_path / "whole").err


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.integers(2, 65), min_size=8, max_size=8), st.integers(1, 4), st.booleans())
def test_examples_that_belong_together_share_a_pass(lengths, rows, few_shapes):
    batch, limits = examples(0, lengths), PassLimits(rows, 64, few_shapes, together=2)
    place = {id(example): at for at, example in enumerate(batch)}
    parts = [
        part for rank in (0, 1) for part in split_batch(batch, limits, Group(rank, 2), torch.device("cpu"))
    ]
    orders = [[place[id(each)] for each in part.examples if id(each) in place] for part in parts]
    pairs = [tuple(order[at : at + 2]) for order in orders for at in range(0, len(order), 2)]
    assert sorted(pairs) == [(0, 1), (2, 3), (4, 5), (6, 7)]
