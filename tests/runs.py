"""Small training runs, and real processes to run them in."""

import importlib
import json
import multiprocessing
import os
import signal
import sys
import time

import torch
from safetensors.torch import load_file

from snuglm.cli import main as cli

# For runs that are compared within rounding, since a CPU that has bf16 would take it.
FP32 = ["--precision", "fp32", "--muon-precision", "fp32"]
SMALL = ["--layers", 2, "--width", 32, "--context", 32, "--batch-size", 6]

# Children are forked from a server that has imported torch, which saves seconds on each.
if "forkserver" in multiprocessing.get_all_start_methods():
    PROCESSES = multiprocessing.get_context("forkserver")
    PROCESSES.set_forkserver_preload(["snuglm.training.run", "torch.distributed.fsdp", "torch._dynamo"])
else:
    PROCESSES = multiprocessing.get_context("spawn")


def command(data, out, *flags, steps=8):
    return ["train", "--data", data, "--out", out, *SMALL, "--steps", steps, "--json", *flags]


def checkpoints(run):
    return sorted((run / "checkpoints").glob("step-*"))


def tensors(run):
    """The newest checkpoint, read without snuglm."""
    found = {}
    for file in checkpoints(run)[-1].glob("*.safetensors"):
        found |= load_file(file)
    return found


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def assert_identical(run, other):
    ours, theirs = tensors(run), tensors(other)
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if not torch.equal(ours[name], theirs[name])] == []
    assert [(row["step"], row["loss"]) for row in metrics(run)] == [
        (row["step"], row["loss"]) for row in metrics(other)
    ]


def assert_close(run, other, tolerance=2e-3):
    """By each tensor's norm, since a rounding error can flip the sign of a single Lion update."""
    ours, theirs = tensors(run), tensors(other)
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        slack = 10 if tensor.dtype == torch.bfloat16 else 1
        assert (ours[name].float() - tensor.float()).norm() <= slack * tolerance * tensor.float().norm(), name
    assert [row["step"] for row in metrics(run)] == [row["step"] for row in metrics(other)]


def start(target, *arguments):
    process = PROCESSES.Process(target=target, args=arguments, daemon=True)
    process.start()
    return process


def finish(process, seconds=120):
    process.join(seconds)
    assert process.exitcode is not None, "The process did not end."
    return process.exitcode


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "Waited in vain."
        time.sleep(0.02)


def has_steps(run, count):
    path = run / "metrics.jsonl"
    return path.exists() and path.read_bytes().count(b"\n") >= count


def snug_main(arguments, log=None, before=None, *setup):
    """The real entry point, after `before(*setup)` has arranged some trouble."""
    if log:
        sys.stdout = sys.stderr = open(log, "w", buffering=1)  # noqa: SIM115
    if before:
        before(*setup)
    sys.argv = ["snug", *map(str, arguments)]
    cli.main()


def signal_at(target, call, number=None):
    """Send this process a signal, or SIGKILL, just before the nth call of a function, named `module:path`."""
    module, _, path = target.partition(":")
    *owners, name = path.split(".")
    owner = importlib.import_module(module)
    for part in owners:
        owner = getattr(owner, part)
    real, calls = getattr(owner, name), []

    def counted(*arguments, **options):
        calls.append(1)
        if len(calls) == call:
            os.kill(os.getpid(), number or signal.SIGKILL)
        return real(*arguments, **options)

    setattr(owner, name, counted)
    if number and signal.getsignal(number) is signal.SIG_IGN:  # As when the tests run under nohup or `&`.
        signal.signal(number, signal.SIG_DFL)


def _as_rank(rank, size, meeting, work, arguments):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", meeting.as_uri(), world_size=size, rank=rank)
    work(*arguments)
    torch.distributed.barrier()


def in_processes(size, folder, work, *arguments):
    """Call `work` in each of several processes joined by gloo."""
    meeting = folder / f"meeting-{time.monotonic_ns()}"
    processes = [start(_as_rank, rank, size, meeting, work, arguments) for rank in range(size)]
    try:
        wait_for(lambda: any(p.exitcode for p in processes) or all(p.exitcode == 0 for p in processes), 200)
        assert [process.exitcode for process in processes] == [0] * size
    finally:
        for process in processes:
            process.kill()


def run_commands(*commands):
    for arguments in commands:
        assert cli.run([*map(str, arguments), "--debug"]) == 0


def interrupt_twice():
    signal_at("snuglm.engine.engine:Engine.step", 1, signal.SIGINT)
    signal_at("snuglm.store.checkpoint:write_versioned", 1, signal.SIGINT)


def limit_file_size(size):
    """Writes beyond this size fail, as they would on a full disk."""
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
