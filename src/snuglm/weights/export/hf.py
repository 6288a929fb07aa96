"""A plain Hugging Face folder, and a PEFT adapter."""

import json
from pathlib import Path
from typing import Any

from snuglm.config.adapter import is_adapter
from snuglm.config.execution import BYTES
from snuglm.core.errors import UserError
from snuglm.core.events import Reporter
from snuglm.core.files import write_text
from snuglm.weights.export.tensors import in_shards, with_progress, write_safetensors
from snuglm.weights.hf_config import config_of
from snuglm.weights.hf_folder import CONFIG, GENERATION_CONFIG, INDEX, WEIGHTS
from snuglm.weights.stored import StoredModel

DEFAULT_SHARD_MB = 5000.0


def write_folder(
    stored: StoredModel, folder: Path, dtype: str, shard_mb: float, card: str, report: Reporter
) -> None:
    spec = stored.spec
    _write_json(folder / CONFIG, config_of(spec, dtype) | _start_and_stop(stored))
    _write_companions(stored, folder, card)

    source = with_progress(stored.weight, spec.shapes(), report)
    shards = list(in_shards(spec.shapes(), dtype, shard_mb * 1e6))
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, start=1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else WEIGHTS
        write_safetensors(folder / name, shard, source, dtype)
        places |= dict.fromkeys(shard, name)
    if len(shards) > 1:
        sizes = {"total_parameters": spec.parameters, "total_size": spec.parameters * BYTES[dtype]}
        _write_json(folder / INDEX, {"metadata": sizes, "weight_map": places})


def write_adapter(stored: StoredModel, folder: Path, dtype: str, card: str) -> None:
    run = stored.run
    if run is None or run.base is None or run.record.recipe.adapter is None:
        raise UserError(
            f"{stored.name} has no adapter. --format peft needs a run of `snug sft --lora-rank N`."
        )
    checkpoint, adapter = run.checkpoint, run.record.recipe.adapter
    tensors = {
        f"base_model.model.{name[:-1]}{name[-1].upper()}.weight": checkpoint.tensor(name)
        for name in checkpoint.names
        if is_adapter(name) and name.startswith("model.")
    }
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    write_safetensors(folder / "adapter_model.safetensors", shapes, tensors.__getitem__, dtype)
    config = adapter.peft_config() | {
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": run.base.name,
        "bias": "none",
        "target_modules": sorted({name.split(".")[-3] for name in tensors}),
        "inference_mode": True,
    }
    _write_json(folder / "adapter_config.json", config)
    _write_companions(stored, folder, card)


def _start_and_stop(stored: StoredModel) -> dict[str, Any]:
    return {
        "bos_token_id": stored.tokenizer.start_id,
        "eos_token_id": list(stored.stop_ids) if len(stored.stop_ids) > 1 else stored.stop_ids[0],
    }


def _write_companions(stored: StoredModel, folder: Path, card: str) -> None:
    tokenizer = stored.tokenizer
    padding = tokenizer.special_ids[tokenizer.roles.get("pad_token") or tokenizer.roles["eos_token"]]
    if padding >= stored.spec.vocab_size:  # generate() feeds it to the model after a finished reply.
        padding = tokenizer.eos_id
    tokens = _start_and_stop(stored) | {"pad_token_id": padding}
    _write_json(folder / GENERATION_CONFIG, stored.inherited.generation | tokens)
    tokenizer.save(folder)
    stored.inherited.save_licences(folder)
    write_text(folder / "README.md", card)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=1) + "\n")
