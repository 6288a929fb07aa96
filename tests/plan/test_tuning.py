"""What the planner chooses for tuning, from a model's config alone."""

import dataclasses
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import snug

from snuglm.config.adapter import AdapterFlags
from snuglm.config.execution import ExecutionFlags
from snuglm.config.recipe import Recipe, RecipeFlags
from snuglm.core.errors import UserError
from snuglm.core.events import silent
from snuglm.core.units import GIB
from snuglm.plan.fitting import Fitter, Machine
from snuglm.plan.planner import Planner
from snuglm.plan.sizing import BaseTraits
from snuglm.plan.speed import SpeedModel
from snuglm.runtime import policy
from snuglm.runtime.cards import named
from snuglm.runtime.hardware import Hardware
from snuglm.weights.hf_config import read_spec

LLAMA_8B = {"model_type": "llama", "vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336}
LLAMA_8B |= {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA_8B |= {"max_position_embeddings": 8192, "tie_word_embeddings": False, "dtype": "bfloat16"}


@pytest.fixture
def plan(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    return lambda *flags: snug("plan", "--init", tmp_path, "--context", 512, "--batch-size", 8, *flags)


def test_a_config_is_enough_for_memory_disk_and_download(plan):
    result = plan("--gpu", "RTX4090", "--json").json
    assert result["fits"] and result["parameters"] == 8_030_261_248
    assert result["download_bytes"] == 2 * result["parameters"]
    assert sum(result["memory"].values()) == result["peak_memory_bytes"]
    assert (result["execution"]["base_dtype"], result["execution"]["offload"]) == ("bf16", "none")
    assert result["recipe"]["lora_rank"] == 16 and "does not fit" in result["reasons"]["lora_rank"]
    assert not result["execution"]["compile"] and "compile" not in result["reasons"]
    quantized = plan("--gpu", "RTX4090", "--base-dtype", "nf4", "--json").json
    assert 3.5 * GIB < quantized["disk_bytes"] - result["disk_bytes"] < 4 * GIB


def test_the_plan_has_room_for_what_the_lower_blocks_keep(plan, monkeypatch):
    flags = ("--gpu", "H100", "--lora-rank", 16, "--micro-batch", 8, "--lora-layers", 16, "--json")
    kept, tokens = plan(*flags).json["memory"], policy.TRUNK_TOKENS
    monkeypatch.setattr(policy, "TRUNK_TOKENS", 0)
    without = plan(*flags).json["memory"]
    assert kept["activations"] == without["activations"]
    assert 1 <= (kept["workspace"] - without["workspace"]) / (4 * LLAMA_8B["hidden_size"] * tokens) <= 3


def test_adapters_on_the_upper_half_save_activations_and_time(plan):
    flags = ("--gpu", "H100", "--lora-rank", 16, "--micro-batch", 8, "--json")
    whole, half = (plan(*flags, *more).json for more in ((), ("--lora-layers", 16)))
    assert half["memory"]["activations"] == pytest.approx(whole["memory"]["activations"] / 2, rel=0.05)
    assert 1.25 < half["tokens_per_second"] / whole["tokens_per_second"] < 1.5
    assert "taken to be none" in half["reasons"]["lora_tokens"] and "lora_tokens" not in whole["reasons"]
    through_all = plan(*flags, "--lora-layers", 16, "--lora-tokens", "<|eot_id|>").json
    assert through_all["memory"]["activations"] == whole["memory"]["activations"]
    refused = plan(*flags, "--lora-layers", 33)
    assert refused.code == 2 and "has 32 blocks" in refused.out + refused.err


def test_streaming_is_preferred_to_rounding_and_the_reason_is_given(plan, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B | {"num_hidden_layers": 16}))
    result = plan("--gpu", "RTX4060", "--json").json
    assert result["fits"] and result["execution"]["base_dtype"] == "bf16"
    assert result["execution"]["offload"] != "none" and "changes nothing" in result["reasons"]["offload"]


def test_four_bits_are_named_plainly_when_nothing_exact_fits(plan):
    result = plan("--gpu", "RTX4080", "--offload", "none", "--json").json
    assert result["fits"] and result["execution"]["base_dtype"] == "nf4"
    assert "rounded to 4 bits" in result["reasons"]["base_dtype"]


def test_flags_that_cannot_fit_get_flags_that_do(plan):
    refused = plan(
        "--gpu", "RTX4060", "--lora-rank", 16, "--base-dtype", "bf16", "--offload", "none", "--json"
    )
    advice = json.loads(refused.out)["advice"].partition("It would fit with ")[2].rstrip(".").split()
    assert "--offload" in advice
    assert plan("--gpu", "RTX4060", "--lora-rank", 16, "--base-dtype", "bf16", *advice, "--json").json["fits"]


def asking_for_the_host(card, gib, gives_way=False, **adapter):
    flags = ExecutionFlags(offload="host", compile=False)
    machine = Machine(dataclasses.replace(card, host_memory=gib * GIB))
    planner = Planner(RecipeFlags(batch_size=4), flags, machine, 0, gives_way, 0, stored_dtype="bf16")
    traits = BaseTraits(read_spec(LLAMA_8B, "config.json", silent), False, 0.02)
    return planner, planner.tuning(traits, 1000, 2048, None, AdapterFlags(**adapter))


def test_weights_that_the_host_cannot_hold_are_refused_before_they_are_read():
    card = dataclasses.replace(named("RTX4060", 1), rated_flops=())
    planner, found = asking_for_the_host(card, 11, base_dtype="bf16")
    with pytest.raises(UserError, match=r"15\.46 GiB of the host's memory.*11\.00 GiB.*with --offload disk"):
        planner.require_fit(found)
    assert found.recipe.lora_rank == asking_for_the_host(card, 16, base_dtype="bf16")[1].recipe.lora_rank
    # The weights are not widened on the host.
    for flags in ({"base_dtype": "bf16"}, {"base_dtype": "fp32"}, {"gives_way": True}):
        found = asking_for_the_host(card, 16, **flags)[1]
        assert found.fits and found.execution.offload == "host" and "memory_limit" not in found.reasons
    assert asking_for_the_host(named("RTX4060", 1), 11, base_dtype="bf16")[1].fits  # Its host is not known.
    supervised = asking_for_the_host(card, 11, gives_way=True, base_dtype="bf16")[1]
    assert supervised.fits and supervised.execution.offload == "disk"


def test_rounding_to_fit_the_host_names_the_exact_way():
    found = asking_for_the_host(dataclasses.replace(named("RTX4060", 1), rated_flops=()), 11)[1]
    assert found.fits and (found.recipe.base_dtype, found.execution.offload) == ("nf4", "host")
    assert "--offload disk" in found.reasons["base_dtype"]


@pytest.mark.parametrize("flags", [("--layers", 2), ("--preset", "tiny")])
def test_a_shape_beside_a_model_is_refused(plan, flags):
    refused = plan("--gpu", "T4", *flags)
    assert refused.code == 2 and flags[0] in refused.err


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.sampled_from(["T4", "RTX4060", "H100", "M2"]), st.floats(3, 5), st.sampled_from([128, 512]))
def test_any_limit_of_a_few_gib_is_kept(card, gib, context):
    spec, limit = read_spec(LLAMA_8B, "config.json", silent), int(gib * GIB)
    flags = ExecutionFlags(memory_limit=limit, compile=False)
    planner = Planner(RecipeFlags(batch_size=4), flags, Machine(named(card, 1)), stored_dtype="bf16")
    found = planner.tuning(BaseTraits(spec, False, 0.02), 1000, context, None, AdapterFlags())
    assert found.memory.peak <= limit and found.recipe.adapter


@pytest.mark.parametrize("context", [128, 256, 1024])
def test_a_cpu_with_room_for_the_weights_does_not_stream_them(context):
    """Experts gain from longer passes, which a CPU takes only where it streams."""
    config = {"model_type": "gpt_oss", "hidden_size": 512, "num_hidden_layers": 4, "vocab_size": 32768}
    config |= {"num_attention_heads": 8, "num_local_experts": 8, "intermediate_size": 512}
    cpu = Hardware("cpu", "CPU", 1, 24 * GIB, 24 * GIB, native=("fp32", "bf16"), threads=2)
    traits = BaseTraits(read_spec(config, "config.json", silent), False, 0.02)
    flags = RecipeFlags(batch_size=8), ExecutionFlags(compile=False), Machine(cpu)
    planner = Planner(*flags, measuring_seconds=0, stored_dtype="bf16")
    assert planner.tuning(traits, 1000, context, None, AdapterFlags(), full=False).execution.offload == "none"


@pytest.mark.parametrize("threads", [1, 8])
def test_a_pass_has_room_beside_a_long_shared_beginning_unless_memory_is_short(threads):
    def planned(mostly_shared, dropout=None, **flags):
        cpu = Hardware("cpu", "CPU", 1, 64 * GIB, 64 * GIB, native=("fp32", "bf16"), threads=threads)
        recipe = RecipeFlags(batch_size=8, dropout=dropout)
        given = recipe, ExecutionFlags(compile=False, **flags), Machine(cpu)
        planner = Planner(*given, measuring_seconds=0, stored_dtype="bf16", mostly_shared=mostly_shared)
        traits = BaseTraits(read_spec(LLAMA_8B, "config.json", silent), False, 0.02)
        return planner.tuning(traits, 1000, 1000, None, AdapterFlags(), full=False)

    alone = planned(False)
    assert (alone.execution.micro_batch, planned(True).execution.micro_batch) == (1, 2)
    assert planned(True, micro_batch=1).execution.micro_batch == planned(True, 0.1).execution.micro_batch == 1
    assert planned(True, memory_limit=alone.memory.peak).fits


def test_a_run_that_is_likely_to_end_early_is_timed_as_a_short_one(monkeypatch):
    asked = []
    monkeypatch.setattr(
        "snuglm.plan.planner.measure", lambda *step: asked.append(step[4]) or SpeedModel(step[3])
    )
    traits = BaseTraits(read_spec(LLAMA_8B, "config.json", silent), False, 0.02)
    cpu = Hardware("cpu", "CPU", 1, 64 * GIB, 64 * GIB, native=("fp32", "bf16"), threads=32)
    for likely in ({}, {"likely_examples": 16}):
        planner = Planner(RecipeFlags(batch_size=8, steps=400), ExecutionFlags(), Machine(cpu), **likely)
        planner.tuning(traits, 1000, 64, None, AdapterFlags(), full=False)
    assert asked == [2.0, 0.3]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_cpu_with_its_own_products_holds_frozen_weights_as_they_are_stored(precision):
    spec = read_spec(LLAMA_8B | {"num_hidden_layers": 2}, "config.json", silent)
    cpu = Hardware(
        "cpu", "EPYC", 1, 100 * GIB, 100 * GIB, native=("fp32", "bf16"), slow_blas=True, fused=True
    )
    fitter = Fitter(
        spec, ExecutionFlags(precision=precision), Machine(cpu), SpeedModel(cpu), stored_dtype="bf16"
    )
    recipe = Recipe(8, 128, steps=10, optimizer="adamw", lora_rank=16)
    assert policy.own_products(spec, precision, cpu)
    assert fitter.fit(recipe, frozenset({"weights_dtype"})).recipe.frozen_dtype == "bf16"
