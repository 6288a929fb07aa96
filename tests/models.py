"""Small models for tests, made by transformers rather than by us."""

import functools
import json

import pytest
import torch
import transformers
from support import prose

from snuglm.core.errors import UserError
from snuglm.data.tokenizer.bpe import train_tokenizer
from snuglm.weights.locate import open_model

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
AWKWARD = (
    "def f(x):\n\tif x  >= 12345.678:\n        return 'It'LL  be'\r\n\n  中文字符 and 🧑‍🚀🎉 naïve Привет  \n"
)
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
WINDOWS = {
    "use_sliding_window": True,
    "sliding_window": 8,
    "layer_types": ["sliding_attention", "full_attention"],
}
KINDS = {
    "qwen3": ("qwen3", {}),
    "qwen3-tied": ("qwen3", {"tie_word_embeddings": True, "num_key_value_heads": 4, "head_dim": 32}),
    "qwen3-windowed": ("qwen3", WINDOWS),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "llama": ("llama", {"rms_norm_eps": 1e-3}),
    "llama-scaled": ("llama", {"rope_parameters": LLAMA3_ROPE}),
}


@functools.cache
def small_tokenizer():
    return train_tokenizer([prose(1), AWKWARD.replace("🎉", "") * 5], 384)


def reference_model(folder, kind="qwen3", tokenizer=None, **changes):
    """Save a random model whose every weight matters, and return it."""
    family, options = KINDS[kind]
    tokenizer = tokenizer or small_tokenizer()
    sizes = {
        "vocab_size": tokenizer.vocab_size,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 128,
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_id,
    }
    config = transformers.AutoConfig.for_model(family, **sizes | options | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        weight.normal_(1.0 if "norm" in name else 0.0, 0.12, generator=generator)
    model.save_pretrained(folder)
    tokenizer.save(folder)
    return model


def in_transformers(folder):
    loader = transformers.AutoModelForCausalLM
    model, faults = loader.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(faults.values()), faults
    return model.eval().requires_grad_(False)


def logits_of(model, ids):
    return model(torch.tensor([ids])).logits[0]


def some_ids(count=50):
    return small_tokenizer().encode(prose(2))[:count]


def assert_close(ours, theirs, tolerance=1e-4):
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@functools.cache
def smol_folder():
    try:
        return open_model(SMOL).folder
    except UserError as error:
        pytest.skip(str(error))
