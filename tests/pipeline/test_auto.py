"""The whole pipeline, with its real worker processes."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
from hub_servers import BUCKET, huggingface_server, s3_server, use_here
from models import in_transformers
from runs import (
    FP32,
    SMALL,
    assert_close,
    assert_identical,
    checkpoints,
    command,
    finish,
    has_steps,
    signal_at,
    snug_main,
    start,
    wait_for,
)
from support import SNUG, snug

from snuglm.core.errors import OutOfMemory, SnugError
from snuglm.methods import by_command
from snuglm.pipeline import train as supervisor

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="Needs Linux's limits on memory.")


def auto(source, out, *flags, steps=8):
    return ["auto", source, "--out", out, "--vocab-size", 320, *SMALL, "--steps", steps, "--json", *flags]


@pytest.fixture
def in_this_process(monkeypatch):
    """Skips starting a worker, where the worker is not what is tested."""
    from snuglm.training.run import run_training

    def launch(command, job, nproc, report, resolved):
        return vars(run_training(by_command()[command], job, resolved, report))

    monkeypatch.setattr(supervisor, "launch", launch)


@pytest.fixture
def chat_file(tmp_path):
    rows = [{"question": f"Who sells {n}?", "answer": "The miller"} for n in range(3)]
    (tmp_path / "chat.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return tmp_path / "chat.jsonl"


def test_text_becomes_an_export_and_a_rerun_redoes_nothing(prose_folder, tmp_path, in_this_process):
    first = snug(*auto(prose_folder, tmp_path / "run", "--publish", tmp_path / "public")).json
    assert in_transformers(first["export"]).num_parameters() == first["parameters"]
    assert (tmp_path / "public/README.md").is_file() and (tmp_path / "run/report.html").is_file()
    kept = [
        path for path in (tmp_path / "run").rglob("*") if path.suffix in (".bin", ".safetensors", ".jsonl")
    ]
    times = [path.stat().st_mtime_ns for path in kept]
    again = snug(*auto(prose_folder, tmp_path / "run")).json
    assert again["samples"] == first["samples"] != [] and again["export"] == first["export"]
    assert [path.stat().st_mtime_ns for path in kept] == times
    changed = snug(*auto(prose_folder, tmp_path / "run", "--exclude", "3.txt"))
    assert changed.code == 2 and [path.stat().st_mtime_ns for path in kept] == times


def test_a_larger_shape_grows_the_model_first(prose_folder, tmp_path, chat_file, in_this_process):
    small = snug(*auto(prose_folder, tmp_path / "small", steps=40)).json
    grow = ["auto", prose_folder, "--init", tmp_path / "small", "--layers", 3, "--width", 64, "--context", 64]
    grow += ["--steps", 4, "--batch-size", 4, "--out", tmp_path / "large", "--chat", chat_file, "--json"]
    large = snug(*grow).json
    assert large["parameters"] > 2 * small["parameters"] and large["val_loss"] < small["val_loss"] + 0.4
    assert (
        snug("chat", large["export"], "--prompt", "Who sells 1?", "--temperature", 0).out.strip()
        == "The miller"
    )
    assert snug(*grow).json["status"] == "done"


def test_bad_conversations_are_found_before_training(prose_folder, tmp_path):
    (tmp_path / "chat.jsonl").write_text('{"colour": "red"}\n')
    refused = snug(*auto(prose_folder, tmp_path / "run", "--chat", tmp_path / "chat.jsonl"))
    assert refused.code == 2 and "colour" in refused.err and not (tmp_path / "run").exists()


def test_the_pipeline_is_relayed_through_a_hub(prose_folder, tmp_path, chat_file, in_this_process):
    source, run, hub = tmp_path / "text", tmp_path / "run", ["--hub", tmp_path / "hub"]
    shutil.copytree(prose_folder, source)
    flags = ["--chat", chat_file, "--context", 64]
    assert snug(*auto(source, tmp_path / "unbroken", *flags)).code == 0
    relayed = auto(source, run, *flags, *hub)

    assert snug(*relayed, "--until-step", 3).json["export"] is None
    other = snug(*auto(source, tmp_path / "other", *hub, "--exclude", "3.txt"))
    assert other.code == 2 and "different run" in other.err and not (tmp_path / "other/data").exists()
    shutil.rmtree(run), shutil.rmtree(source)
    before = set((tmp_path / "hub").rglob("*"))
    # Killed with some files of a snapshot uploaded, and its manifest not.
    cut_off = command(run / "data", run, "--context", 64, "--until-step", 5, *hub)
    upload = "snuglm.store.hub.folder_backend:FolderBackend._write"
    assert finish(start(snug_main, cut_off, None, signal_at, upload, 3)) == -signal.SIGKILL
    assert {path.suffix for path in set((tmp_path / "hub").rglob("*")) - before} == {".bin"}

    legs = []
    for pause in (["--until-step", 8, "--stop-after", 1e-6],) * 7 + ([],):
        shutil.rmtree(run)
        legs.append(snug(*relayed, *pause))
        assert "Restoring step" in legs[-1].err and "Training a tokenizer" not in legs[-1].err
    assert legs[-2].json["chat"]["step"] == 3 and legs[-1].json["status"] == "done"
    assert_identical(run, tmp_path / "unbroken"), assert_identical(run / "chat", tmp_path / "unbroken/chat")
    exports = [folder / "export/model.safetensors" for folder in (run, tmp_path / "unbroken")]
    assert exports[0].read_bytes() == exports[1].read_bytes()


def test_a_hub_replaces_an_older_or_ruined_run_and_refuses_a_different_one(prose_data, tmp_path):
    hub = ["--hub", tmp_path / "hub"]
    for name, step in (("old", 2), ("new", 5), ("ruined", 6)):
        assert snug(*command(prose_data, tmp_path / name, *hub, "--until-step", step)).code == 0
    for folder in checkpoints(tmp_path / "ruined"):
        (folder / "manifest.json").write_text("{")
    assert "Restoring step 6" in snug(*command(prose_data, tmp_path / "ruined", *hub, "--until-step", 6)).err
    assert "from step 6" in snug(*command(prose_data, tmp_path / "old", *hub)).err
    assert snug(*command(prose_data, tmp_path / "new")).code == 0
    assert_identical(tmp_path / "old", tmp_path / "new")
    other = snug(*command(prose_data, tmp_path / "other", *hub, "--seed", 5))
    assert other.code == 2 and "different run" in other.err and checkpoints(tmp_path / "other") == []
    assert "inside --out" in snug(*command(prose_data, tmp_path / "x", "--hub", tmp_path / "x/hub")).err


@pytest.mark.parametrize("service", ["s3", "hf"])
def test_a_run_moves_through_a_service(prose_data, tmp_path, monkeypatch, service):
    with s3_server() if service == "s3" else huggingface_server() as server:
        use_here(monkeypatch, server)
        hub = ["--hub", f"s3://{BUCKET}/run" if service == "s3" else "hf://someone/run"]
        monkeypatch.setenv("SNUG_HUB_PATIENCE", "5")
        if service == "hf":
            server.fail(503, times=1, on="/commit/")
        assert snug(*command(prose_data, tmp_path / "first", *hub, "--until-step", 4)).code == 0
        assert "Restoring step 4" in snug(*command(tmp_path / "data", tmp_path / "second", *hub)).err
    assert snug(*command(prose_data, tmp_path / "unbroken")).code == 0
    assert_identical(tmp_path / "second", tmp_path / "unbroken")


@pytest.fixture
def started():
    """Starts `snug`, and returns it once it is training."""
    processes = []

    def begin(arguments, run):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        processes.append(psutil.Popen([*SNUG, *map(str, arguments)], start_new_session=True, **pipes))
        wait_for(lambda: has_steps(run, 2) or processes[-1].poll() is not None, 120)
        return processes[-1]

    yield begin
    for process in processes:
        if process.poll() is None:
            process.kill()
        process.communicate()


def test_a_killed_worker_is_started_again_with_half_the_micro_batch(
    prose_folder, prose_data, tmp_path, started
):
    flags = ["--batch-size", 8, "--micro-batch", 8, "--save-every", 1, "--optimizer", "adamw", *FP32]
    parent = started(auto(prose_folder, tmp_path / "run", *flags, steps=40), tmp_path / "run")
    (worker,) = parent.children()
    worker.kill()
    out, err = parent.communicate(timeout=120)
    assert parent.returncode == 0 and "micro-batch 4 x 2" in err, err
    assert json.loads(out)["execution"]["micro_batch"] == 4
    assert snug(*command(prose_data, tmp_path / "unbroken", *flags, steps=40)).code == 0
    assert_close(tmp_path / "run", tmp_path / "unbroken")


@linux_only
def test_a_real_allocation_failure_is_recovered_and_remembered(prose_folder, prose_data, tmp_path):
    import resource

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (900 * 2**20,) * 2)

    # About a gigabyte of activations, at little arithmetic.
    flags = ["--width", 8, "--mlp", 8192, "--batch-size", 128, "--optimizer", "adamw", *FP32]
    line = [*SNUG, *map(str, auto(prose_folder, tmp_path / "run", *flags, "--micro-batch", 128, steps=2))]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(
        [*line, "--until-step", "1"], preexec_fn=cap, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0 and "Out of memory. Trying again" in done.stderr, done.stderr
    lowered = json.loads(done.stdout)["execution"]["micro_batch"]
    rest = snug(*command(prose_data, tmp_path / "run", *flags, "--micro-batch", 128, steps=2)).json
    assert rest["execution"]["micro_batch"] == lowered < 128
    assert snug(*command(prose_data, tmp_path / "unbroken", *flags, "--micro-batch", 8, steps=2)).code == 0
    assert_close(tmp_path / "run", tmp_path / "unbroken")


def test_only_out_of_memory_is_retried_and_the_end_says_what_would_fit(
    prose_folder, tmp_path, in_this_process, monkeypatch
):
    tried = []

    def failing(error):
        def step(engine, *arguments):
            tried.append((engine.execution.micro_batch, engine.execution.recompute_layers))
            raise error

        monkeypatch.setattr("snuglm.engine.engine.Engine.step", step)
        return snug(*auto(prose_folder, tmp_path / "run", "--batch-size", 4))

    assert failing(SnugError("The disk is on fire.")).code == 1 and len(tried) == 1
    assert failing(RuntimeError("shapes do not match")).code == 1 and len(tried) == 2
    last = failing(RuntimeError("HIP out of memory. Tried to allocate 2 GiB"))
    assert tried[2:] == [(4, 0), (2, 0), (1, 0), (1, 2)]
    assert last.code == OutOfMemory.exit_code and "nothing left to lower" in last.err and "fit" in last.err


def test_train_refuses_what_cannot_fit_and_auto_lowers_it(
    prose_folder, prose_data, tmp_path, in_this_process
):
    flags = ["--batch-size", 1024, "--micro-batch", 1024, "--memory-limit", "330MiB"]
    refused = snug(*command(prose_data, tmp_path / "train", *flags, steps=1))
    assert refused.code == 2 and "would fit with --micro-batch" in refused.err
    assert (
        snug(*auto(prose_folder, tmp_path / "auto", *flags, steps=1)).json["execution"]["micro_batch"] < 1024
    )
    assert snug(*auto(prose_folder, tmp_path / "none", "--memory-limit", "50MiB")).code == 2


def test_ctrl_c_saves_several_workers_and_a_dead_one_stops_all(prose_data, tmp_path, started):
    endless = command(prose_data, tmp_path, "--nproc", 2, "--no-compile", steps=10**6)
    parent = started(endless, tmp_path)
    os.killpg(parent.pid, signal.SIGINT)  # As a terminal does.
    out, err = parent.communicate(timeout=60)
    assert parent.returncode == 130 and err.count("Model:") == 1, err
    step = json.loads(out)["step"]
    assert checkpoints(tmp_path)[-1].name == f"step-{step:08}"

    parent = started(endless, tmp_path)
    wait_for(lambda: has_steps(tmp_path, step + 2))
    workers = sorted(parent.children(), key=lambda worker: worker.environ()["RANK"])
    workers[1].kill()
    out, err = parent.communicate(timeout=60)
    assert parent.returncode == 1 and "Worker 1 was killed" in err and not workers[0].is_running()


def test_a_request_to_stop_that_comes_after_the_save_does_not_lose_the_result(prose_data, tmp_path, started):
    parent = started(command(prose_data, tmp_path, "--nproc", 2, "--no-compile", steps=10**6), tmp_path)
    first, second = sorted(parent.children(), key=lambda worker: worker.environ()["RANK"])
    second.terminate()
    deadline = time.monotonic() + 60
    while parent.poll() is None and not checkpoints(tmp_path) and time.monotonic() < deadline:
        time.sleep(0.001)
    with contextlib.suppress(psutil.NoSuchProcess):
        while first.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
            first.terminate()
            time.sleep(0.001)
    out, err = parent.communicate(timeout=60)
    assert parent.returncode == 143, err
    assert checkpoints(tmp_path)[-1].name == f"step-{json.loads(out)['step']:08}"


def test_workers_do_not_outlive_a_killed_parent(prose_folder, tmp_path, started):
    parent = started(auto(prose_folder, tmp_path, "--no-compile", steps=10**6), tmp_path)
    (worker,) = parent.children()
    parent.kill()
    wait_for(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE, 20)
    assert (
        snug(*command(tmp_path / "data", tmp_path, "--no-compile", "--until-step", 1, steps=10**6)).code == 0
    )
