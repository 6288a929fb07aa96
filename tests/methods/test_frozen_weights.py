"""`sft` on weights that are quantized or streamed, from the command line to an export."""

import itertools
import weakref

import pytest
import torch
from feedback import without_workers
from frozen_support import run_with_cache, small_pieces, tuner, write_model
from models import in_transformers, logits_of, some_ids, write_rows
from runs import assert_close, assert_identical, in_processes, tensors
from support import prose, snug

import snuglm
from snuglm.core.errors import OutOfMemory
from snuglm.engine.engine import Engine
from snuglm.pipeline import train as supervisor
from snuglm.training.validation import ValidationLoss, Validator


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frozen")
    write_model(folder / "model", "llama")
    rows = [{"prompt": f"{n}?", "response": prose(n, 1)} for n in range(16)]
    write_rows(folder / "rows.jsonl", rows[:12])
    write_rows(folder / "val.jsonl", rows[12:])
    (folder / "text.txt").write_text(prose(5, 10))
    return folder


def sft(folder, out, *flags):
    files = ["--init", folder / "model", "--data", folder / "rows.jsonl", "--val", folder / "val.jsonl"]
    recipe = ["--steps", 4, "--batch-size", 4, "--lora-rank", 4, "--base-dtype", "nf4", "--lr", 0.01]
    return ["sft", *files, *recipe, "--out", out, "--device", "cpu", "--precision", "fp32", "--json", *flags]


@pytest.fixture(scope="module")
def resident(folder):
    with small_pieces():
        assert snug(*sft(folder, folder / "resident")).json["execution"]["offload"] == "none"
    return folder / "resident"


def test_a_run_goes_on_with_offloading_on_or_off(folder, resident, tmp_path):
    with small_pieces():
        for step, offload in enumerate(("disk", "none", "host", "disk"), start=1):
            result = snug(*sft(folder, tmp_path, "--offload", offload, "--until-step", step)).json
            assert (result["step"], result["execution"]["offload"]) == (step, offload)
    assert_identical(tmp_path, resident)


def test_two_processes_equal_one(folder, resident, tmp_path):
    ways = {"replicated": ["--no-shard", "--offload", "disk"], "sharded": ["--shard", "--grad-checkpoint"]}
    commands = [sft(folder, tmp_path / name, *flags) for name, flags in ways.items()]
    in_processes(2, tmp_path, run_with_cache, tmp_path / "cache", commands)
    for name in ways:
        assert_close(tmp_path / name, resident)


def test_running_out_of_memory_steps_down_to_streaming(folder, resident, tmp_path, monkeypatch):
    tried, engines, real = [], weakref.WeakSet(), Engine.step

    def step(engine, batch, number, *rest):
        how = engine.execution
        engines.add(engine)
        assert len(engines) == 1, "An engine that ran out still holds its memory."
        if number == 3:
            tried.append((how.micro_batch, how.recompute_layers, how.offload))
            if how.offload == "none":
                raise torch.OutOfMemoryError("CUDA out of memory.")
        return real(engine, batch, number, *rest)

    monkeypatch.setattr(Engine, "step", step)
    outcome = snug(*sft(folder, tmp_path, "--micro-batch", 2, "--save-every", 1))
    assert outcome.json["status"] == "done" and "streamed from disk" in outcome.err
    assert tried == [(2, 0, "none"), (1, 0, "none"), (1, 2, "none"), (1, 2, "disk")]
    assert_close(tmp_path, resident)


def test_with_nothing_left_to_lower_it_says_so(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(Engine, "step", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    outcome = snug(*sft(folder, tmp_path, "--micro-batch", 1, "--grad-checkpoint"))
    assert outcome.code == OutOfMemory.exit_code and "nothing left to lower" in outcome.err


def test_an_export_merges_into_the_original_weights_and_says_what_that_does(folder, resident, tmp_path):
    outcome = snug("export", resident, "--out", tmp_path / "merged", "--dtype", "fp32")
    assert "trained on nf4" in outcome.err and "takes the validation loss from" in outcome.err
    merged = logits_of(in_transformers(tmp_path / "merged"), some_ids())
    for offload in ("none", "disk"):
        logits = snuglm.load(resident, device="cpu", dtype="fp32", offload=offload).logits(some_ids())
        torch.testing.assert_close(logits, merged, atol=1e-4, rtol=0)


def test_in_half_precision_the_adapter_is_not_rounded_away_and_an_export_says_that_it_is(resident, tmp_path):
    held, streamed = (
        snuglm.load(resident, device="cpu", dtype="bf16", offload=way) for way in ("none", "disk")
    )
    torch.testing.assert_close(held.logits(some_ids()), streamed.logits(some_ids()), atol=1e-6, rtol=0)
    assert "rounded to bf16" in snug("export", resident, "--out", tmp_path / "half", "--dtype", "bf16").err


def test_a_run_that_kept_an_earlier_checkpoint_says_what_merging_does(folder, tmp_path, monkeypatch):
    losses = itertools.count(1)  # Each validation is worse than the one before.
    monkeypatch.setattr(Validator, "score", lambda *_: ValidationLoss(next(losses), None))
    monkeypatch.setattr(supervisor, "launch", supervisor.launch)
    without_workers()
    rows = [{"prompt": f"{n} {n * 7919 % 1013}?", "response": str(n * 104729 % 97)} for n in range(150)]
    write_rows(tmp_path / "noise.jsonl", rows)
    flags = ["--base-dtype", "nf4", "--steps", 6, "--eval-every", 1, "--max-tokens", 2]
    outcome = snug("tune", folder / "model", tmp_path / "noise.jsonl", "--out", tmp_path / "run", *flags)
    assert "Validation was best at step" in outcome.err and "as measured at the last step, 6" in outcome.err


@pytest.mark.parametrize("dtype", ["fp32", "nf4"])
def test_eval_generate_and_chat_give_the_same_when_streamed(folder, resident, dtype):
    greedy = ["--prompt", "3?", "--temperature", 0, "--max-tokens", 4]
    for command, flags, key in (
        ("eval", ["--text", folder / "text.txt"], "loss"),
        ("generate", greedy, "text"),
        ("chat", greedy, "text"),
    ):
        line = [command, resident, *flags, "--device", "cpu", "--dtype", dtype, "--json", "--offload"]
        with small_pieces():
            held, streamed = (snug(*line, offload).json[key] for offload in ("none", "disk"))
        assert held and streamed == (pytest.approx(held, rel=1e-4) if key == "loss" else held)


def test_4_bit_inference_keeps_the_adapter_apart_from_the_quantized_weights(folder, resident):
    engine = tuner(folder / "model", base_dtype="nf4")
    for name, parameter in engine.parameters.items():
        parameter.data.copy_(tensors(resident)[name])
    trained = engine.model.logits(engine.model.hidden(torch.tensor([some_ids()])))
    loaded = snuglm.load(resident, device="cpu", dtype="nf4").logits(some_ids())
    assert (loaded - trained).norm() < 0.03 * trained.norm()  # It may compute in bf16.
