"""Reading a Hugging Face folder, a tensor at a time. Only safetensors are read: a pickle can run code."""

import contextlib
import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from snuglm.config.execution import TORCH_NAMES
from snuglm.config.spec import BLOCK_ROLES, HEAD, TABLE_ROLES, ModelSpec
from snuglm.core.checksums import remembered_sha256
from snuglm.core.errors import UserError
from snuglm.core.events import Notice, Reporter
from snuglm.core.files import Damaged, read_versioned
from snuglm.data.chat.renderer import stop_ids
from snuglm.data.tokenizer.files import read_text
from snuglm.data.tokenizer.fit import check_fits, template_tokens
from snuglm.data.tokenizer.tokenizer import Tokenizer
from snuglm.store.tensors import StoredTensor, open_safetensors
from snuglm.weights.hf_config import read_spec
from snuglm.weights.merging import with_vocabulary
from snuglm.weights.stored import MARKER, MARKER_VERSION, StoredModel

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
STORED_TYPES = {full: short for short, full in TORCH_NAMES.items()}
AGAIN = "Copy, download or export the model again."


def open_folder(folder: Path, name: str, report: Reporter, to_tune: bool = False) -> StoredModel:
    """A model `to_tune` gets rows for the tokens of its chat template that have none."""
    config = read_json(folder / CONFIG)
    spec = read_spec(config, folder / CONFIG, report)
    files = _weight_files(folder, name)
    entries = {key: tensor for file in files for key, tensor in _tensors(file).items()}
    if spec.foreign:
        from snuglm.weights.foreign_tensors import foreign_tensors

        entries, unused = foreign_tensors(spec, entries, name)
        if unused and "text_config" not in config:
            report(
                Notice(f"{name} has {len(unused):,} tensors that are not used, such as {unused[0]}.", True)
            )
    spec = _settle_head(spec, entries, name, report)
    _check_tensors(spec, entries, name)
    tokenizer = Tokenizer.load(folder)
    added = [tokenizer.special_ids[text] + 1 for text in template_tokens(tokenizer)] if to_tune else []
    rows = max([spec.vocab_size, *added])
    check_fits(tokenizer, rows, name)
    generation = read_json(folder / GENERATION_CONFIG) if (folder / GENERATION_CONFIG).is_file() else {}
    declared = generation.get("eos_token_id", config.get("eos_token_id"))
    ends = [
        each for each in (declared if isinstance(declared, list) else [declared]) if isinstance(each, int)
    ]
    # Many families keep a few gains and routers in fp32 beside narrow matrices.
    counted = (*TABLE_ROLES, *BLOCK_ROLES) if spec.foreign else set(spec.roles().values())
    types = {STORED_TYPES[entries[key].dtype] for key, role in spec.roles().items() if role in counted}
    stored = StoredModel(
        name=name,
        folder=folder,
        spec=spec,
        tokenizer=tokenizer,
        tensor=entries.__getitem__,
        dtype=types.pop() if len(types) == 1 else "fp32",
        native=bool(_marker(folder).get("native")),
        stop_ids=tuple(dict.fromkeys([*stop_ids(tokenizer), *ends])),
        hash_weights=lambda: hashlib.sha256("".join(map(remembered_sha256, files)).encode()).hexdigest(),
    )
    return with_vocabulary(stored, rows)


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(read_text(path)))
    except (ValueError, TypeError, RecursionError) as error:
        raise UserError(f"Cannot read {path} as a JSON object ({error}). {AGAIN}") from error


def shard_names(folder: Path) -> list[str]:
    places = read_json(folder / INDEX).get("weight_map")
    names = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
    if not names or any(Path(name).name != name or not name.endswith(".safetensors") for name in names):
        raise UserError(f"{folder / INDEX} must list safetensors files in its own folder. {AGAIN}")
    return names


def weights_here(folder: Path) -> tuple[int, bool]:
    """Their bytes, and whether that is all. A download that was cut short leaves some shards."""
    is_sharded = (folder / INDEX).is_file() and not (folder / WEIGHTS).is_file()
    files = [folder / name for name in (shard_names(folder) if is_sharded else [WEIGHTS])]
    sizes = [file.stat().st_size for file in files if file.is_file()]
    return sum(sizes), len(sizes) == len(files)


def _weight_files(folder: Path, name: str) -> list[Path]:
    if (folder / WEIGHTS).is_file():
        return [folder / WEIGHTS]
    if (folder / INDEX).is_file():
        return [folder / shard for shard in shard_names(folder)]
    pickles = [path.name for path in folder.iterdir() if path.suffix in (".bin", ".pt", ".pth", ".ckpt")]
    found = f"only pickled weights ({min(pickles)})" if pickles else f"no {WEIGHTS}"
    raise UserError(
        f"{name} has {found}. snuglm reads only safetensors, because loading a pickle can run code. "
        "If you trust the model, load it in transformers and call save_pretrained."
    )


def _tensors(file: Path) -> dict[str, StoredTensor]:
    try:
        return open_safetensors(file)
    except (OSError, SafetensorError) as error:
        raise UserError(f"{file} is missing, cut short or damaged ({error}). {AGAIN}") from error


def _settle_head(spec: ModelSpec, entries: dict[str, StoredTensor], name: str, report: Reporter) -> ModelSpec:
    """A tied matrix may be stored under either name, or both. If they differ, transformers unties them."""
    key = f"{spec.foreign.head}.weight" if spec.foreign else HEAD
    if not spec.tie or key not in entries:
        return spec
    head = entries[key]
    if entries.setdefault(spec.embedding, head) is head or _equal(head, entries[spec.embedding]):
        del entries[key]
        return spec
    report(Notice(f"{name} says that its head is tied but stores a different one, which is used.", True))
    if spec.foreign:
        from snuglm.weights.foreign_config import with_settings

        return with_settings(spec, tie_word_embeddings=False)
    return dataclasses.replace(spec, tie=False)


def _equal(first: StoredTensor, second: StoredTensor) -> bool:
    pairs = zip(first.pieces(), second.pieces(), strict=True)
    return first.shape == second.shape and all(one.equal(other) for one, other in pairs)


def _check_tensors(spec: ModelSpec, entries: dict[str, StoredTensor], name: str) -> None:
    shapes = spec.shapes()
    for key, shape in shapes.items():
        if key not in entries:
            raise UserError(f"{name} lacks the tensor {key}, which its {CONFIG} calls for. {AGAIN}")
        entry = entries[key]
        if entry.dtype not in STORED_TYPES and spec.roles()[key] != "buffer":
            raise UserError(f"{name} holds {key} as {entry.dtype}. Use an fp32, bf16 or fp16 model.")
        if entry.shape != shape:
            raise UserError(f"{name}: {key} has shape {entry.shape}, but {CONFIG} says {shape}. {AGAIN}")
    if spec.foreign:
        return
    # Older files store the rotary frequencies, which follow from the config.
    if extra := [key for key in entries if key not in shapes and not key.endswith("rotary_emb.inv_freq")]:
        raise UserError(
            f"{name} has tensors that its {CONFIG} has no place for, such as {extra[0]}. "
            "Without them it would compute something else; choose another model."
        )


def _marker(folder: Path) -> dict[str, Any]:
    with contextlib.suppress(Damaged):
        return read_versioned(folder / MARKER, "export", MARKER_VERSION)
    return {}
