"""What lies beside a checkpoint is verified, mended from any sound copy, and never taken away."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from feedback import write_rows
from runs import (
    FP32,
    assert_identical,
    checkpoints,
    command,
    finish,
    has_steps,
    metrics,
    signal_at,
    snug_main,
    start,
    wait_for,
)
from support import SNUG, pasted, snug

import snuglm
from snuglm.data.text import shards
from snuglm.engine.engine import Engine
from snuglm.store.hub import Hub
from snuglm.weights.locate import open_model

TESTS = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def unbroken(prose_data, tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken") / "run"
    assert snug(*command(prose_data, run)).code == 0
    return run


@pytest.fixture
def half(prose_data, tmp_path):
    """The command of a run that is paused, with a hub and its own copy of the data."""
    shutil.copytree(prose_data, tmp_path / "data")
    train = command(tmp_path / "data", tmp_path / "run", "--save-every", 1)
    assert snug(*train, "--hub", tmp_path / "hub", "--until-step", 4).code == 0
    return train


def test_a_hubs_run_from_a_newer_release_asks_for_an_upgrade(half, tmp_path, monkeypatch):
    shutil.rmtree(tmp_path / "run")
    monkeypatch.setattr("snuglm.training.mirror.VERSION", 0)
    refused = snug(*half, "--hub", tmp_path / "hub")
    assert refused.code == 2 and "Upgrade snuglm" in refused.err


def edit_record(run, part, **changes):
    record = json.loads((run / "run.json").read_text())
    record[part] |= changes
    (run / "run.json").write_text(json.dumps(record))


def zero_the_middle(path):
    content = path.read_bytes()
    quarter = len(content) // 4
    path.write_bytes(content[:quarter] + bytes(2 * quarter) + content[3 * quarter :])


def swap_two_tokens(path):
    definition = json.loads(path.read_text())
    vocabulary = definition["model"]["vocab"]
    vocabulary["a"], vocabulary["e"] = vocabulary["e"], vocabulary["a"]
    path.write_text(json.dumps(definition))


DAMAGES = {
    "an emptied tokenizer": lambda run: (run / "tokenizer/tokenizer.json").write_bytes(b""),
    "another tokenizer": lambda run: swap_two_tokens(run / "tokenizer/tokenizer.json"),
    "no tokenizer": lambda run: shutil.rmtree(run / "tokenizer"),
    "an added template": lambda run: (run / "tokenizer/chat_template.jinja").write_text("x"),
    "a dropped layer": lambda run: edit_record(run, "spec", layers=1),
    "another rate": lambda run: edit_record(run, "recipe", lr=0.5),
    "an emptied record": lambda run: (run / "run.json").write_bytes(b""),
    "no record": lambda run: (run / "run.json").unlink(),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_the_record_and_the_tokenizer_are_mended_without_a_hub(half, unbroken, tmp_path, damage):
    run = tmp_path / "run"
    DAMAGES[damage](run)
    assert snug("generate", run, "--max-tokens", 2).code == 0
    if "record" not in damage:  # A reader mends the tokenizer too.
        DAMAGES[damage](run)
    found = snug(*half)
    assert found.code == 0 and "warning: " in found.err
    assert_identical(run, unbroken)
    assert snuglm.load(run).tokenizer.definition == snuglm.load(unbroken).tokenizer.definition
    assert "warning: " not in snug(*half).err


def test_with_no_spare_a_tokenizer_comes_from_the_hub_or_the_run_is_refused(half, unbroken, tmp_path):
    run = tmp_path / "run"
    shutil.rmtree(run / ".spares")
    DAMAGES["another tokenizer"](run)
    refused = snug(*half)
    assert refused.code == 1 and "tokenizer.json is missing or damaged" in refused.err
    assert "restored from" in snug(*half, "--hub", tmp_path / "hub").err
    assert_identical(run, unbroken)


@pytest.mark.parametrize("name", ["train-00000.bin", "manifest.json", "tokenizer.json"])
def test_damaged_data_is_refused_or_restored_from_the_hub(half, unbroken, tmp_path, name):
    zero_the_middle(tmp_path / "data" / name)
    refused = snug(*half)
    assert refused.code == 1 and name in refused.err and len(metrics(tmp_path / "run")) == 4
    assert "Restoring the prepared data" in snug(*half, "--hub", tmp_path / "hub").err
    assert_identical(tmp_path / "run", unbroken)


def test_large_data_is_verified_as_it_is_read_and_not_at_the_start(half, unbroken, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "LARGE_BYTES", 0)
    assert "Verifying the data" in snug(*half, "--until-step", 5).err
    real = Engine.step

    def step(engine, batch, number, rate):
        if number == 6:
            (shard := tmp_path / "data/train-00000.bin").write_bytes(bytes(shard.stat().st_size))
        return real(engine, batch, number, rate)

    with monkeypatch.context() as patch:
        patch.setattr(Engine, "step", step)
        stopped = snug(*half)
    assert "Verifying" not in stopped.err and "has been altered. Step 6 is saved" in stopped.err
    assert snug(*half, "--hub", tmp_path / "hub").code == 0
    assert_identical(tmp_path / "run", unbroken)


def test_a_file_that_fails_its_checksum_is_not_uploaded(tmp_path):
    (tmp_path / "file").write_text("changed")
    said, hub = [], Hub(str(tmp_path / "hub"), lambda event: said.append(event.text))
    hub.push("run", tmp_path, ["file"], {}, 1, {"file": "0" * 64})
    assert not hub.flush() and hub.latest("run") is None and "does not match its checksum" in said[-1]


@pytest.mark.parametrize("damage", ["an emptied tokenizer", "another tokenizer", "a dropped layer"])
def test_a_run_of_the_release_has_no_checksums_and_is_still_not_changed(tmp_path, monkeypatch, damage):
    monkeypatch.chdir(shutil.copytree(TESTS / "release/stored", tmp_path / "stored"))
    sound, before = Path("paused/tokenizer/tokenizer.json").read_bytes(), checkpoints(Path("paused"))
    DAMAGES[damage](Path("paused"))
    found = snug("train", "--data", "data", "--out", "paused")
    if damage == "a dropped layer":
        assert "does not describe its checkpoint" in found.err and checkpoints(Path("paused")) == before
        edit_record(Path("paused"), "spec", layers=2)
        assert snug("train", "--data", "data", "--out", "paused").code == 0
    else:
        assert found.code == 0 and Path("paused/tokenizer/tokenizer.json").read_bytes() == sound


@pytest.mark.parametrize("base", ["run", "export"])
@pytest.mark.parametrize("flags", [["--lora-rank", 2], []], ids=["adapter", "every weight"])
def test_a_tuning_run_outlives_the_model_that_it_began_from(half, tmp_path, base, flags):
    exporting = ["export", tmp_path / "run", "--out", tmp_path / "export"]
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"{n}?", "response": "bread"} for n in range(9)])
    tune = ["sft", "--init", tmp_path / base, "--data", rows, "--steps", 4, *flags, *FP32, "--out"]
    hub = ["--hub", tmp_path / "tuned-hub"]
    for line in (
        exporting,
        [*tune, tmp_path / "whole"],
        [*tune, tmp_path / "tuned", "--until-step", 2, *hub],
        half,
        exporting,
    ):
        assert snug(*line).code == 0
    # Here, and from its hub on a blank machine.
    for line in ([*tune, tmp_path / "tuned"], [*tune, tmp_path / "blank", *hub]):
        assert (found := snug(*line)).code == 0, found.err
    for run in ("tuned", "blank"):
        assert_identical(tmp_path / run, tmp_path / "whole")
        assert snuglm.load(tmp_path / run).logits("The").equal(snuglm.load(tmp_path / "whole").logits("The"))


def test_a_checkpoint_that_is_being_read_is_not_pruned(half, tmp_path):
    reader = open_model(str(tmp_path / "run"))
    assert snug(*half, "--until-step", 7).code == 0
    assert reader.weight("model.norm.weight").isfinite().all() and len(checkpoints(tmp_path / "run")) == 3
    del reader
    assert snug(*half).code == 0 and len(checkpoints(tmp_path / "run")) == 2


@pytest.mark.parametrize(
    "line",
    [
        "report run --out run/run.json",
        "export run --out run/tokenizer",
        "export run --out run/checkpoints/step-00000004",
        "export run --out data",
        "report run --out data/train-00000.bin",
        "report run --out link/metrics.jsonl",
        "report run --out hub/snug-hub.json",
        "grow run --layers 3 --out run/tokenizer",
    ],
)
def test_no_output_replaces_what_a_run_needs(half, unbroken, tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    os.symlink("run", "link")
    refused = snug(*line.split(), "--overwrite")
    assert refused.code == 2 and "which needs it" in refused.err and pasted(refused).code == 0
    assert "warning" not in snug(*half).err
    assert_identical(tmp_path / "run", unbroken)


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGXCPU])
def test_every_signal_to_end_saves_first(half, tmp_path, number):
    train = half[:-2]
    assert (
        finish(
            start(
                snug_main, train, tmp_path / "log", signal_at, "snuglm.engine.engine:Engine.step", 2, number
            )
        )
        == 128 + number
    )
    assert checkpoints(tmp_path / "run")[-1].name.endswith("6")


@pytest.mark.parametrize("redirection", ["2>&-", "2>&1 | head -c 1"])
def test_it_trains_on_when_nobody_reads_what_it_prints(half, unbroken, tmp_path, redirection):
    subprocess.run(
        ["sh", "-c", f'"$@" {redirection}', "sh", *SNUG, *map(str, half)], capture_output=True, timeout=120
    )
    assert_identical(tmp_path / "run", unbroken)


@pytest.mark.parametrize("fate", ["renamed", "deleted"])
def test_a_folder_that_goes_away_under_a_live_run_leaves_one_whole_run(
    half, unbroken, tmp_path, monkeypatch, fate
):
    run, moved, real = tmp_path / "run", tmp_path / "moved", Engine.step

    def step(engine, batch, number, rate):
        if number == 6:
            run.rename(moved) if fate == "renamed" else shutil.rmtree(run)
        return real(engine, batch, number, rate)

    monkeypatch.setattr(Engine, "step", step)
    found = snug(*half)
    if fate == "renamed":
        assert not run.exists() and checkpoints(moved)[-1].name.endswith("6") and pasted(found).code == 0
    assert_identical(moved if fate == "renamed" else run, unbroken)
    assert snug("generate", moved if fate == "renamed" else run, "--max-tokens", 2).code == 0


def test_readers_of_a_run_that_saves_every_step_get_whole_checkpoints(prose_data, tmp_path):
    trainer = start(
        snug_main,
        command(prose_data, tmp_path / "run", "--save-every", 1, "--no-compile", steps=10**6),
        tmp_path / "log",
    )
    try:
        wait_for(lambda: has_steps(tmp_path / "run", 2))
        for _ in range(15):
            assert (found := snug("generate", tmp_path / "run", "--max-tokens", 1)).code == 0, found.err
            assert "warning" not in found.err
    finally:
        trainer.kill()


def test_checkpoints_that_cannot_be_written_are_found_at_the_start(prose_data, tmp_path):
    (tmp_path / "checkpoints").write_text("in the way")
    found = snug(*command(prose_data, tmp_path))
    assert found.code == 1 and "Cannot write checkpoints" in found.err and not has_steps(tmp_path, 1)


def test_a_run_that_ends_worse_than_it_began_says_so_each_time(prose_data, unbroken, tmp_path):
    assert not snug(*command(prose_data, unbroken)).json["worse"]
    for _ in range(2):
        found = snug(*command(prose_data, tmp_path, "--lr", 1e3, steps=3))
        assert found.json["worse"] and "ended worse than it began" in found.err


def test_a_slice_of_the_fault_campaign():
    scenarios = ["pretrain", "streamed", "grpo"]
    script = [sys.executable, TESTS.parent / "benchmarks/faults.py", "--faults", "16", "--only", *scenarios]
    done = subprocess.run(script, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0 and "16 faults" in done.stdout, done.stdout + done.stderr
