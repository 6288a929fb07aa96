"""Priors and the sampled softmax, through whole runs."""

import itertools
import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from models import small_tokenizer
from runs import assert_identical, command, metrics, tensors
from support import snug
from tokenizers import Tokenizer as Backend
from transformers import AutoModelForCausalLM

import snuglm
from snuglm.config.execution import ExecutionFlags
from snuglm.config.recipe import Recipe, RecipeFlags
from snuglm.config.shape import Shape
from snuglm.data.text.batches import TextBatches
from snuglm.data.tokenizer.tokenizer import Tokenizer
from snuglm.engine.engine import Engine
from snuglm.model.grow import check_growth
from snuglm.optim.schedule import pieces_in_step
from snuglm.plan import sizing
from snuglm.plan.fitting import Machine
from snuglm.plan.planner import Planner
from snuglm.plan.sizing import BaseTraits
from snuglm.runtime.cards import named
from snuglm.runtime.detect import detect
from snuglm.store.run import RunFolder

BOTH = ["--priors", "--negatives", 8]


def test_the_softmax_is_whole_first_and_last_and_the_run_resumes_exactly(prose_data, tmp_path, monkeypatch):
    sampled, step = [], Engine.step

    def noting(engine, batch, *arguments):
        sampled.append(batch.parts[0].shortlist is not None)
        return step(engine, batch, *arguments)

    monkeypatch.setattr(Engine, "step", noting)
    assert snug(*command(prose_data, tmp_path / "whole", *BOTH, steps=20)).code == 0
    assert sampled == [False] + [True] * 17 + [False] * 2
    for pause in (1, 7, 18, 20):
        assert (
            snug(*command(prose_data, tmp_path / "parts", *BOTH, "--until-step", pause, steps=20)).code == 0
        )
    assert_identical(tmp_path / "parts", tmp_path / "whole")


def test_priors_start_ahead_end_ahead_and_export_as_a_stock_model(prose_data, tmp_path):
    plain, primed = (
        snug(*command(prose_data, tmp_path / name, *flags, steps=30)).json
        for name, flags in (("plain", []), ("primed", BOTH))
    )
    assert metrics(tmp_path / "primed")[0]["loss"] < 0.7 * metrics(tmp_path / "plain")[0]["loss"]
    assert primed["val_loss"] < plain["val_loss"]
    assert snug("export", tmp_path / "primed", "--out", tmp_path / "export").code == 0
    tokens = torch.arange(32)[None] % 11 + 60
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "export")(tokens).logits
    torch.testing.assert_close(
        snuglm.load(tmp_path / "primed").logits(tokens[0].tolist()), theirs[0], atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize(
    ("flags", "need"),
    [(["--tie"], "--no-tie"), (["--optimizer", "lion"], "muon"), (["--heads", 8], "--head-dim")],
)
def test_priors_that_cannot_be_had_are_refused(prose_data, tmp_path, flags, need):
    result = snug(*command(prose_data, tmp_path / "run", "--priors", *flags))
    assert result.code == 2 and need in result.err and not (tmp_path / "run/run.json").exists()


@pytest.mark.parametrize("flags", [["--priors"], ["--negatives", 8]])
def test_tuning_refuses_them(tmp_path, flags):
    result = snug("sft", "--init", tmp_path, "--data", tmp_path, "--out", tmp_path / "run", *flags)
    assert result.code == 2 and flags[0] in result.err


def test_a_record_without_them_means_neither(prose_data, tmp_path):
    assert snug(*command(prose_data, tmp_path, "--until-step", 2)).code == 0
    stored = json.loads((tmp_path / "run.json").read_text())
    del stored["recipe"]["priors"], stored["recipe"]["negatives"]
    (tmp_path / "run.json").write_text(json.dumps(stored))
    assert snug(*command(prose_data, tmp_path)).json["status"] == "done"
    recipe = RunFolder(tmp_path).record().recipe
    assert (recipe.priors, recipe.negatives) == (False, 0)


def test_they_are_chosen_for_small_new_models_and_real_runs():
    def chosen(shape, start=None, **recipe):
        planner = Planner(RecipeFlags(batch_size=8, **recipe), ExecutionFlags(), Machine(named("T4", 1)))
        found = planner.pretraining(shape, 4096, base=start).recipe
        assert not (found.priors and found.context_warmup)
        return found.priors, found.negatives

    small = Shape(layers=2, width=128)
    assert chosen(small, minutes=2) == chosen(small, steps=1000) == (True, 512)
    assert chosen(small, steps=50) == chosen(small, minutes=2, priors=False, negatives=0) == (False, 0)
    assert chosen(small, minutes=2, optimizer="adamw") == (False, 512)
    assert chosen(Shape(depth=12), minutes=60) == (False, 0)
    assert chosen(Shape(), BaseTraits(small.resolve(4096), True, 1.0), minutes=2) == (False, 0)


def test_errors_are_drawn_in_real_runs_with_a_cpus_kernels_and_a_head_that_is_much_of_the_work():
    def drawn(shape, hardware, start=None, **recipe):
        recipe = RecipeFlags(batch_size=8, **{"steps": 1000} | recipe)
        planner = Planner(recipe, ExecutionFlags(), Machine(hardware), measuring_seconds=0)
        return planner.pretraining(shape, 4096, base=start).recipe.draws_errors

    small, cpu = Shape(layers=2, width=128), replace(detect("cpu"), fused=True)
    assert drawn(small, cpu) and drawn(small, cpu, negatives=64)
    assert not (drawn(small, cpu, negatives=0) or drawn(small, cpu, steps=50))
    assert not (drawn(small, replace(cpu, fused=False)) or drawn(small, replace(named("T4"), fused=True)))
    assert not (
        drawn(Shape(depth=12), cpu) or drawn(Shape(), cpu, BaseTraits(small.resolve(4096), True, 1.0))
    )


@pytest.mark.skipif(not detect("cpu").fused, reason="needs Linux, AVX2 and g++")
def test_a_run_that_draws_its_errors_says_so_and_resumes_exactly(prose_data, tmp_path):
    for name, pauses in (("whole", [6]), ("parts", [1, 4, 6])):
        for pause in pauses:
            flags = "--width", 96, "--layers", 1, "--mlp", 32, "--until-step", pause
            assert snug(*command(prose_data, tmp_path / name, *flags, steps=1000)).code == 0
    stored = json.loads((tmp_path / "parts/run.json").read_text())
    assert stored["recipe"]["draws_errors"] and stored["version"] == 12
    assert_identical(tmp_path / "parts", tmp_path / "whole")
    assert "--negatives 0" in stored["reasons"]["draws_errors"]


@pytest.mark.skipif(not detect("cpu").fused, reason="needs Linux, AVX2 and g++")
def test_a_run_that_draws_from_the_whole_vocabulary_refuses_to_go_on_as_an_exact_one(prose_data, tmp_path):
    flags = "--width", 96, "--layers", 1, "--mlp", 32, "--batch-size", 32, "--until-step", 1
    assert snug(*command(prose_data, tmp_path, *flags, steps=1000)).code == 0
    assert RunFolder(tmp_path).record().recipe.negatives == 0
    exact = snug(*command(prose_data, tmp_path, *flags, "--negatives", 0, steps=1000))
    assert exact.code == 2 and "it draws its errors" in exact.err


@pytest.mark.parametrize("warmup", [0.3, 0.85, 1.0])
def test_an_epoch_with_short_sequences_first_sees_each_token_once(warmup):
    tokens, recipe = 256 * 3 * 61 + 300, Recipe(3, 256, 61, context_warmup=warmup, cuts_windows=True)
    text = SimpleNamespace(tokens=tokens, read=lambda start, count: np.arange(start, start + count))
    source = TextBatches(SimpleNamespace(fingerprint="", train=text), 3, 256, seed=0)
    batches = [source.batch(step, pieces_in_step(recipe, step, (step - 1) / 61)) for step in range(1, 62)]
    targets = np.concatenate([example.tokens[1:] for batch in batches for example in batch])
    assert len(batches[0]) == 24 and len(np.unique(targets)) == len(targets) == 256 * 3 * 61


def test_only_real_chat_markers_start_with_long_rows(prose_folder, tmp_path):
    backend = Backend.from_str(small_tokenizer().definition)
    backend.add_tokens(["<one>", "<other>"])
    Tokenizer(backend.to_str(), small_tokenizer().roles).save(tmp_path / "tokenizer")
    assert (
        snug("prepare", prose_folder, "--tokenizer", tmp_path / "tokenizer", "--out", tmp_path / "data").code
        == 0
    )
    assert snug(*command(tmp_path / "data", tmp_path / "run", "--lr", 0, "--no-priors", steps=1)).code == 0
    long = (tensors(tmp_path / "run")["lm_head.weight"].norm(dim=1) > 1).nonzero().flatten().tolist()
    assert [backend.id_to_token(token) for token in long] == ["<|im_start|>", "<|im_end|>"]


def test_every_small_automatic_shape_can_grow_to_larger_ones():
    larger = [Shape(width=256), Shape(width=320), Shape(preset="15m"), Shape(preset="30m")]
    for old in itertools.islice(sizing.candidates(Shape(), 4096, None), 7):
        for shape in [*larger, Shape(width=old.width + 32)]:
            check_growth(old, shape.grown_from(old))


def test_only_priors_let_a_shorter_run_have_a_larger_model():
    spec = Shape(layers=2, width=128, mlp=128).resolve(4096)
    assert [sizing.suits(spec, 1.4e6, None, priors) for priors in (True, False)] == [True, False]
