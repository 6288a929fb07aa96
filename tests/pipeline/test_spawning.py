"""The worker that `snug tune` starts before it has read its flags."""

import subprocess
import sys

import psutil
import pytest
import tiny_families as tiny
from runs import wait_for

from snuglm.pipeline import spawning


@pytest.fixture
def early():
    with spawning.one_early():
        (waiting,) = spawning._waiting
        yield waiting
    assert waiting.process.poll() is not None and not spawning._waiting


def test_it_is_taken_once(early):
    first, second = (spawning.spawn(early.environment) for _ in range(2))
    first.end()
    second.end()
    assert first is early and second is not early


@pytest.mark.parametrize("is_dead", [False, True])
def test_another_is_started_if_it_died_or_has_the_wrong_environment(early, is_dead):
    if is_dead:
        early.process.kill()
        early.process.wait()
    started = spawning.spawn(early.environment | ({} if is_dead else {"RANK": "1"}))
    assert started.process.poll() is None and early.process.poll() is not None
    started.end()


def test_it_ends_if_its_parent_is_killed_before_the_order():
    code = (
        "from snuglm.pipeline import spawning\n"
        "with spawning.one_early(): print(spawning._waiting[0].process.pid, flush=True); input()"
    )
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", code], stdin=pipe, stdout=pipe) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        parent.kill()

    def has_ended():
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(has_ended)
    assert has_ended()


def test_the_command_trains_in_it(tmp_path):
    tiny.tiny_model(tmp_path / "model", "qwen3")
    (rows := tmp_path / "rows.csv").write_text("prompt,reply\nThe miller,sleeps\nThe baker,wakes\n")
    code = (
        "from snuglm.cli.main import main; from snuglm.pipeline import spawning as s; real = s._started\n"
        "s._started = lambda *given: print('Started', *given[1:]) or real(*given); main()"
    )
    flags = tmp_path / "model", rows, "--steps", "2", "--device", "cpu", "--out", tmp_path / "run"
    lines = subprocess.check_output([sys.executable, "-c", code, "tune", *flags], text=True).splitlines()
    assert [line for line in lines if line.startswith("Started")] == ["Started --early"]
    assert (tmp_path / "run/export/model.safetensors").exists()


@pytest.mark.parametrize("is_own", [False, True])
def test_only_a_worker_keeps_objects_from_the_collector(is_own):
    code = (
        "import gc; from snuglm.core.imports import *\n"
        f"{is_own} and own_the_process(); gc.freeze(); before = gc.get_freeze_count()\n"
        "import_for_good('asyncio'); print(gc.get_freeze_count() > before, gc.isenabled())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == [str(is_own), "True"]
