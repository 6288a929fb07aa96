"""Families that transformers runs, against transformers and peft. benchmarks/families.py has them all."""

import functools

import pytest
import tiny_families as tiny
import torch
from models import logits_of, some_ids
from support import snug

import snuglm
from snuglm.config.execution import Execution
from snuglm.config.recipe import Recipe
from snuglm.core.events import silent
from snuglm.data.batches import Example
from snuglm.engine.microbatch import PassLimits, split_batch
from snuglm.plan.memory import predict
from snuglm.runtime.group import Group
from snuglm.runtime.hardware import Hardware
from snuglm.weights.hf_config import read_spec

LLAMA4 = {"model_type": "llama4_text", "num_local_experts": 2}


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    @functools.cache
    def made(name):
        folder = tmp_path_factory.mktemp(name) / "model"
        return folder, tiny.tiny_model(folder, name)

    return made


# Keys shared between layers and a cap; Mamba layers, experts and a scale; transposed matrices.
@pytest.mark.parametrize("name", ["gemma4_text", "granitemoehybrid", "gpt2"])
def test_logits_and_lora_gradients_are_those_of_transformers_and_peft(family, name):
    tiny.check_logits(*family(name))
    tiny.check_gradients(*family(name))


@pytest.mark.parametrize(
    ("name", "in_our_cache"),
    [("gemma4_text", False), ("granitemoehybrid", False), ("gpt2", True), ("gemma3_text", True)],
)
def test_sequences_are_decoded_together(family, name, in_our_cache):
    foreign = tiny.frozen_model(family(name)[0]).foreign
    assert foreign.batches and foreign.row_caches == in_our_cache
    tiny.check_decoding(*family(name))


@pytest.mark.parametrize(
    ("name", "packs"),
    [
        ("gemma4_text", True),
        ("gpt2", True),
        ("qwen2_moe", True),  # It makes a mask for a window of no tokens, and does not use it.
        ("granitemoehybrid", False),
        ("gpt_oss", False),
    ],
)
def test_examples_share_a_row_where_tokens_meet_only_in_plain_attention(family, name, packs):
    assert tiny.frozen_model(family(name)[0]).spec.packs == packs


@pytest.mark.parametrize(
    "settings",
    [
        LLAMA4 | {"attention_chunk_size": 64, "attn_temperature_tuning": False},
        LLAMA4 | {"attention_chunk_size": None, "layer_types": ["full_attention"] * 2},
        {"model_type": "gemma2", "attn_logit_softcapping": 1e4},
    ],
)
def test_attention_that_differs_only_beyond_the_trial_is_not_replaced(settings):
    sizes = {"vocab_size": 384, "hidden_size": 32, "num_hidden_layers": 2, "head_dim": 8}
    sizes |= {"intermediate_size": 48, "intermediate_size_mlp": 48}
    assert not read_spec(settings | sizes, "config.json", silent).packs


def test_a_long_example_does_not_change_the_rotary_frequencies_of_a_short_one(tmp_path):
    rotary = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0, 3.0, 5.0, 7.0]}
    settings = {"rope_parameters": rotary | {"rope_theta": 1e4}, "original_max_position_embeddings": 16}
    reference, ids = tiny.tiny_model(tmp_path, "phi3", **settings), some_ids(40)
    model, rows = tiny.frozen_model(tmp_path), [ids[:14], ids[:10] + ids[20:]]
    assert model.packs and model.rotary_switch == 16 and not model.foreign.row_caches
    part = tiny.one_pass(rows)
    found = model.logits(part.hidden(model)).split([each.targets for each in part.examples])
    for example, logits in zip(part.examples, found, strict=True):
        tiny.assert_near(logits[10:], logits_of(reference, example.tokens[:-1].tolist())[10:])


def test_a_packed_row_is_trained_in_half_precision(family):
    tiny.check_bf16(*family("gemma4_text"))


def test_the_scores_of_attention_with_sinks_are_counted(family):
    spec = tiny.frozen_model(family("gpt_oss")[0]).spec
    assert spec.foreign.saved_per_pair >= 4 * spec.heads and 0.5 <= spec.foreign.narrow_share < 1


@pytest.mark.parametrize(("name", "copies"), [("gpt_oss", 2), ("gemma2", 0)])
def test_scores_that_half_precision_keeps_in_both_types_are_counted(family, name, copies):
    spec = tiny.frozen_model(family(name)[0]).spec
    cpu = Hardware("cpu", "CPU", 1, 2**36, 2**36, ("fp32", "bf16"))

    def of_pairs(precision):
        long, short = (
            predict(spec, Recipe(rows, 2048 // rows, lora_rank=4), Execution(rows, precision=precision), cpu)
            for rows in (1, 2)
        )
        return (long.activations - short.activations) / (2048 * 1024 * spec.layers * spec.heads)

    assert of_pairs("bf16") - of_pairs("fp32") == pytest.approx(copies, abs=0.1)


@pytest.mark.parametrize(("stored", "expected"), [(torch.float16, "fp16"), (torch.bfloat16, "bf16")])
def test_a_model_made_in_fp16_is_not_tuned_in_bf16(tmp_path, stored, expected):
    tiny.tiny_model(tmp_path, "gpt_neox").to(stored).save_pretrained(tmp_path)
    assert (
        snug("plan", "--init", tmp_path, "--gpu", "RTX4090", "--json").json["execution"]["precision"]
        == expected
    )


def test_a_family_that_fails_in_half_precision_is_tuned_in_fp32(family):
    plan = snug("plan", "--init", family("dbrx")[0], "--gpu", "RTX4090", "--json").json
    assert plan["execution"]["precision"] == "fp32"


@pytest.mark.parametrize("dtype", ["bf16", "nf4"])
def test_such_a_family_computes_in_fp32_on_narrow_weights(tmp_path, dtype):
    tiny.tiny_model(tmp_path, "dbrx").to(torch.bfloat16).save_pretrained(tmp_path)
    logits = snuglm.load(tmp_path, device="cpu", dtype=dtype).logits(some_ids(8))
    expected = logits_of(tiny.in_transformers(tmp_path), some_ids(8))
    tiny.assert_near(logits, expected, 0.5 if dtype == "nf4" else 1e-3)


def test_experts_work_in_4_bits_and_streamed(family):
    tiny.check_nf4(*family("gpt_oss"))


def test_examples_of_a_batch_do_not_see_each_other_in_recurrent_layers(family):
    folder, reference = family("granitemoehybrid")
    model, ids = tiny.frozen_model(folder), torch.tensor(some_ids(60))
    rows = ids.split([16, 15, 15, 9, 5])
    limits = PassLimits(rows=4, context=32, packs=model.packs)
    parts = split_batch([Example(row.numpy()) for row in rows], limits, Group(), tiny.CPU)
    assert max(len(part.examples) for part in parts) > 1
    found = sum(model.cross_entropy(part.hidden(model), part.targets) for part in parts)
    tiny.assert_near(found, tiny.summed_loss(reference, [row.tolist() for row in rows]), 1e-5)


def test_a_hybrid_with_experts_tunes_resumes_and_exports(family):
    tiny.check_tuning(*family("granitemoehybrid"))


def test_an_adapter_on_transposed_matrices_tunes_resumes_and_exports(family):
    tiny.check_tuning(*family("gpt2"), "--lora-rank", 2)
