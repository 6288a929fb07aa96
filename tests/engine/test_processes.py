"""Several real processes on gloo."""

import json
import socket
import subprocess
import sys

import pytest
from engines import overflow_on_the_last_process, polyak_steps_as_in_one_process
from runs import FP32, assert_close, command, in_processes, run_commands, tensors
from support import snug

# Seven sequences and widths of 40 and 104 divide evenly neither by two nor by three.
UNEVEN = ["--batch-size", 7, "--width", 40, "--mlp", 104, "--micro-batch", 3, *FP32]


def test_two_processes_equal_one(prose_data, tmp_path):
    recipes = {
        "muon": ["--dropout", 0.1, "--negatives", 8],
        "priors": ["--priors", "--heads", 2],
        "adamw": ["--optimizer", "adamw", "--tie", "--negatives", 8],
        "lion": ["--optimizer", "lion"],
        "early": ["--in-backward", "--micro-batch", 7, "--tie", "--grad-checkpoint"],
    }
    together = []
    for name, flags in recipes.items():
        assert snug(*command(prose_data, tmp_path / name, *UNEVEN, *flags, steps=4)).code == 0
        for mode in ("--shard",) if name == "early" else ("--shard", "--no-shard"):
            together.append((name, tmp_path / f"{name}{mode}", [*UNEVEN, *flags, mode]))
    in_processes(
        2, tmp_path, run_commands, *(command(prose_data, out, *flags, steps=4) for _, out, flags in together)
    )
    for name, out, _ in together:
        assert_close(out, tmp_path / name)


def test_a_run_relayed_through_two_three_and_one_equals_an_unbroken_one(prose_data, tmp_path):
    unbroken, relayed = tmp_path / "unbroken", tmp_path / "relayed"
    whole = snug(*command(prose_data, unbroken, *UNEVEN, steps=6)).json
    in_processes(2, tmp_path, run_commands, command(prose_data, relayed, *UNEVEN, "--until-step", 2, steps=6))
    sharded = command(prose_data, relayed, *UNEVEN, "--until-step", 4, "--shard", steps=6)
    in_processes(3, tmp_path, run_commands, sharded)
    assert snug("generate", relayed, "--max-tokens", 3).code == 0
    last = snug(*command(prose_data, relayed, *UNEVEN, steps=6)).json
    assert last["val_loss"] == pytest.approx(whole["val_loss"], rel=1e-4)
    assert_close(relayed, unbroken)


def test_adapters_train_sharded_and_in_some_blocks(prose_data, tmp_path):
    assert snug(*command(prose_data, tmp_path / "base", "--layers", 2, steps=2)).code == 0
    rows = [{"prompt": "The miller " * (n % 3 + 1), "response": f"paints {n}"} for n in range(9)]
    (tmp_path / "chat.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    tune = ["sft", "--init", tmp_path / "base", "--data", tmp_path / "chat.jsonl", "--lora-rank", 3]
    tune += ["--steps", 3, "--batch-size", 3, "--context", 64, "--weights-dtype", "bf16", "--micro-batch", 1]
    blocks = {"all": tune, "last": [*tune, "--lora-layers", 1]}
    ways = [("all", "--shard"), ("last", "--shard"), ("last", "--no-shard")]
    for name, line in blocks.items():
        assert snug(*line, "--out", tmp_path / name).code == 0
    lines = ([*blocks[name], "--out", tmp_path / (name + mode), mode] for name, mode in ways)
    in_processes(2, tmp_path, run_commands, *lines)
    for name, mode in ways:
        assert_close(tmp_path / (name + mode), tmp_path / name, 0.02)


def test_whitening_and_polyak_steps_are_the_same_sharded_and_replicated(tmp_path):
    in_processes(2, tmp_path, polyak_steps_as_in_one_process)


def test_an_overflow_on_one_process_makes_all_skip(tmp_path):
    in_processes(2, tmp_path, overflow_on_the_last_process)


def test_the_loss_scale_survives_a_resume(prose_data, tmp_path, monkeypatch):
    monkeypatch.setattr("snuglm.optim.scaler.FIRST_SCALE", 2.0**24)
    train = command(prose_data, tmp_path, "--precision", "fp16", steps=20)
    assert snug(*train, "--until-step", 12).code == 0
    lowered = tensors(tmp_path)["state/loss_scaler/scale"].item()
    assert snug(*train, "--until-step", 13).code == 0
    assert lowered / 2 <= tensors(tmp_path)["state/loss_scaler/scale"].item() <= lowered < 2**23
    assert snug(*train, "--precision", "fp32").json["status"] == "done"


def test_two_torchrun_agents_act_as_two_machines(prose_data, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    agents = []
    for node in range(2):
        (tmp_path / f"machine{node}").mkdir()
        line = [*torchrun, f"--master-port={port}", f"--node-rank={node}", "-m", "snuglm"]
        line += map(str, command(prose_data, "run", "--shard", *FP32, steps=3))
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        agents.append(subprocess.Popen(line, cwd=tmp_path / f"machine{node}", **pipes))
    try:
        (out, err), (other_out, other_err) = (agent.communicate(timeout=200) for agent in agents)
    finally:
        for agent in agents:
            agent.terminate()
    assert [agent.returncode for agent in agents] == [0, 0], err + other_err
    assert json.loads(out)["execution"]["nproc"] == 2 and "FSDP2" in err
    assert other_out == "" and "Training" not in other_err and not list((tmp_path / "machine1").iterdir())
    assert snug(*command(prose_data, tmp_path / "alone", *FP32, steps=3)).code == 0
    assert_close(tmp_path / "machine0/run", tmp_path / "alone")
