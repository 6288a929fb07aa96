"""A larger model that computes what a smaller one does, and whose new weights all come to learn.

Whatever is new reads with random weights and writes with zeros. The zeros keep the function; the random
weights give the zeros a gradient, which zeros on both sides would never get.
"""

import dataclasses
import math

import torch
from torch import Tensor

from snuglm.config.shape import round_up
from snuglm.config.spec import EMBEDDING, FINAL_NORM, HEAD, ModelSpec, divisors
from snuglm.core.errors import UserError
from snuglm.core.seeds import derive
from snuglm.model.weights import WeightSource

# New weights start at this share of the spread of the trained ones beside them.
FRESH_SPREAD = 0.5
WRITERS = ("o_proj.weight", "down_proj.weight")


def larger_spec(old: ModelSpec, layers: int | None, width: int | None, mlp: int | None) -> ModelSpec:
    """Heads keep their size, and grow in number with the width, as the MLP does."""
    check_ours(old)
    width = width or old.width
    if width <= old.width:
        return dataclasses.replace(old, layers=layers or old.layers, width=width, mlp=mlp or old.mlp)
    heads = old.heads * width // old.width
    if not old.qk_norm and old.heads * width % old.width:
        step = old.width // math.gcd(old.width, old.heads)
        raise UserError(
            f"This model widens by whole heads, in steps of {step}. Try --width {round_up(width, step)}."
        )
    kv_heads = next(
        count
        for count in divisors(heads)
        if heads // count <= old.heads // old.kv_heads
        and count >= old.kv_heads * _kv_copies(old, heads // count)
    )
    mlp = mlp or round_up(old.mlp * width / old.width, 64)
    return dataclasses.replace(
        old, layers=layers or old.layers, width=width, heads=heads, kv_heads=kv_heads, mlp=mlp
    )


def _kv_copies(old: ModelSpec, group: int) -> int:
    """How many KV heads the queries of one old KV head need, in groups of the new size."""
    return math.ceil(old.heads // old.kv_heads / group)


def check_ours(spec: ModelSpec) -> None:
    if spec.foreign:
        raise UserError(
            f"Only plain Llama, Qwen2 and Qwen3 models can grow, not this {spec.family}. Tune it as it is."
        )


def check_growth(old: ModelSpec, new: ModelSpec) -> None:
    check_ours(old)
    for name in ("layers", "width", "mlp", "heads"):
        was, wanted = getattr(old, name), getattr(new, name)
        if wanted < was:
            raise UserError(
                f"A model can only grow, and --{name} {wanted} is below its {was}. Give {was} or more."
            )
    if new.head_dim % old.head_dim:
        raise UserError(
            f"Heads of size {old.head_dim} can grow only to a multiple of it, not to {new.head_dim}. "
            f"Give --head-dim {old.head_dim}."
        )
    if new.kv_heads < old.kv_heads * _kv_copies(old, new.heads // new.kv_heads):
        raise UserError(
            f"{new.kv_heads} KV heads for {new.heads} heads cannot hold the model's {old.kv_heads} for "
            f"{old.heads}. Give --kv-heads {new.heads}, or keep {old.heads // old.kv_heads} heads to each."
        )
    if new.tie and not old.tie:
        raise UserError("Tying would discard the model's trained head. Give --no-tie.")
    if any(old.window_of(layer) != new.window_of(layer) for layer in range(old.layers)):
        raise UserError(
            "Other attention windows would change what the model computes. Drop --window-pattern."
        )
    if new.vocab_size != old.vocab_size:
        raise UserError(f"Growing keeps the model's vocabulary of {old.vocab_size:,}. Drop --vocab-size.")


class Growth:
    """The weights of the larger model, by name. New blocks come after the old ones."""

    def __init__(self, old: ModelSpec, new: ModelSpec, source: WeightSource) -> None:
        check_growth(old, new)
        self.old, self.new, self.source, self.shapes = old, new, source, new.shapes()
        # Padding the stream with zeros would lower its RMS, so it is scaled up by this, and the gains down.
        self.stretch = math.sqrt(new.width / old.width)
        self.spread = new.head_dim // old.head_dim
        old_group, group = old.heads // old.kv_heads, new.heads // new.kv_heads
        self.copies = _kv_copies(old, group)
        heads = torch.arange(old.heads)
        self.query_places = heads // old_group * self.copies * group + heads % old_group

    def __call__(self, name: str) -> Tensor:
        parts = name.split(".")
        if parts[1] == "layers" and int(parts[2]) >= self.old.layers:
            return self._in_new_block(name, ".".join([*parts[:2], str(self.old.layers - 1), *parts[3:]]))
        old = self.source(EMBEDDING if name == HEAD and self.old.tie else name).float()
        if name.endswith(("q_norm.weight", "k_norm.weight")):
            return self._longer_heads(old, 0, is_query="q_norm" in name)
        if name.endswith("norm.weight"):
            grown = torch.full(self.shapes[name], float(old.abs().mean()))
            grown[: len(old)] = old
            # A tied head is stretched along with the embedding.
            return grown / self.stretch ** (2 if name == FINAL_NORM and self.new.tie else 1)
        if name == EMBEDDING or name.endswith(WRITERS):
            return self._writer(name, old * self.stretch)
        return self._reader(name, old)

    def _in_new_block(self, name: str, last: str) -> Tensor:
        shape = self.shapes[name]
        if name.endswith((*WRITERS, ".bias")):
            return torch.zeros(shape)
        model = self.source(last).float()
        return torch.full(shape, float(model.abs().mean())) if len(shape) == 1 else self._fresh(name, model)

    def _fresh(self, name: str, beside: Tensor) -> Tensor:
        if beside.dim() == 1:
            return torch.zeros(self.shapes[name])
        spread = FRESH_SPREAD * float(beside.std()) or 0.02
        generator = torch.Generator().manual_seed(derive("grow", name, self.shapes[name]))
        return torch.empty(self.shapes[name]).normal_(0, spread, generator=generator)

    def _writer(self, name: str, old: Tensor) -> Tensor:
        grown = torch.zeros(self.shapes[name])
        if name.endswith("o_proj.weight"):
            by_head = grown.unflatten(1, (self.new.heads, -1))
            by_head[: len(old), self.query_places, : self.old.head_dim] = old.unflatten(
                1, (self.old.heads, -1)
            )
        else:
            grown[: old.shape[0], : old.shape[1]] = old
        return grown

    def _reader(self, name: str, old: Tensor) -> Tensor:
        grown = self._fresh(name, old)
        # The new columns read zeros, so only these matter to the function.
        kept = grown if old.dim() == 1 else grown[:, : self.old.width]
        if "self_attn" not in name:
            kept[: len(old)] = old
            return grown
        by_head, heads = kept.unflatten(0, (-1, self.new.head_dim)), old.unflatten(0, (-1, self.old.head_dim))
        if "q_proj" in name:
            # Under QK norm, it is the gain that silences the added dimensions.
            by_head[self.query_places] = self._longer_heads(heads, 1, is_query=not self.old.qk_norm)
            return grown
        heads = heads.repeat_interleave(self.copies, dim=0)
        heads = self._longer_heads(heads, 1, is_query=False) if "k_proj" in name else heads
        by_head[: len(heads), : heads.shape[1]] = heads
        return grown

    def _longer_heads(self, old: Tensor, dim: int, is_query: bool) -> Tensor:
        """Repeating each dimension keeps the RMS, and leaves its first copy at its old rotary frequency.

        A query keeps only that copy, scaled to undo the larger head's softmax scale.
        """
        grown = old.repeat_interleave(self.spread, dim=dim)
        if is_query:
            grown.unflatten(dim, (-1, self.spread)).movedim(dim + 1, 0)[1:] = 0
            grown *= math.sqrt(self.spread)
        return grown
