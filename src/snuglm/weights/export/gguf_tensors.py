"""A model's tensors under llama.cpp's names and in its layout. Nothing is read until it is written."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import gguf
import torch
from torch import Tensor

from snuglm.core.errors import UserError
from snuglm.store.tensors import StoredTensor
from snuglm.weights.export.gguf_linear_attention import in_tiled_order
from snuglm.weights.export.gguf_settings import Description
from snuglm.weights.stored import StoredModel

ARCHITECTURES = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
# Within a block, for what the gguf package has no name of its own.
BLOCK_NAMES = {
    "mlp.gate.weight": "ffn_gate_inp.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.down_proj": "ffn_down_exps.weight",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "layer_scalar": "layer_output_scale.weight",
}
ROTATED = ("q_proj.weight", "k_proj.weight", "q_proj.bias", "k_proj.bias")


class Placed(NamedTuple):
    origin: str  # The name that the user knows it by.
    tensor: StoredTensor


def gguf_tensors(stored: StoredModel, description: Description) -> dict[str, Placed]:
    """Rows are to be read in whole heads."""
    spec, family = stored.spec, description.family
    names = gguf.get_tensor_name_map(ARCHITECTURES[family.architecture], spec.layers)
    placed: dict[str, Placed] = {}
    for origin in spec.shapes():
        tensor = stored.tensor(origin)
        if family.pairs_neighbours and origin.endswith(ROTATED):
            tensor = _paired_as_neighbours(tensor, spec.head_dim)
        if ".linear_attn." in origin:
            tensor = in_tiled_order(origin, tensor, description.settings)
        elif family.gains_from_zero and origin.endswith("norm.weight"):
            tensor = tensor.changed(lambda rows, *_: rows.float() + 1, "float32")
        placed |= {name: Placed(origin, part) for name, part in _named(origin, tensor, names)}
    if family.separate_head and spec.tie:
        placed["output.weight"] = placed["token_embd.weight"]
    for name, factors in description.rotary_tensors.items():
        placed[name] = Placed(name, StoredTensor.of(factors))
    return placed


def _named(
    origin: str, tensor: StoredTensor, names: gguf.TensorNameMap
) -> Iterator[tuple[str, StoredTensor]]:
    block = f"blk.{origin.split('.')[2]}" if origin.startswith("model.layers.") else ""
    own = next((name for ending, name in BLOCK_NAMES.items() if origin.endswith(f".{ending}")), None)
    if origin.endswith("experts.gate_up_proj"):
        yield f"{block}.ffn_gate_exps.weight", _half_of_each(tensor, 0)
        yield f"{block}.ffn_up_exps.weight", _half_of_each(tensor, 1)
    elif own:
        yield f"{block}.{own}", tensor
    elif name := names.get_name(origin, try_suffixes=(".weight", ".bias")):
        yield name, tensor
    else:
        raise UserError(f"llama.cpp has no place for this model's {origin}. Export with --format hf.")


def _paired_as_neighbours(tensor: StoredTensor, head_dim: int) -> StoredTensor:
    def reorder(rows: Tensor, start: int, stop: int) -> Tensor:
        return rows.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).reshape(rows.shape)

    return tensor.changed(reorder, tensor.dtype)


def _half_of_each(experts: StoredTensor, half: int) -> StoredTensor:
    count, size = experts.shape[0], experts.shape[1] // 2

    def read(start: int, stop: int, buffer: Tensor | None) -> Tensor:
        parts = []
        for expert in range(start // size, math.ceil(stop / size)):
            first, last = max(start, expert * size), min(stop, (expert + 1) * size)
            shift = (expert + half) * size
            parts.append(experts.read(first + shift, last + shift, None))
        return torch.cat(parts)

    return StoredTensor((count, size, experts.columns), experts.dtype, read)
