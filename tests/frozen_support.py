"""Engines that tune a stored model, with pieces so small that tiny matrices come in many."""

import contextlib
import dataclasses
import os
from unittest import mock

import torch
from runs import run_commands

from snuglm.config.adapter import is_adapter
from snuglm.config.execution import Execution
from snuglm.config.recipe import Recipe
from snuglm.core.events import silent
from snuglm.engine.engine import Engine
from snuglm.model import frozen, nf4
from snuglm.runtime.detect import detect
from snuglm.runtime.group import Group
from snuglm.weights.locate import open_model

# Wide enough for five pieces of the MLP. No row is a whole number of NF4's blocks.
SIZES = {"hidden_size": 80, "intermediate_size": 300}
WRAPPED = {
    "gpt2": {"n_embd": 80, "n_layer": 2, "n_head": 4},
    "qwen3_moe": SIZES
    | {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 72},
}


@contextlib.contextmanager
def small_pieces():
    with mock.patch.multiple(frozen, CPU_PIECE=1, GPU_PIECE=1), mock.patch.object(nf4, "CACHED_BLOCKS", 50):
        yield


def write_model(folder, family, dtype=torch.bfloat16, **sizes):
    """Returns transformers' own, in fp32."""
    import transformers
    from models import reference_model, small_tokenizer

    if family in WRAPPED:
        tokenizer = small_tokenizer()
        shared = {"vocab_size": tokenizer.vocab_size, "bos_token_id": None, "eos_token_id": tokenizer.eos_id}
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, initializer_range=0.1, **shared, **WRAPPED[family])
        model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
        tokenizer.save(folder)
    else:
        model = reference_model(folder, family, **SIZES | sizes)
    # `to` would round the rotary frequencies too.
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    model.save_pretrained(folder)
    return model.float()


def run_with_cache(cache, commands):
    os.environ["SNUG_CACHE"] = str(cache)
    run_commands(*commands)


def in_child(cache, hub_settings, trouble, *arguments):
    """For `runs.snug_main`."""
    from huggingface_hub import constants

    os.environ["SNUG_CACHE"] = str(cache)
    vars(constants).update(hub_settings)
    if trouble:
        trouble(*arguments)


def tuner(folder, device="cpu", group=None, report=silent, **settings):
    """Its adapters are random, since new ones hide half of the gradients behind zeros."""
    base, how = open_model(str(folder)), {field.name for field in dataclasses.fields(Execution)}
    recipe = {"optimizer": "adamw", "lora_rank": 4} | {k: v for k, v in settings.items() if k not in how}
    execution = {"micro_batch": 2, "precision": "fp32"} | {k: v for k, v in settings.items() if k in how}
    engine = Engine(
        base.spec,
        Recipe(4, 16, steps=10, **recipe),
        Execution(**execution),
        detect(device),
        group or Group(),
        base.weight,
        report,
        base=base,
    )
    generator = torch.Generator().manual_seed(0)
    for name, parameter in engine.parameters.items():
        assert is_adapter(name)
        parameter.data.copy_(0.05 * torch.randn(parameter.shape, generator=generator))
    return engine
