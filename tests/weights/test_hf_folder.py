"""Models that transformers wrote, read by us."""

import subprocess
import sys

import pytest
import torch
import transformers
from models import (
    KINDS,
    SMOL,
    assert_close,
    edit_json,
    in_transformers,
    logits_of,
    reference_model,
    smol_folder,
    some_ids,
)
from safetensors.torch import load_file, save_file
from support import snug

from snuglm.infer.model import load
from snuglm.weights.locate import open_model


@pytest.mark.parametrize("kind", KINDS)
def test_logits_equal_those_of_transformers(tmp_path, kind):
    reference, notices = reference_model(tmp_path, kind), []
    assert_close(load(tmp_path, report=notices.append).logits(some_ids()), logits_of(reference, some_ids()))
    assert not notices


def test_smollm2_gives_the_logits_and_the_greedy_reply_of_transformers():
    reference, ours = in_transformers(smol_folder()), load(SMOL, device="cpu")
    tokenizer = transformers.AutoTokenizer.from_pretrained(smol_folder())
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert_close(ours.logits(ids), logits_of(reference, ids), 5e-4)
    reply = reference.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=20)[0, len(ids) :]
    assert ours.chat(messages, temperature=0) == tokenizer.decode(reply[:-1]) != ""


def test_configs_in_the_spelling_of_transformers_4(tmp_path):
    reference = reference_model(tmp_path / "llama", "llama-scaled")
    scaling = dict(reference.config.rope_parameters)
    theta = scaling.pop("rope_theta")
    edit_json(tmp_path / "llama/config.json", rope_parameters=None, rope_scaling=scaling, rope_theta=theta)
    assert_close(load(tmp_path / "llama").logits(some_ids()), logits_of(reference, some_ids()))

    reference = reference_model(
        tmp_path / "qwen", "qwen2", use_sliding_window=True, sliding_window=4, max_window_layers=1
    )
    edit_json(tmp_path / "qwen/config.json", layer_types=None)
    assert open_model(str(tmp_path / "qwen")).spec.short_layers == (1,)
    assert_close(load(tmp_path / "qwen").logits(some_ids()), logits_of(reference, some_ids()))


def test_shards_in_bf16(tmp_path):
    reference_model(tmp_path).to(torch.bfloat16).save_pretrained(tmp_path, max_shard_size="60KB")
    (tmp_path / "model.safetensors").unlink(missing_ok=True)
    assert open_model(str(tmp_path)).dtype == "bf16"
    assert_close(load(tmp_path).logits(some_ids()), logits_of(in_transformers(tmp_path), some_ids()))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "unheard_of"}, "unheard_of"),
        ({"architectures": ["Qwen3ForSequenceClassification"]}, "SequenceClassification"),
        ({"attention_bias": True}, "q_proj.bias"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"layer_types": ["linear_attention", "full_attention"]}, "layer_types"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"intermediate_size": 128}, "gate_proj"),
        ({"num_hidden_layers": 1, "layer_types": None}, "model.layers.1."),
        ({"num_hidden_layers": 3, "layer_types": None}, "model.layers.2."),
    ],
)
def test_what_we_cannot_compute_is_refused_by_name(tmp_path, changes, named):
    reference_model(tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    outcome = snug("generate", tmp_path)
    assert outcome.code == 2 and named in outcome.err


@pytest.mark.parametrize(
    "changes",
    [
        {"hidden_act": "gelu"},
        {"attention_bias": True},
        {"mlp_bias": True},
        {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 500.0}},
    ],
)
def test_a_llama_that_our_own_model_does_not_cover_is_run_by_transformers(tmp_path, changes):
    reference = reference_model(tmp_path, "llama", **changes)
    assert_close(load(tmp_path).logits(some_ids()), logits_of(reference, some_ids()))


def test_an_unknown_setting_is_pointed_out(tmp_path):
    reference_model(tmp_path)
    edit_json(tmp_path / "config.json", logit_scale=2.0)
    assert "logit_scale" in snug("info", tmp_path).err


def test_a_head_that_is_said_to_be_tied_but_differs_is_used(tmp_path):
    reference = reference_model(tmp_path)
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    assert_close(load(tmp_path).logits(some_ids()), logits_of(reference, some_ids()))


def test_unusable_weight_files(tmp_path):
    reference_model(tmp_path)
    path = tmp_path / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file({name: tensor.to(torch.int8) for name, tensor in weights.items()}, path)
    assert "int8" in snug("generate", tmp_path).err
    path.write_bytes(path.read_bytes()[:-100])
    assert "cut short" in snug("generate", tmp_path).err
    path.unlink()
    torch.save(weights, tmp_path / "pytorch_model.bin")
    outcome = snug("generate", tmp_path)
    assert outcome.code == 2 and "pickle" in outcome.err
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../other.safetensors"}}')
    assert "its own folder" in snug("generate", tmp_path).err


def test_names_that_are_no_model(tmp_path):
    (tmp_path / "a.gguf").touch()
    cases = {tmp_path / "gone": "does not exist", "runs/gone": "does not exist", tmp_path: "holds no model"}
    for name, said in (cases | {tmp_path / "a.gguf": "GGUF"}).items():
        outcome = snug("info", name)
        assert outcome.code == 2 and said in outcome.err


def test_the_fingerprint_follows_the_weights_and_not_the_place(tmp_path):
    for name, kind in (("a", "qwen3"), ("b", "qwen3"), ("c", "llama")):
        reference_model(tmp_path / name, kind)
    a, b, c = (open_model(str(tmp_path / name)).fingerprint for name in "abc")
    assert a == b != c


def test_info_describes_a_model_without_importing_torch(tmp_path):
    reference = reference_model(tmp_path, "qwen2")
    info = snug("info", tmp_path, "--json").json
    assert (info["architecture"], info["parameters"]) == ("qwen2", reference.num_parameters())
    script = (
        "import sys; from snuglm.cli.main import run; sys.exit(run(sys.argv[1:]) or 'torch' in sys.modules)"
    )
    assert (
        subprocess.run([sys.executable, "-c", script, "info", tmp_path], capture_output=True).returncode == 0
    )
