"""Models of a real shape with random weights, and conversations of an exact length for them."""

import json
import random
import shutil
from pathlib import Path

import torch
from running import snug

from snuglm.config.execution import TORCH_NAMES
from snuglm.core.events import silent
from snuglm.data.text.shards import Dataset
from snuglm.store.tensors import StoredTensor
from snuglm.weights.export.tensors import write_safetensors
from snuglm.weights.hf_config import read_spec

LLAMA_8B = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}
LLAMA_70B = LLAMA_8B | {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}
# Each is one token in every tokenizer used here.
WORDS = "the of and to in is for that with as on not this be are from or by it if".split()  # noqa: SIM905


def write_config(folder: Path, config: dict) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    return folder


def write_model(folder: Path, config: dict) -> Path:
    """Its tokenizer is trained to the whole vocabulary, since a large one takes memory too."""
    if (folder / "model.safetensors").exists():
        return folder
    data = write_config(folder, config) / "data"
    snug("prepare", "--out", data, "--vocab-size", min(config["vocab_size"], 2**17))
    Dataset.open(data).tokenizer.save(folder)
    shutil.rmtree(data)
    shapes = read_spec(config, folder, silent).shapes()
    noise = 0.02 * torch.randn(2**23, generator=torch.Generator().manual_seed(0))
    offsets = random.Random(0)

    def tensor(name: str) -> StoredTensor:
        def read(start: int, stop: int, buffer: object) -> torch.Tensor:
            rows = noise[offsets.randrange(2**20) :][: (stop - start) * made.columns].view(-1, made.columns)
            return rows + 1 if len(made.shape) == 1 and name.endswith("weight") else rows

        made = StoredTensor(shapes[name], "float32", read)
        return made

    dtype = next(short for short, full in TORCH_NAMES.items() if full == config["dtype"])
    write_safetensors(folder / "unfinished", shapes, tensor, dtype)
    (folder / "unfinished").rename(folder / "model.safetensors")
    return folder


def write_conversations(path: Path, count: int, words: int) -> Path:
    """With at least as many words as --context, each is cut to exactly that many tokens."""
    draw = random.Random(count + words)
    rows = (
        {"prompt": " ".join(draw.choices(WORDS, k=4)), "response": " ".join(draw.choices(WORDS, k=words))}
        for _ in range(count)
    )
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path
