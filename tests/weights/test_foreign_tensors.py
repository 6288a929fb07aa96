"""Checkpoints whose tensors are named or stacked otherwise than the model's."""

import tiny_families as tiny
import transformers
from safetensors.torch import load_file, save_file
from support import snug


def test_the_text_part_of_a_multimodal_checkpoint_tunes_and_exports(tmp_path):
    folder = tmp_path / "model"
    tiny.check_multimodal(folder, tiny.tiny_model(folder, "gemma3", transformers.AutoModelForImageTextToText))


def test_experts_that_are_stored_apart_are_exported_so_and_none_may_be_missing(tmp_path):
    folder = tmp_path / "model"
    tiny.check_export(folder, tiny.tiny_model(folder, "qwen3_moe"))
    weights = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    for lost in ("experts.1.up_proj", "experts.2.down_proj"):
        save_file(
            {k: v for k, v in weights.items() if f"0.mlp.{lost}" not in k}, folder / "model.safetensors"
        )
        outcome = snug("generate", folder)
        assert outcome.code == 2 and "layers.0.mlp.experts" in outcome.err, outcome.err
