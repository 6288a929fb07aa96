"""Whole commands on a real GPU, with CUDA graphs and without."""

import pytest
import torch
from feedback import pair_rows, without_workers, write_pairs, write_prompts, write_rows
from models import reference_model
from runs import SMALL, metrics
from support import snug

from snuglm.model import replayed
from snuglm.pipeline import train as supervisor

pytestmark = pytest.mark.skipif(not torch.cuda.is_available() or torch.version.hip, reason="needs CUDA")


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    reference_model(folder := tmp_path_factory.mktemp("base"))
    return folder


@pytest.fixture
def same_with_graphs(monkeypatch, tmp_path):
    monkeypatch.setattr(supervisor, "launch", supervisor.launch)  # To be put back.
    without_workers()
    replays, replay = [], replayed.ReplayedBlocks.__call__
    monkeypatch.setattr(replayed.ReplayedBlocks, "__call__", lambda *all: replays.append(1) or replay(*all))

    def check(*command, figure="loss", steps=8):
        found = []
        for setting in "01":
            assert not replays
            monkeypatch.setenv("SNUG_CUDA_GRAPHS", setting)
            flags = ["--device", "cuda", "--nproc", 1, "--steps", 8, "--out", tmp_path / setting, "--json"]
            assert snug(*command, *flags).json["step"] == 8
            found.append([row[figure] for row in metrics(tmp_path / setting)][:steps])
        assert replays and found[1] == pytest.approx(found[0], rel=0.02)

    return check


@pytest.mark.parametrize(
    "flags",
    [
        "--context-warmup 0.5 --negatives 64",
        "--dropout 0.1 --micro-batch 2 --precision fp16",
        "--weights-dtype bf16 --optimizer adamw",
    ],
)
def test_pretraining(same_with_graphs, prose_data, flags):
    same_with_graphs("train", "--data", prose_data, *SMALL, *flags.split())


@pytest.mark.parametrize(
    "flags", ["--base-dtype nf4", "--precision fp16 --lora-layers 1", "--precision fp32 --full"]
)
def test_tuning(same_with_graphs, chat_model, tmp_path, flags):
    rows = [{"prompt": row["prompt"], "reply": row["chosen"]} for row in pair_rows()]
    same_with_graphs("tune", chat_model, write_rows(tmp_path / "rows.jsonl", rows), *flags.split())


def test_pairs(same_with_graphs, chat_model, tmp_path):
    same_with_graphs("tune", chat_model, write_pairs(tmp_path), "--max-tokens", 8)


def test_a_reward(same_with_graphs, chat_model, tmp_path):
    """Only the first step, since rounding soon draws other replies."""
    prompts, rewards = write_prompts(tmp_path)
    flags = ["--reward", f"{rewards}:vowels", "--max-tokens", 8, "--precision", "fp32"]
    same_with_graphs("tune", chat_model, prompts, *flags, figure="grad_norm", steps=1)
