"""A base model's weights with what a run learned beside them, computed a few rows at a time."""

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from snuglm.config.adapter import Adapter
from snuglm.core.errors import UserError
from snuglm.store.tensors import StoredTensor
from snuglm.weights.stored import StoredModel

if TYPE_CHECKING:
    from torch import Tensor


def merging(
    base: StoredModel, learned: Mapping[str, StoredTensor], adapter: Adapter
) -> Callable[[str], StoredTensor]:
    """What was changed is in fp32: rounding it to half precision would lose much of a small update."""
    roles = base.spec.roles()

    def tensor(name: str) -> StoredTensor:
        stem, original = name.removesuffix("weight"), base.tensor(name)
        if name.endswith("weight") and f"{stem}lora_a" in learned:
            a, b = learned[f"{stem}lora_a"], learned[f"{stem}lora_b"]

            def merge(rows: "Tensor", start: int, stop: int) -> "Tensor":
                left, right = (
                    (a.whole().T, b.whole().T) if roles[name] == "transposed" else (b.whole(), a.whole())
                )
                return rows.float().addmm_(left[start:stop], right, alpha=adapter.scale)

            return original.changed(merge, "float32")
        if name.endswith("weight") and f"{stem}lora_tokens" in learned:

            def add_tokens(rows: "Tensor", start: int, stop: int) -> "Tensor":
                rows = rows.float()
                for token, change in zip(adapter.tokens, learned[f"{stem}lora_tokens"].whole(), strict=True):
                    if start <= token < stop:
                        rows[token - start] += change
                return rows

            return original.changed(add_tokens, "float32")
        return original

    return tensor


def with_vocabulary(base: StoredModel, size: int) -> StoredModel:
    """With rows for tokens that were added to the tokenizer alone. Each starts as the mean of the others."""
    spec = base.spec
    if size <= spec.vocab_size:
        return base
    if spec.foreign:
        from snuglm.weights.foreign_config import with_settings

        # Gemma 4 has a second table, with a size of its own.
        sizes = json.loads(spec.foreign.config).items()
        keys = [key for key, value in sizes if key.startswith("vocab_size") and value == spec.vocab_size]
        spec = with_settings(spec, **dict.fromkeys(keys, size))
    else:
        spec = dataclasses.replace(spec, vocab_size=size)
    was = base.spec.shapes()
    tables = {name: shape for name, shape in spec.shapes().items() if shape != was[name]}
    if spec.vocab_size != size or any(shape != (size, *was[name][1:]) for name, shape in tables.items()):
        raise UserError(
            f"The chat template of {base.name} uses tokens that have no embedding, and this {spec.family} "
            "model cannot be given more. Use a template without them."
        )

    @functools.cache
    def tensor(name: str) -> StoredTensor:
        return _lengthened(base.tensor(name), size) if name in tables else base.tensor(name)

    added = base.added_rows + size - base.spec.vocab_size
    return dataclasses.replace(base, spec=spec, tensor=tensor, added_rows=added)


def _lengthened(table: StoredTensor, size: int) -> StoredTensor:
    import torch

    total = torch.stack([piece.double().sum(0) for piece in table.pieces()]).sum(0)
    mean = (total / table.rows).to(getattr(torch, table.dtype))

    def read(start: int, stop: int, buffer: "Tensor | None") -> "Tensor":
        old = table.read(min(start, table.rows), min(stop, table.rows), None)
        return torch.cat((old, mean.expand(stop - start - len(old), -1)))

    return StoredTensor((size, *table.shape[1:]), table.dtype, read)
