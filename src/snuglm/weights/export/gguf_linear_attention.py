"""Qwen 3.5's linear attention in llama.cpp's layout.

transformers keeps the value heads that share a key head together. llama.cpp has the first of each group,
then the second of each, and so on.
"""

import torch
from torch import Tensor

from snuglm.store.tensors import StoredTensor
from snuglm.weights.export.gguf_families import Values


def in_tiled_order(origin: str, tensor: StoredTensor, settings: Values) -> StoredTensor:
    part = origin.partition(".linear_attn.")[2].removesuffix(".weight")
    if part == "norm":
        return tensor
    size = 1 if part in ("in_proj_a", "in_proj_b", "A_log", "dt_bias") else settings["ssm_state_size"]
    order = torch.arange(settings["ssm_time_step_rank"] * size)
    order = order.view(settings["ssm_group_count"], -1, size).transpose(0, 1).flatten()
    if part == "out_proj":
        return tensor.changed(lambda rows, *_: rows[:, order], tensor.dtype)
    before = tensor.rows - len(order)  # Queries and keys, where it has them.
    order = torch.cat((torch.arange(before), before + order))

    def make() -> Tensor:
        rows = tensor.read(0, tensor.rows, None)[order]
        return -rows.float().exp() if part == "A_log" else rows

    shape = (tensor.rows, tensor.columns) if part == "conv1d" else tensor.shape
    return StoredTensor.computed(shape, "float32" if part == "A_log" else tensor.dtype, make)
