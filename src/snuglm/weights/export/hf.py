"""A plain Hugging Face folder, and a PEFT adapter."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from snuglm.config.execution import BYTES
from snuglm.config.spec import ModelSpec
from snuglm.core.errors import UserError
from snuglm.core.events import Reporter
from snuglm.core.files import write_text
from snuglm.store.tensors import StoredTensor
from snuglm.weights.export.tensors import in_shards, with_progress, write_safetensors
from snuglm.weights.hf_config import config_of
from snuglm.weights.hf_folder import CONFIG, GENERATION_CONFIG, INDEX, WEIGHTS, read_json
from snuglm.weights.stored import StoredModel

DEFAULT_SHARD_MB = 5000.0
PEFT_PREFIX = "base_model.model."


def write_folder(
    stored: StoredModel, folder: Path, dtype: str, shard_mb: float, card: str, report: Reporter
) -> dict[str, str]:
    """Returns the SHA-256 of each file of weights."""
    spec = stored.spec
    _write_json(folder / CONFIG, config_of(spec, dtype) | _start_and_stop(stored))
    _write_companions(stored, folder, card)

    tensors: Mapping[str, StoredTensor] = {name: stored.tensor(name) for name in spec.shapes()}
    exact = {tensors[name] for name, role in spec.roles().items() if role == "buffer"}
    if spec.foreign:
        from snuglm.weights.foreign_tensors import as_published

        # What the family stores wider than its matrices stays so.
        exact |= {each for each in tensors.values() if each.dtype == "float32" and stored.dtype != "fp32"}
        tensors = as_published(spec, tensors)
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    source = with_progress(tensors.__getitem__, shapes, report)
    kept = {name for name, tensor in tensors.items() if tensor in exact}
    shards = list(in_shards(shapes, dtype, shard_mb * 1e6))
    places, checksums = dict[str, str](), {}
    for number, shard in enumerate(shards, start=1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else WEIGHTS
        checksums[name] = write_safetensors(folder / name, shard, source, dtype, kept)
        places |= dict.fromkeys(shard, name)
    if len(shards) > 1:
        sizes = {"total_parameters": spec.parameters, "total_size": spec.parameters * BYTES[dtype]}
        _write_json(folder / INDEX, {"metadata": sizes, "weight_map": places})
    return checksums


def write_adapter(stored: StoredModel, folder: Path, dtype: str, card: str) -> None:
    run = stored.run
    if run is None or run.base is None or run.record.recipe.adapter is None:
        raise UserError(
            f"{stored.name} has no adapter. --format peft needs a run of `snug sft --lora-rank N`."
        )
    spec, adapter, learned = stored.spec, run.record.recipe.adapter, run.checkpoint.stored_tensors()
    modules = list(adapter.adapted(spec.matrices()))
    moved = _names_in_base(run.base)
    tensors = {
        f"{PEFT_PREFIX}{moved.get(module, module)}.lora_{half.upper()}.weight": learned[
            f"{module}.lora_{half}"
        ]
        for module in modules
        for half in "ab"
    }
    tables = [name.removesuffix(".weight") for name in dict.fromkeys((spec.embedding, spec.head))]
    for table in tables if adapter.tokens else ():
        # peft keeps the rows as they have become, and not what was added to them.
        rows = stored.tensor(f"{table}.weight").rows_at(adapter.tokens)
        key = f"{PEFT_PREFIX}{moved.get(table, table)}.token_adapter.trainable_tokens_delta"
        tensors[key] = StoredTensor.of(rows)
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    write_safetensors(folder / "adapter_model.safetensors", shapes, tensors.__getitem__, dtype)
    config = adapter.peft_config() | {
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": run.base.name,
        "bias": "none",
        "target_modules": _targets(spec, [moved.get(module, module) for module in modules]),
        "inference_mode": True,
    }
    if spec.count("transposed"):
        config["fan_in_fan_out"] = True
    if adapter.tokens:
        config["trainable_token_indices"] = {moved.get(table, table): adapter.tokens for table in tables}
    _write_json(folder / "adapter_config.json", config)
    _write_companions(stored, folder, card)


def _names_in_base(base: StoredModel) -> dict[str, str]:
    """peft puts an adapter on all of a multimodal base, where the text model's modules have longer names."""
    config = {} if base.run else read_json(base.folder / CONFIG)
    if not base.spec.foreign or config.get("model_type", base.spec.family) == base.spec.family:
        return {}
    from snuglm.weights.foreign_tensors import names_in_whole

    return names_in_whole(config)


def _targets(spec: ModelSpec, modules: list[str]) -> list[str]:
    """The last parts of their names, where those select no other module."""
    short = {name.rpartition(".")[2] for name in modules}
    selected = {name for name in spec.matrices() if name.rpartition(".")[2] in short}
    return sorted(short) if selected == set(modules) and not spec.foreign else modules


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
