"""What trains does so in a process that began with the allocator's settings."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from snuglm.cli.main import TAKE_STEPS
from snuglm.methods import METHODS
from snuglm.pipeline import launch
from snuglm.runtime import host
from snuglm.runtime.parent import child_environment

SNUG = str(Path(sys.executable).with_name("snug"))


@pytest.fixture(autouse=True)
def unset(monkeypatch):
    monkeypatch.delenv("GLIBC_TUNABLES", raising=False)
    if not host.tidy_heap_environment():
        pytest.skip("Only glibc, on a machine without a GPU, has such settings.")


def began_with(process):
    """glibc may cut the settings apart at their colons."""
    return b"GLIBC_TUNABLES=glibc.malloc.tcache_count=0" in Path(f"/proc/{process.pid}/environ").read_bytes()


@pytest.mark.parametrize(
    ("program", "own", "restarts"),
    [([SNUG], None, True), ([sys.executable, "-P", "-m", "snuglm"], None, True), ([SNUG], "", False)],
)
def test_the_program_restarts_under_its_name_unless_the_user_has_settings(tmp_path, program, own, restarts):
    os.mkfifo(config := tmp_path / "flags.toml")
    environment = os.environ | ({} if own is None else {"GLIBC_TUNABLES": own})
    command = [*program, "train", "--config", str(config)]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as child:
        with config.open("w") as waiting:
            assert began_with(child) == restarts
            process = psutil.Process(child.pid)
            assert process.name() == Path(program[0]).name and process.cmdline()[-len(command) :] == command
            waiting.write("nonsense = 1")
        assert "nonsense" in child.stderr.read() and child.wait() == 2


HEAPS = """
import ctypes, threading
from snuglm.pipeline import worker

def results(order, report):
    (thread := threading.Thread(target=bytearray, args=(4096,))).start()
    thread.join()
    ctypes.CDLL(None).malloc_stats()
    yield None

worker._results = results
worker.main()
"""


@pytest.mark.parametrize(("threads", "is_one"), [(2, True), (16, False)])
def test_a_worker_that_may_run_lanes_has_one_heap_from_its_first_thread_on(tmp_path, threads, is_one):
    order = json.dumps({"job": {}, "stop_file": str(tmp_path / "stop")})
    environment = child_environment() | {"OMP_NUM_THREADS": str(threads)}
    command = [sys.executable, "-c", HEAPS]
    said = subprocess.run(command, input=order, env=environment, capture_output=True, text=True, check=True)
    assert "Arena 0" in said.stderr and ("Arena 1" not in said.stderr) == is_one


@pytest.mark.parametrize("wrapped", [[], [SNUG]])
def test_another_program_that_calls_main_runs_once(tmp_path, wrapped):
    (script := tmp_path / "own.py").write_text(
        "import sys, snuglm.cli.main as m; print('mine', flush=True); sys.argv = sys.argv[-3:]; m.main()"
    )
    printed = subprocess.check_output([sys.executable, script, *wrapped, "train", "--help"], text=True)
    assert printed.count("mine\n") == 1 and "usage: snug train" in printed


def test_a_worker_has_the_settings(tmp_path, monkeypatch):
    def started(command, env, **_):
        raise LookupError(env["GLIBC_TUNABLES"])

    monkeypatch.setattr(subprocess, "Popen", started)
    with pytest.raises(LookupError, match=host.TIDY_HEAP):
        launch._start(0, 1, tmp_path, "")


def test_every_method_with_a_command_of_its_own_restarts():
    assert {each.command for each in METHODS if not each.stage_of_tune} <= set(TAKE_STEPS)
