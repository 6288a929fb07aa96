import math
import os
from dataclasses import replace

import pytest
import torch
from models import in_transformers
from runs import FP32, SMALL, assert_identical, checkpoints, command, metrics, tensors
from support import prose, snug, snug_process

import snuglm
from snuglm.data.text.shards import Dataset
from snuglm.engine.engine import Engine
from snuglm.store.run import RunFolder


def test_a_run_learns_and_logs_every_step(prose_data, tmp_path):
    outcome = snug(*command(prose_data, tmp_path, "--eval-every", 25, "--tensorboard", steps=60))
    result, rows = outcome.json, metrics(tmp_path)
    assert (result["status"], result["step"], result["execution"]["grad_checkpoint"]) == ("done", 60, False)
    assert result["val_loss"] < 0.4 * math.log(320) and result["train_loss"] == rows[-1]["loss"]
    assert [row["step"] for row in rows] == list(range(1, 61))
    assert [row["step"] for row in rows if "val_bpb" in row] == [25, 50, 60]
    for key in ("step_ms", "tokens_per_second", "allocated_bytes", "reserved_bytes", "peak_bytes", "lr"):
        assert all(row[key] > 0 for row in rows)
    assert rows[-1]["lr"] < 0.05 * max(row["lr"] for row in rows)
    assert "step 60" in outcome.err and "\r" not in outcome.err and "\x1b" not in outcome.err

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("loss")] == pytest.approx([row["loss"] for row in rows])


def test_validation_agrees_with_eval(prose_folder, tmp_path):
    held = tmp_path / "held.txt"
    held.write_text(prose(99))
    snuglm.prepare(prose_folder, out=tmp_path / "data", val=held, vocab_size=300)
    result = snug(*command(tmp_path / "data", tmp_path / "run")).json
    score = snuglm.evaluate(tmp_path / "run", held)
    assert (result["val_loss"], result["val_bpb"]) == pytest.approx((score.loss, score.bpb), rel=1e-4)


@pytest.mark.parametrize(
    "shape",
    [["--tie"], ["--no-tie"], ["--heads", 4, "--kv-heads", 2], ["--layers", 4, "--window-pattern", "SSSL"]],
)
def test_transformers_loads_what_was_trained(prose_data, tmp_path, shape):
    assert snug(*command(prose_data, tmp_path / "run", *shape)).code == 0
    exported, model = snuglm.export(tmp_path / "run", out=tmp_path / "hf"), snuglm.load(tmp_path / "run")
    ids = model.tokenizer.encode(prose(5))[:32]
    theirs = in_transformers(exported.path)(torch.tensor([ids])).logits[0]
    torch.testing.assert_close(model.logits(ids), theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("weights_dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("optimizer", ["muon", "adamw", "lion"])
def test_stopped_and_continued_equals_unbroken(prose_data, tmp_path, optimizer, weights_dtype):
    # Eight steps of this batch are in the second epoch, where dropout has begun.
    flags = [
        "--optimizer",
        optimizer,
        "--weights-dtype",
        weights_dtype,
        "--batch-size",
        112,
        "--dropout",
        0.1,
    ]
    assert snug(*command(prose_data, tmp_path / "whole", *flags, steps=10)).code == 0
    paused = snug(*command(prose_data, tmp_path / "parts", *flags, "--until-step", 8, steps=10)).json
    assert (paused["status"], paused["step"]) == ("paused", 8) and paused["val_loss"] > 0
    assert paused["tokens"] > Dataset.open(prose_data).train.tokens
    assert (
        snug(*command(prose_data, tmp_path / "parts", *flags, "--resume", steps=10)).json["status"] == "done"
    )
    assert_identical(tmp_path / "parts", tmp_path / "whole")
    states = {t.dtype for name, t in tensors(tmp_path / "parts").items() if name.endswith("momentum")}
    assert optimizer != "lion" or states == {torch.bfloat16}


def snapshot(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file() and path.name != ".lock"}


def test_a_finished_run_does_nothing_and_says_so(prose_data, tmp_path):
    first, before = snug(*command(prose_data, tmp_path, "--save-every", 2)).json, snapshot(tmp_path)
    again = snug(*command(prose_data, tmp_path))
    assert "already finished" in again.err and again.json["val_bpb"] == first["val_bpb"]
    assert snapshot(tmp_path) == before and len(checkpoints(tmp_path)) == 2


@pytest.mark.parametrize(
    "change",
    [
        ["--lr", 0.5],
        ["--steps", 9],
        ["--seed", 3],
        ["--optimizer", "lion"],
        ["--width", 64],
        ["--context", 16],
        ["--in-backward"],
    ],
)
def test_a_changed_recipe_is_refused_by_name(prose_data, tmp_path, change):
    assert snug(*command(prose_data, tmp_path, "--until-step", 1)).code == 0
    before, refused = snapshot(tmp_path), snug(*command(prose_data, tmp_path, *change))
    assert refused.code == 2 and change[0] in refused.err and snapshot(tmp_path) == before


def test_changed_data_is_refused_and_moved_data_is_not(prose_folder, prose_data, tmp_path):
    run = tmp_path / "run"
    assert snug(*command(prose_data, run, "--until-step", 1)).code == 0
    snuglm.prepare(prose_folder, out=tmp_path / "other", vocab_size=320, exclude="7.txt")
    snuglm.prepare(prose_folder, out=tmp_path / "same", vocab_size=320)
    refused = snug(*command(tmp_path / "other", run))
    assert refused.code == 2 and "data" in refused.err
    assert snug(*command(tmp_path / "same", run)).json["status"] == "done"


def test_a_run_without_a_checkpoint_forgets_the_flags_that_are_dropped(prose_data, tmp_path):
    assert snug(*command(prose_data, tmp_path, "--lr", 1e30, "--muon-lr", 1e30, steps=20)).code == 1
    again = snug(*command(prose_data, tmp_path, steps=20))
    assert again.json["status"] == "done" and "starts from the first step" in again.err


def test_choices_are_kept_until_the_machine_changes(prose_data, tmp_path):
    assert snug(*command(prose_data, tmp_path, "--until-step", 1)).code == 0
    run = RunFolder(tmp_path)
    record = replace(run.record(), execution=replace(run.record().execution, micro_batch=2))
    run.write_record(record)
    assert snug(*command(prose_data, tmp_path, "--until-step", 2)).json["execution"]["micro_batch"] == 2
    run.write_record(replace(record, machine="another"))
    assert snug(*command(prose_data, tmp_path)).json["execution"]["micro_batch"] == 6


def test_a_time_budget_sizes_the_run_and_decays_the_rate(prose_data, tmp_path, monkeypatch):
    # A clock that each step advances by a second, so that the machine's speed does not matter.
    clock = [0.0]
    monkeypatch.setattr(
        "snuglm.training.clock.RunClock.elapsed", property(lambda pace: pace.earlier_seconds + clock[0])
    )
    monkeypatch.setattr(
        "snuglm.training.health.HealthCheck.timing", lambda *_: clock.__setitem__(0, clock[0] + 1)
    )
    train = ["train", "--data", prose_data, "--out", tmp_path, "--minutes", 0.5, "--json"]
    first = snug(*train, "--until-step", 12)
    assert "size" in first.err and first.json["status"] == "paused"
    clock[0] = 0.0
    last, rates = snug(*train).json, [row["lr"] for row in metrics(tmp_path)]
    assert last["status"] == "done" and 27 <= last["elapsed_seconds"] <= 33 and rates[-1] < 0.1 * max(rates)


def test_init_continues_from_a_model(prose_folder, prose_data, tmp_path):
    first = snug(*command(prose_data, tmp_path / "first", steps=40)).json
    more = ["train", "--init", tmp_path / "first", "--steps", 4, "--batch-size", 6, "--json"]
    assert (
        snug(*more, "--data", prose_data, "--out", tmp_path / "more").json["parameters"]
        == first["parameters"]
    )
    assert metrics(tmp_path / "more")[0]["loss"] < first["val_loss"] + 0.3
    wider = snug(*more, "--data", prose_data, "--out", tmp_path / "wider", "--width", 64)
    assert wider.code == 2 and "snug grow" in wider.err
    snuglm.prepare(prose_folder, out=tmp_path / "other", vocab_size=280)
    foreign = snug(*more, "--data", tmp_path / "other", "--out", tmp_path / "foreign")
    assert foreign.code == 2 and "--tokenizer" in foreign.err


def test_the_best_checkpoint_stands_for_a_run_that_overfits(tmp_path):
    (tmp_path / "text.txt").write_text(prose(1, 25))
    (tmp_path / "held.txt").write_text(prose(2, 25))
    snuglm.prepare(tmp_path / "text.txt", out=tmp_path / "data", val=tmp_path / "held.txt", vocab_size=280)
    flags = ["--eval-every", 10, "--dropout", 0, "--weight-decay", 0, *FP32]
    outcome = snug(*command(tmp_path / "data", tmp_path / "run", *flags, steps=120))
    scores = [row["val_loss"] for row in metrics(tmp_path / "run") if "val_loss" in row]
    assert outcome.json["val_loss"] == min(scores) < scores[-1] and "More time will not help" in outcome.err
    assert snuglm.evaluate(tmp_path / "run", tmp_path / "held.txt").loss == pytest.approx(
        min(scores), rel=1e-4
    )


def test_too_little_text_is_refused_with_the_counts(tmp_path):
    (tmp_path / "text.txt").write_text("A few words, and no more than that.")
    snuglm.prepare(tmp_path / "text.txt", out=tmp_path / "data")
    refused = snug(*command(tmp_path / "data", tmp_path / "run", "--context", 64))
    assert refused.code == 2 and "needs 65" in refused.err
    assert snug("train", "--data", tmp_path / "data", "--out", tmp_path / "run", "--steps", 2).code == 0


def test_other_peoples_folders_and_missing_runs_are_refused(prose_data, tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    assert "thesis.txt" in snug(*command(prose_data, tmp_path)).err
    assert "nothing to continue" in snug(*command(prose_data, tmp_path / "run", "--resume")).err
    assert (
        snug(*command(tmp_path / "typo", tmp_path / "other")).code == 2 and not (tmp_path / "other").exists()
    )


def test_without_a_compiler_it_runs_uncompiled(prose_data, tmp_path):
    environment = os.environ | {
        "CXX": str(tmp_path / "none"),
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"),
    }
    outcome = snug_process(*command(prose_data, tmp_path / "run", "--compile", steps=2), env=environment)
    assert outcome.json["execution"]["compile"] is False
    assert outcome.err.count("uncompiled") == 1 and "Traceback" not in outcome.err


def test_the_python_api_takes_the_flags_as_keywords(prose_data, tmp_path):
    events = []
    sizes = {flag[2:].replace("-", "_"): value for flag, value in zip(SMALL[::2], SMALL[1::2], strict=True)}
    result = snuglm.train(prose_data, out=tmp_path, steps=3, report=events.append, **sizes)
    assert result.step == 3 and events[-1].fraction == 1
    assert isinstance(snuglm.load(result.path).generate("The", max_tokens=4), str)
    with pytest.raises(snuglm.UserError, match="Did you mean steps"):
        snuglm.train(prose_data, stepz=3)


def test_the_context_warms_up_at_equal_tokens_and_resumes_exactly(prose_data, tmp_path, monkeypatch):
    flags, shapes, step = ["--context", 256, "--batch-size", 1, "--context-warmup", 0.8], [], Engine.step

    def noting(engine, batch, *arguments):
        shapes.append(tuple(batch.parts[0].tokens.shape))
        return step(engine, batch, *arguments)

    monkeypatch.setattr(Engine, "step", noting)
    assert snug(*command(prose_data, tmp_path / "whole", *flags, steps=20)).code == 0
    assert shapes == [(8, 32)] * 8 + [(4, 64)] * 8 + [(1, 256)] * 4
    for pause in (4, 10, 20):
        assert (
            snug(*command(prose_data, tmp_path / "parts", *flags, "--until-step", pause, steps=20)).code == 0
        )
    assert_identical(tmp_path / "parts", tmp_path / "whole")
