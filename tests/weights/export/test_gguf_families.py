"""Each family's GGUF, judged by the real llama.cpp. benchmarks/gguf_families.py also chats with them."""

import gguf
import pytest
import transformers
from gguf_models import CASES, check_in_llama_cpp, exported, rope, write_case
from llama_cpp import llama, llama_ids
from models import edit_json, reference_model, small_tokenizer
from support import snug

from snuglm.store import tensors
from snuglm.weights.export.gguf_families import FAMILIES

pytestmark = pytest.mark.usefixtures("converts_here")
# The others differ from one of these in a few settings, and are left to the benchmark.
QUICK = (
    *("ministral 3", "smollm3", "qwen2 mixture", "qwen3 mixture", "qwen3.5", "phi-3", "phi-4-mini"),
    *("gemma 2", "gemma 3", "gemma 4", "olmo 3"),
)


def test_every_family_has_a_model():
    assert {case.family for case in CASES.values()} == FAMILIES.keys()


@pytest.mark.parametrize("name", QUICK)
def test_llama_cpp_gives_the_ids_and_logits_of_transformers(tmp_path, monkeypatch, name):
    model, tokenizer = write_case(tmp_path / "model", name)
    monkeypatch.setattr(tensors, "PIECE", 3200)  # Pieces then end within tensors, and within experts.
    check_in_llama_cpp(exported(tmp_path / "model", tmp_path / "m.gguf"), model, tokenizer)
    if name == "gemma 3":
        assert "-> '  '" in llama("tokenize", tmp_path / "m.gguf", "-p", "  ")
    if name == "phi-4-mini":
        assert "PARAMETER num_ctx 256\n" in (tmp_path / "Modelfile").read_text()


def test_another_family_is_pointed_to_the_hugging_face_export(tmp_path):
    config = transformers.GPT2Config(vocab_size=384, n_embd=16, n_layer=1, n_head=2, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "model")
    small_tokenizer().save(tmp_path / "model")
    outcome = snug("export", tmp_path / "model", "--out", tmp_path / "m.gguf")
    assert outcome.code == 2 and "gpt2" in outcome.err and "--format hf" in outcome.err
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize(
    ("name", "changes", "said"),
    [
        ("qwen3 mixture", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("gemma 3", {"query_pre_attn_scalar": 24}, "query_pre_attn_scalar"),
        ("gemma 3", {"layer_types": ["full_attention", "sliding_attention"] * 3}, "layer_types"),
        ("smollm3", {"no_rope_layers": [1, 0, 1, 0]}, "no_rope_layers"),
        (
            "smollm3",
            rope("yarn", factor=4.0, original_max_position_embeddings=128, beta_fast=8.0),
            "beta_fast",
        ),
    ],
)
def test_a_setting_that_llama_cpp_would_ignore_is_refused(tmp_path, name, changes, said):
    write_case(tmp_path / "model", name)
    small_tokenizer().save(tmp_path / "model")
    edit_json(tmp_path / "model/config.json", **changes)
    outcome = snug("export", tmp_path / "model", "--out", tmp_path / "m.gguf")
    assert outcome.code == 2 and said in outcome.err and "--format hf" in outcome.err
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_file_named_after_phi_3_is_not_read_as_one(tmp_path):
    reference_model(tmp_path / "model")
    path, text = exported(tmp_path / "model", tmp_path / "better-than-Phi-3.gguf"), "<|im_end|> a"
    assert gguf.GGUFReader(path).fields["general.name"].contents() == "better-than-Phi 3"
    assert llama_ids(path, text) == small_tokenizer().backend.encode(text).ids
