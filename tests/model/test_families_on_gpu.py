"""The families that transformers runs, on a real GPU."""

import pytest
import torch
from runs import metrics
from support import snug

DEVICE = getattr(torch.accelerator.current_accelerator(check_available=True), "type", None)
pytestmark = pytest.mark.skipif(DEVICE is None, reason="needs a GPU")
FAMILIES = [
    "qwen3_moe",
    "qwen3_5_text",
    "gemma3_text",
    "mistral",
    "phi3",
    "lfm2",
    "granitemoehybrid",
    "gpt_oss",
    "gpt2",
    "gpt_neox",
]


@pytest.mark.parametrize("family", FAMILIES)
def test_it_tunes_and_generates_as_on_the_cpu(tmp_path, family):
    tiny = pytest.importorskip("tiny_families")  # It needs the extra `dev`.
    tiny.tiny_model(model := tmp_path / "model", family)
    rows, losses = tiny.conversations(tmp_path / "rows.jsonl"), []
    for name, device, precision in (
        ("exact", "cpu", "fp32"),
        ("usual", DEVICE, "auto"),
        ("half", DEVICE, "fp16"),
    ):
        flags = [
            "--lora-rank",
            4,
            "--steps",
            3,
            "--batch-size",
            3,
            "--device",
            device,
            "--precision",
            precision,
        ]
        assert snug(
            "sft", "--init", model, "--data", rows, "--out", tmp_path / name, "--nproc", 1, *flags, "--json"
        ).json
        losses.append([row["loss"] for row in metrics(tmp_path / name)])
    assert losses[1:] == [pytest.approx(losses[0], rel=0.03)] * 2
    greedy = [
        "generate",
        tmp_path / "exact",
        "--prompt",
        "The miller",
        "--temperature",
        0,
        "--max-tokens",
        3,
        "--json",
    ]
    assert snug(*greedy, "--device", DEVICE).json["text"] == snug(*greedy, "--device", "cpu").json["text"]
