"""A tiny random model of any family, made by transformers, and what must hold of it in snuglm.

The tests run these checks on a few families, and benchmarks/families.py on all.
"""

import contextlib
import itertools
import re
import shutil
from unittest import mock

import numpy as np
import peft
import torch
import torch.nn.functional as F
import transformers
from models import small_tokenizer, some_ids, write_rows
from runs import (
    FP32,
    assert_close,
    assert_identical,
    checkpoints,
    in_processes,
    metrics,
    run_commands,
    tensors,
)
from safetensors.torch import load_file
from support import prose, snug

import snuglm
from snuglm.config.adapter import Adapter
from snuglm.config.execution import Kernels
from snuglm.config.sampling import Sampling
from snuglm.config.spec import BLOCK_ROLES
from snuglm.core.events import silent
from snuglm.data.batches import Example
from snuglm.engine.microbatch import PassLimits, split_batch
from snuglm.infer.generator import Generator
from snuglm.infer.request import Request
from snuglm.infer.room import Room
from snuglm.infer.sampler import Sampler
from snuglm.model.weights import empty_model, materialise
from snuglm.runtime.group import Group
from snuglm.weights.holding import hold_frozen, needs_holding
from snuglm.weights.locate import open_model

# The GPU tests run without it. Online it would fetch a kernel.
with contextlib.suppress(ImportError), mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

CPU = torch.device("cpu")
NAMED = (
    *("qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text", "gemma3_text", "gemma4_text", "gemma4_unified_text"),
    *("mistral", "ministral", "ministral3", "phi3", "smollm3", "lfm2", "granite", "granitemoehybrid"),
    *("olmo2", "olmo3", "gpt_oss", "gpt2", "gpt_neox"),
)
LAYERS, MOST_PARAMETERS = 4, 20_000_000
# By the whole name of a setting. The first that matches counts.
SIZES = {
    r"(unpadded_)?vocab_size(_per_layer_input)?": 384,
    r"hidden_size|d_model|n_embd|emb_dim|embedding_dim|word_embed_proj_dim|lru_width|.*embedding_size": 32,
    r"num_hidden_layers|n_layers?|num_layers|(num_)?(en|de)coder_layers|num_blocks|depth": LAYERS,
    r"mamba_(n|num)_heads": 8,
    r"indexer_kv_heads": 1,
    r".*(key_value|kv)_heads|num_query_groups|linear_num_key_heads": 2,
    r".*heads|n_head": 4,
    r"qk_head_dim": 16,
    r".*head_?dim|.*d_head|dim_head|kv_channels|query_pre_attn_scalar|attention_head_size": 8,
    r"rotary_dim|.*(dt|time_step)_rank": 4,
    r".*_per_tok(en)?|moe_topk|moe_k|top_k_experts": 2,
    r"(num|n|moe_num)_(local_|routed_)?experts|zero_expert_num": 4,
    r"n_groups?|topk_group|mamba_n_groups|first_k_dense_replace|num_dense_layers": 1,
    r"mamba_d_ssm": 64,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|n_inner|d_inner|dff|dim_ff|feed_forward_size": 48,
    r".*_rank|.*_lowrank|.*state_size|mamba_d_state|hidden_size_per_layer_input|ple_embed_dim": 16,
    r"sliding_window(_size)?|(attention_)?window_size|(mamba_|attention_)?chunk_size": 8,
    r"max_position_embeddings|n_positions|n_ctx|max_seq_len|context_length|max_target_positions": 128,
    r"ngram_vocab_size_base": 256,
    r"num_kv_shared_layers": 0,
}
MIXED = ["sliding_attention", "full_attention"] * 2
GEMMA4 = {"layer_types": MIXED, "global_head_dim": 16, "final_logit_softcapping": 2.0}
INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": 8, "budget": 16, "compress_ratio": 4}
# What a family's defaults leave off, or no rule can guess.
OPTIONS = {
    "gemma3_text": {"final_logit_softcapping": 2.0},
    "gemma4_text": GEMMA4 | {"num_kv_shared_layers": 2},
    "gemma4_unified_text": GEMMA4,
    "granite": {"logits_scaling": 4.0, "embedding_multiplier": 3.0, "residual_multiplier": 0.5},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2, "logits_scaling": 3.0},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "bamba": {"attn_layer_indices": [1, 3]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "qwen3_moe": {"head_dim": 8},
    "qwen4_exp_text": {f"indexer_{key}": n for key, n in INDEXER.items()},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2, "num_key_value_heads": 4},
    "zaya": {"num_experts_per_tok": 1},
    "kimi_linear": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "dots1": {"n_shared_experts": 1},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 48, "moe_num_experts": 4, "moe_top_k": 2},
    },
}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def shrunken(config):
    """The settings that make this config tiny."""
    found = {}
    for key, value in config.to_dict().items():
        size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, key)), None)
        unset = value is None and re.search("experts|key_value_heads", key)
        if key in config.sub_configs and value:
            found[key] = shrunken(getattr(config, key))
        elif size is not None and (unset or (type(value) is int and value > 0)):
            found[key] = size
        elif key in ("pad_token_id", "bos_token_id", "eos_token_id") and value is not None:
            found[key] = 0
    return found


def tiny_configs(family, **changes):
    """Ways to shrink a family's default config, the most telling first."""
    kind = transformers.CONFIG_MAPPING[family]
    default = kind()
    sizes = shrunken(default)
    kinds = list(dict.fromkeys(getattr(default, "layer_types", None) or ()))
    layers = [{"layer_types": list(itertools.islice(itertools.cycle(kinds), LAYERS))}] if kinds[1:] else []
    decoder = {"is_decoder": True} if hasattr(default, "is_decoder") else {}
    heads = ({}, {"num_key_value_heads": 4}, {"head_dim": 8})
    for mixed, head in itertools.product([*layers, {}], heads):
        with contextlib.suppress(Exception):
            yield kind(**sizes | decoder | mixed | head | OPTIONS.get(family, {}) | changes)


def tiny_model(folder, family, loader=transformers.AutoModelForCausalLM, **changes):
    """Save a random model whose every weight matters, and return it as transformers reads it back."""
    fault = ValueError("No tiny config is valid.")
    for config in tiny_configs(family, **changes):
        try:
            with torch.device("meta"):
                assert loader.from_config(config).num_parameters() < MOST_PARAMETERS, "It is still large."
            torch.manual_seed(0)
            model = loader.from_config(config).eval().requires_grad_(False)
            for name, weight in model.named_parameters():
                if weight.is_floating_point():
                    weight.add_(torch.randn_like(weight), alpha=0.1 if "norm" in name else 0.15)
            assert logits_of(model, some_ids(30)).isfinite().all(), "Its logits are not finite."
        except Exception as error:
            fault = error
            continue
        model.save_pretrained(folder)
        small_tokenizer().save(folder)
        (folder / "chat_template.jinja").write_text(TEMPLATE)
        return in_transformers(folder, loader)
    raise fault


def in_transformers(folder, loader=transformers.AutoModelForCausalLM):
    model, faults = loader.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(faults.values()), faults
    return model.eval().requires_grad_(False)


def logits_of(model, ids):
    return model(input_ids=torch.tensor([ids]), use_cache=False).logits[0]


def summed_loss(model, rows):
    return sum(F.cross_entropy(logits_of(model, r[:-1]), torch.tensor(r[1:]), reduction="sum") for r in rows)


def assert_near(ours, theirs, share=1e-4):
    """To a share of the largest value, since the families' logits differ a thousandfold in size."""
    torch.testing.assert_close(ours, theirs, atol=share * float(theirs.abs().max()) + 1e-8, rtol=0)


def conversations(path, count=12):
    lines = prose(3).splitlines()
    turns = [(line.split()[0], line[: 12 + 2 * at]) for at, line in enumerate(lines[:count])]
    roles = ("user", "assistant")
    rows = [[{"role": r, "content": c} for r, c in zip(roles, turn, strict=True)] for turn in turns]
    return write_rows(path, [{"messages": row} for row in rows])


def tune(folder, out, *flags, steps=4):
    data = conversations(out.parent / "chats.jsonl")
    fixed = [
        "--steps",
        steps,
        "--batch-size",
        3,
        "--precision",
        "fp32",
        "--device",
        "cpu",
        "--json",
        "--debug",
    ]
    return snug("sft", "--init", folder, "--data", data, "--out", out, *fixed, *flags).json


def export(run, out, *flags):
    return snug("export", run, "--out", out, "--json", "--debug", *flags).json


def frozen_model(folder, adapter=None, dtype="fp32", offload="none", precision="fp32"):
    stored = open_model(str(folder))
    model = empty_model(stored.spec, Kernels(precision=precision), torch.float32, adapter, frozen=True)
    if needs_holding(model, dtype, offload):
        hold_frozen(model, stored, dtype, offload, CPU, silent)
    materialise(model, CPU)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            parameter.detach().normal_(0, 0.05, generator=generator)
        else:
            parameter.copy_(stored.weight(name))
    return model


def gradients(model, *rows):
    """Several rows must begin alike."""
    model.zero_grad()
    part = one_pass(rows)
    loss = model.cross_entropy(part.hidden(model), part.targets)
    loss.backward()
    return loss.detach(), {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


@torch.no_grad()
def check_logits(folder, reference):
    """Alone, padded beside another row, packed behind another example, and continued from a cache."""
    model, ids = frozen_model(folder), some_ids(30)
    expected, row, other = logits_of(reference, ids), torch.tensor([ids]), torch.tensor([ids[::-1]])
    assert_near(model.logits(model.hidden(row)), expected)
    padded = torch.cat((other, F.pad(row[:, :20], (0, 10))))
    assert_near(model.logits(model.hidden(padded))[30:50], expected[:20], 1e-3)
    assert_near(model.logits(model.hidden(torch.cat((other, row), 1), lengths=[30, 30]))[30:], expected)
    if model.spec.packs:
        _check_tree(model, reference)
    cache = model.new_cache(64, CPU)
    for start, stop in ((0, 11), (11, 12), (12, 13), (13, 24), (24, 25), (9, 12)):
        cache.length = start
        assert_near(model.logits(model.hidden(row[:, start:stop], cache=cache)), expected[start:stop], 1e-3)


def one_pass(rows):
    """It has the beginnings that they share once."""
    limits = PassLimits(len(rows), max(map(len, rows)), shared_cost=0.0)
    examples = [Example(np.array(row), np.ones(len(row), bool)) for row in rows]
    (part,) = split_batch(examples, limits, Group(), CPU)
    assert bool(part.branches) == (len(rows) > 1)
    return part


def passes_for(spec, ids):
    """One row alone, and where the family packs, a tree of three."""
    return [[ids], [ids, ids[:14] + ids[20:], ids[::-1]]] if spec.packs else [[ids]]


def _check_tree(model, reference):
    """The row is longer than the tiny models' context, and what is shared longer than their window."""
    ids = some_ids(200)
    part = one_pass([ids[:12] + ids[at : at + 25 + at // 20] for at in range(20, 170, 25)] + [ids[170:]])
    assert part.tokens.numel() > 128
    expected = [logits_of(reference, each.tokens[:-1].tolist()) for each in part.examples]
    assert_near(model.logits(part.hidden(model)), torch.cat(expected), 1e-3)


def check_decoding(folder, reference):
    """Sequences that join and leave get the log-probabilities that each has alone."""
    model, ids = frozen_model(folder), some_ids(60)
    generator = Generator(model, CPU, Room(64, 3, 192))
    prompts = [ids[:20], ids[:12] + ids[40:43], ids[30:33], ids[:20] + ids[50:], ids[5:6], ids[:14]]
    requests = [
        Request(prompt, Sampler(Sampling(count, seed=0)), (), small_tokenizer(), likeliest=0)
        for prompt, count in zip(prompts, (4, 12, 7, 5, 9, 3), strict=True)
    ]
    for request in generator.in_order(requests):
        expected = logits_of(reference, request.seen[:-1]).log_softmax(-1)[len(request.prompt) - 1 :]
        found = torch.tensor([each.logprob for each in request.scores])
        assert_near(found, expected[range(len(found)), request.reply], 1e-3)


def check_gradients(folder, reference):
    """Against peft's, with and without recomputation."""
    model, ids = frozen_model(folder, Adapter(rank=2, alpha=6)), some_ids(30)
    theirs, matrices = in_transformers(folder), model.spec.matrices()
    paths = {name.replace(".language_model.", "."): name for name, _ in theirs.named_modules()}
    config = peft.LoraConfig(
        r=2,
        lora_alpha=6,
        target_modules=[paths[name] for name in matrices],
        fan_in_fan_out=bool(model.spec.count("transposed")),
    )
    peft.inject_adapter_in_model(config, theirs)
    pairs = {
        f"{name}.lora_{half}": theirs.get_parameter(f"{paths[name]}.lora_{half.upper()}.default.weight")
        for name in matrices
        for half in "ab"
    }
    for name, parameter in pairs.items():
        parameter.detach().copy_(model.get_parameter(name).detach())
    for rows, count in itertools.product(passes_for(model.spec, ids), (0, len(model.blocks))):
        theirs.zero_grad()
        expected = summed_loss(theirs, rows)
        expected.backward()
        model.recomputed_blocks = count
        loss, found = gradients(model, *rows)
        assert_near(loss, expected.detach())
        assert found.keys() == {name for name, parameter in pairs.items() if parameter.grad is not None}
        for name, gradient in found.items():
            assert_near(gradient, pairs[name].grad, 5e-3)


def check_nf4(folder, reference):
    """Against transformers on weights that bitsandbytes has rounded. Streaming must change nothing."""
    adapter, ids, rounded = Adapter(rank=2, alpha=4), some_ids(30), in_transformers(folder)
    model = frozen_model(folder, dtype="nf4")
    for name, role in model.spec.roles().items():
        if role in BLOCK_ROLES:
            weight = rounded.get_parameter(name).T if role == "transposed" else rounded.get_parameter(name)
            codes = quantize_4bit(weight.reshape(1, -1), blocksize=64, quant_type="nf4")
            weight.copy_(dequantize_4bit(*codes).view(weight.shape))
    with torch.no_grad():
        assert_near(model.logits(model.hidden(torch.tensor([ids]))), logits_of(rounded, ids))
    for dtype in ("fp32", "nf4"):
        resident, streamed = (
            gradients(frozen_model(folder, adapter, dtype, to), ids) for to in ("none", "disk")
        )
        torch.testing.assert_close(streamed, resident, atol=1e-5, rtol=1e-4)


def check_tuning(folder, reference, *flags):
    """It learns, resumes bit for bit, and its export gives its logits in transformers. Returns the run."""
    place = folder.with_name(f"{folder.name}-{'-'.join(map(str, flags))}".replace("|", ""))
    place.mkdir()
    whole, resumed, ids = place / "whole", place / "resumed", some_ids(30)
    flags = (*flags, "--save-every", 2)
    tune(folder, whole, *flags)
    shutil.copytree(whole, resumed)
    shutil.rmtree(checkpoints(resumed)[-1])
    assert checkpoints(resumed)
    tune(folder, resumed, *flags)
    assert_identical(whole, resumed)
    assert len(metrics(whole)) == 4
    export(whole, place / "merged", "--dtype", "fp32")
    tuned = logits_of(in_transformers(place / "merged"), ids)
    assert_near(snuglm.load(whole, device="cpu", report=silent).logits(ids), tuned)
    assert not torch.allclose(tuned, logits_of(reference, ids))
    if any("lora" in name for name in tensors(whole)):
        export(whole, place / "adapter", "--format", "peft", "--dtype", "fp32")
        assert_near(logits_of(in_peft(place / "adapter"), ids), tuned, 1e-3)
    return whole


def check_export(folder, reference):
    """Its tensors are those that transformers saves, under the same names, unless it is only a part."""
    out, ids = folder.with_name("copy"), some_ids(30)
    export(folder, out)
    copy = in_transformers(out)
    assert_near(logits_of(copy, ids), logits_of(reference, ids))
    # Older checkpoints, which are linked and not made here, have other names and store masks.
    is_whole = copy.config.model_type == transformers.AutoConfig.from_pretrained(folder).model_type
    if is_whole and not folder.is_symlink():
        ours, theirs = (load_file(each / "model.safetensors") for each in (out, folder))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def check_processes(folder, reference):
    """Two processes, sharded or not, learn what one does."""
    data, together = conversations(folder.with_name("chats.jsonl")), []
    for name, flags in {"full": [], "lora": ["--lora-rank", 2]}.items():
        command = ["sft", "--init", folder, "--data", data, "--steps", 2, "--batch-size", 3, *FP32, *flags]
        command += ["--device", "cpu", "--micro-batch", 1, "--grad-checkpoint", "--json", "--out"]
        one = folder.with_name(f"{name}-alone")
        assert snug(*command, one).code == 0
        together += [
            (one, command, folder.with_name(name + mode), mode) for mode in ("--shard", "--no-shard")
        ]
    in_processes(
        2, folder.parent, run_commands, *([*command, out, mode] for _, command, out, mode in together)
    )
    for one, _, out, _ in together:
        assert_close(out, one, 0.02)
        assert_near(*(torch.tensor([row["loss"] for row in metrics(run)]) for run in (out, one)))


def check_bf16(folder, reference):
    """Products in bf16, and trained weights in bf16 beside products of either type."""
    ids, stored = some_ids(30), open_model(str(folder))
    models = [frozen_model(folder, Adapter(rank=2, alpha=0.01), "bf16", precision="bf16")]
    for precision, dtype in (("bf16", torch.float32), ("bf16", torch.bfloat16), ("fp32", torch.bfloat16)):
        models.append(empty_model(stored.spec, Kernels(precision=precision), dtype))
        materialise(models[-1], CPU)
        for name, parameter in models[-1].named_parameters():
            parameter.detach().copy_(stored.weight(name))
    for model, rows in itertools.product(models, passes_for(stored.spec, ids)):
        model.recomputed_blocks = 1
        loss, found = gradients(model, *rows)
        assert_near(loss, summed_loss(reference, rows), 0.03)
        assert found and all(gradient.isfinite().all() for gradient in found.values())


def in_peft(folder):
    model = peft.AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model.eval().requires_grad_(False)


def check_multimodal(folder, reference):
    """The text model's logits, and exports that give the tuned ones, alone and on the whole model."""
    ids, whole = some_ids(30), transformers.AutoModelForImageTextToText
    run, merged, adapter = (folder.with_name(name) for name in ("run", "merged", "adapter"))
    assert_near(snuglm.load(folder, device="cpu", report=silent).logits(ids), logits_of(reference, ids))
    tune(folder, run, "--lora-rank", 2, steps=2)
    tuned = snuglm.load(run, device="cpu", report=silent).logits(ids)
    assert not torch.allclose(tuned, logits_of(reference, ids), atol=1e-3)
    export(run, merged, "--dtype", "fp32")
    assert_near(logits_of(in_transformers(merged), ids), tuned)
    export(run, adapter, "--format", "peft", "--dtype", "fp32")
    if type(reference.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        adapted = in_peft(adapter)
    else:
        adapted = peft.PeftModel.from_pretrained(in_transformers(folder, whole), adapter)
    assert_near(logits_of(adapted, ids).detach(), tuned, 1e-3)
