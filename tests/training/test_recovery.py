"""Kills, signals, damage and full disks. Each must end in the weights of an unbroken run."""

import json
import os
import shutil
import signal

import pytest
import torch
from runs import (
    assert_identical,
    checkpoints,
    command,
    finish,
    has_steps,
    interrupt_twice,
    limit_file_size,
    metrics,
    signal_at,
    snug_main,
    start,
    tensors,
    wait_for,
)
from support import snug

from snuglm.engine.engine import Engine
from snuglm.training.health import HealthCheck


@pytest.fixture(scope="module")
def unbroken(prose_data, tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken")
    assert snug(*command(prose_data, run)).code == 0
    return run


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def train(prose_data, run):
    return command(prose_data, run, "--save-every", 2)


def recovered(train, run, unbroken):
    outcome = snug(*train)
    assert outcome.json["status"] == "done"
    assert_identical(run, unbroken)
    assert not list(run.rglob("*partial*"))
    return outcome


KILL_POINTS = [
    ("snuglm.store.run:RunFolder.write_record", 1),
    ("snuglm.engine.engine:Engine.step", 2),
    ("snuglm.store.metrics:MetricsLog.sync", 3),
    ("snuglm.store.checkpoint:sha256_of", 5),
    ("snuglm.store.checkpoint:write_versioned", 3),
    *(("os:replace", call) for call in range(1, 14)),
    ("snuglm.store.checkpoint_folder:CheckpointFolder.prune", 3),
    ("snuglm.store.checkpoint_folder:remove", 1),
]


@pytest.mark.parametrize(("target", "call"), KILL_POINTS)
def test_a_kill_at_any_point_of_a_save(train, run, unbroken, target, call):
    assert finish(start(snug_main, train, None, signal_at, target, call)) == -signal.SIGKILL
    recovered(train, run, unbroken)


def flip(path, at):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "cut": lambda path: os.truncate(path, path.stat().st_size // 2),
    "missing": lambda path: path.unlink(),
    "flipped": lambda path: flip(path, -20),
}


@pytest.mark.parametrize("file", ["weights-00000.safetensors", "state-00000.safetensors", "manifest.json"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_set_aside(train, run, unbroken, damage, file):
    assert snug(*train, "--until-step", 6).code == 0
    DAMAGE[damage](checkpoints(run)[-1] / file)
    assert "Using step 4" in recovered(train, run, unbroken).err
    assert (run / "checkpoints/damaged-00000006").is_dir()


def test_with_no_sound_checkpoint_it_never_starts_afresh(train, run):
    assert snug(*train, "--until-step", 4).code == 0
    for folder in checkpoints(run):
        flip(folder / "weights-00000.safetensors", -1)
    for _ in range(2):
        refused = snug(*train)
        assert refused.code == 1 and "No checkpoint" in refused.err
    assert len(metrics(run)) == 4 and len(checkpoints(run)) == 2


def test_a_newer_format_is_refused(train, run):
    assert snug(*train, "--until-step", 2).code == 0
    for path in (checkpoints(run)[-1] / "manifest.json", run / "run.json"):
        before = path.read_text()
        path.write_text(json.dumps(json.loads(before) | {"version": 99}))
        refused = snug(*train)
        assert refused.code == 2 and "Upgrade" in refused.err
        path.write_text(before)


def test_a_failed_write_names_the_cause_and_spoils_nothing(train, run, unbroken, tmp_path):
    assert snug(*train, "--until-step", 4).code == 0
    assert finish(start(snug_main, train, tmp_path / "log", limit_file_size, 50_000)) == 1
    assert "File too large" in (tmp_path / "log").read_text()
    assert [path.name[-1] for path in sorted((run / "checkpoints").iterdir())] == ["2", "4"]
    recovered(train, run, unbroken)


def test_free_space_is_checked_before_training(train, run, monkeypatch):
    usage = shutil.disk_usage("/")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=1000))
    refused = snug(*train)
    assert refused.code == 1 and "disk space" in refused.err and not has_steps(run, 1)


@pytest.mark.parametrize(
    ("number", "target", "call", "step"),
    [
        (signal.SIGTERM, "snuglm.engine.engine:Engine.step", 3, 3),
        (signal.SIGINT, "snuglm.engine.engine:Engine.step", 5, 5),
        (signal.SIGTERM, "snuglm.training.validation:Validator.score", 2, 8),
        (signal.SIGTERM, "snuglm.store.checkpoint:write_versioned", 1, 3),
    ],
)
def test_a_signal_finishes_the_step_and_saves(train, run, unbroken, tmp_path, number, target, call, step):
    assert finish(start(snug_main, train, tmp_path / "log", signal_at, target, call, number)) == 128 + number
    result = json.loads((tmp_path / "log").read_text().splitlines()[-1])
    assert (result["status"], result["step"]) == ("paused", step)
    assert checkpoints(run)[-1].name == f"step-{step:08}"
    recovered(train, run, unbroken)


def test_sigterm_while_building_stops_at_once(train, run, unbroken):
    building = "snuglm.engine.build:empty_model"
    assert finish(start(snug_main, train, None, signal_at, building, 1, signal.SIGTERM)) == 143
    assert not has_steps(run, 1)
    recovered(train, run, unbroken)


def test_a_second_ctrl_c_does_not_wait_for_the_save(train, run):
    assert finish(start(snug_main, train, None, interrupt_twice)) == 130
    assert checkpoints(run) == []


def test_a_second_process_is_refused_and_a_dead_one_is_not_in_the_way(prose_data, run):
    endless = command(prose_data, run, "--no-compile", steps=10**6)
    first = start(snug_main, endless)
    try:
        wait_for(lambda: has_steps(run, 1))
        second = snug(*endless)
    finally:
        first.kill()
    assert second.code == 2 and "Another process" in second.err
    assert finish(first) == -signal.SIGKILL and snug(*endless, "--until-step", 1).code == 0


def test_stop_after_pauses_saved(prose_data, run):
    result = snug(*command(prose_data, run, "--stop-after", 0.01, "--no-compile", steps=10**6)).json
    assert result["status"] == "paused" and checkpoints(run)[-1].name == f"step-{result['step']:08}"


def test_a_loss_that_stays_non_finite_stops_with_the_last_good_checkpoint(prose_data, run, monkeypatch):
    step = Engine.step

    def ruined(engine, batch, number, rate):
        if number == 5:
            engine.model.model.norm.weight.detach().fill_(torch.nan)
        return step(engine, batch, number, rate)

    monkeypatch.setattr(Engine, "step", ruined)
    for steps in (6, 40):
        stopped = snug(*command(prose_data, run / str(steps), "--save-every", 1, steps=steps))
        assert stopped.code == 1 and "step 4 is kept" in stopped.err and "--lr" in stopped.err
        assert all(tensor.isfinite().all() for tensor in tensors(run / str(steps)).values())
    assert metrics(run / "40")[-1]["loss"] is None


def test_a_sudden_slowdown_is_explained_once():
    events = []
    watch = HealthCheck(False, events.append, 0)
    for seconds in [9.0, *[1.0] * 30, 20.0, *[1.2] * 10]:
        watch.timing(seconds)
    assert events == []
    for _ in range(20):
        watch.timing(10.0)
    assert len(events) == 1 and "10 times slower" in events[0].text and "system RAM" in events[0].text
