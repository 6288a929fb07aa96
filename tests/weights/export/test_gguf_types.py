"""Quantized files, judged by the real llama-quantize."""

import sys

import gguf
import pytest
import torch
from gguf_models import exported, write_case
from llama_cpp import differences_from_llama_quantize
from models import reference_model, write_rows
from safetensors.torch import load_file, save_file
from support import snug

from snuglm.weights.export import ggml

pytestmark = pytest.mark.usefixtures("converts_here")


def check_against_llama_quantize(source, folder, dtype="q4_k_m"):
    """Returns the types that the file uses."""
    ours = exported(source, folder / "ours.gguf", "--dtype", dtype)
    whole = exported(source, folder / "whole.gguf", "--dtype", "fp32")
    theirs, differences = differences_from_llama_quantize(ours, whole, dtype)
    assert not differences
    ours, theirs = gguf.GGUFReader(ours), gguf.GGUFReader(theirs)
    assert ours.fields["general.file_type"].contents() == theirs.fields["general.file_type"].contents()
    return {tensor.tensor_type.name for tensor in ours.tensors} - {"F32"}


@pytest.mark.parametrize(
    ("kind", "sizes", "types"),
    [
        ("llama", {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}, {"Q4_K", "Q6_K"}),
        ("qwen2", {"num_hidden_layers": 9}, {"Q5_0", "Q8_0"}),
        ("qwen3", {"intermediate_size": 80}, {"Q5_0", "Q8_0", "F16"}),
    ],
)
def test_q4_k_m_has_the_bytes_of_llama_quantize(tmp_path, monkeypatch, kind, sizes, types):
    reference_model(tmp_path / "model", kind, **sizes)
    monkeypatch.setattr(ggml.torch, "get_num_threads", lambda: 3)
    assert check_against_llama_quantize(tmp_path / "model", tmp_path) == types


def test_a_mixture_of_eight_experts(tmp_path):
    write_case(tmp_path / "model", "mixtral", intermediate_size=32)
    assert check_against_llama_quantize(tmp_path / "model", tmp_path) == {"Q5_0", "Q5_1", "Q8_0"}


def test_an_adapter_is_merged_before_it_is_quantized(tmp_path):
    reference_model(tmp_path / "model")
    data, run = write_rows(tmp_path / "rows.jsonl", [{"prompt": "hi", "response": "ok"}]), tmp_path / "run"
    flags = ("--steps", 2, "--batch-size", 1, "--lora-rank", 2, "--lr", 0.1, "--device", "cpu", "--json")
    assert snug("sft", "--init", tmp_path / "model", "--data", data, "--out", run, *flags).json
    merged = exported(run, tmp_path / "merged")
    files = [
        exported(source, source.with_name(f"{source.name}-gguf") / "m.gguf", "--dtype", "q4_k_m")
        for source in (run, merged, tmp_path / "model")
    ]
    tuned, expected, base = (
        [each.data.tobytes() for each in gguf.GGUFReader(file).tensors] for file in files
    )
    assert tuned == expected != base


def test_without_the_extra_q8_0_is_the_same_and_q4_k_m_says_what_to_install(tmp_path, monkeypatch):
    reference_model(tmp_path / "model")
    assert check_against_llama_quantize(tmp_path / "model", tmp_path, "q8_0") == {"Q8_0"}
    monkeypatch.setitem(sys.modules, "libggml", None)
    ggml.library.cache_clear()
    without = exported(tmp_path / "model", tmp_path / "without/ours.gguf", "--dtype", "q8_0")
    assert without.read_bytes() == (tmp_path / "ours.gguf").read_bytes()
    outcome = snug("export", tmp_path / "model", "--out", tmp_path / "new/m.gguf", "--dtype", "q4_k_m")
    assert outcome.code == 2 and "pip install '.[quantize]'" in outcome.err
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(("value", "said"), [(1e12, "too large"), (torch.nan, "not finite")])
def test_weights_that_cannot_be_quantized_leave_no_file(tmp_path, value, said):
    reference_model(tmp_path / "model")
    weights = load_file(tmp_path / "model/model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"][5, 5] = value
    save_file(weights, tmp_path / "model/model.safetensors")
    outcome = snug("export", tmp_path / "model", "--out", tmp_path / "m.gguf", "--dtype", "q4_k_m")
    assert outcome.code == 2 and said in outcome.err and "layers.1.mlp.up_proj" in outcome.err
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
