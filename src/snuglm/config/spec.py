"""The architecture: the Qwen3 layout, which also covers Llama (no QK norm) and Qwen2 (QKV biases)."""

import functools
import math
from dataclasses import dataclass

from snuglm.core.errors import UserError
from snuglm.core.units import counted, format_count

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
FINAL_NORM = "model.norm.weight"
# By transformers' `model_type`: the fields of a `ModelSpec` that tell the family from the others.
FAMILIES = {
    "qwen3": {"qk_norm": True},
    "qwen2": {"qkv_bias": True},
    "llama": {},
}


@dataclass(frozen=True)
class RopeScaling:
    """Llama 3's stretching of the slow rotary frequencies."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_context: int


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp: int
    context: int
    tie: bool = False
    window: int = 0
    short_layers: tuple[int, ...] = ()
    qk_norm: bool = True
    qkv_bias: bool = False
    rope_theta: float = 10_000.0
    rope_scaling: RopeScaling | None = None
    norm_eps: float = 1e-6

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise UserError(
                f"--kv-heads {self.kv_heads} must divide the {self.heads} heads. "
                f"Choose from: {', '.join(map(str, divisors(self.heads)))}."
            )
        if self.head_dim % 2:
            raise UserError(
                f"Rotary positions need an even head size, not {self.head_dim}. "
                "Choose --head-dim, or --width divided by --heads, from 16, 32, 64, 128."
            )

    @property
    def family(self) -> str:
        return next(name for name, traits in FAMILIES.items() if traits.items() <= vars(self).items())

    def window_of(self, layer: int) -> int:
        """How many tokens a position of this layer sees, itself included; 0 means all before it."""
        return self.window if layer in self.short_layers else 0

    def block_matrices(self) -> dict[str, tuple[int, int]]:
        """The projections of one block, as (outputs, inputs)."""
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        return {
            "self_attn.q_proj": (queries, self.width),
            "self_attn.k_proj": (keys, self.width),
            "self_attn.v_proj": (keys, self.width),
            "self_attn.o_proj": (self.width, queries),
            "mlp.gate_proj": (self.mlp, self.width),
            "mlp.up_proj": (self.mlp, self.width),
            "mlp.down_proj": (self.width, self.mlp),
        }

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every weight under its Hugging Face name. A tied head has no entry."""
        block: dict[str, tuple[int, ...]] = {
            "input_layernorm.weight": (self.width,),
            "post_attention_layernorm.weight": (self.width,),
        }
        for name, shape in self.block_matrices().items():
            block[f"{name}.weight"] = shape
            if self.qkv_bias and name.endswith(("q_proj", "k_proj", "v_proj")):
                block[f"{name}.bias"] = shape[:1]
        if self.qk_norm:
            block |= {f"self_attn.{name}.weight": (self.head_dim,) for name in ("q_norm", "k_norm")}
        shapes: dict[str, tuple[int, ...]] = {EMBEDDING: (self.vocab_size, self.width)}
        for layer in range(self.layers):
            shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in block.items()}
        shapes[FINAL_NORM] = (self.width,)
        return shapes if self.tie else shapes | {HEAD: shapes[EMBEDDING]}

    @property
    def parameters(self) -> int:
        return _parameters(self)

    @property
    def block_parameters(self) -> int:
        """The matrix weights of one block."""
        return sum(map(math.prod, self.block_matrices().values()))

    @property
    def matmul_parameters(self) -> int:
        """The weights that every token is multiplied by: all blocks and the head."""
        return self.layers * self.block_parameters + self.vocab_size * self.width

    def flops_per_token(self, context: int) -> int:
        """Forward and backward. Attention counts only the positions that a token can see."""
        windows = (min(self.window_of(layer) or context, context) for layer in range(self.layers))
        seen = sum(window - window**2 / (2 * context) for window in windows)
        return int(6 * self.matmul_parameters + 12 * self.heads * self.head_dim * seen)

    def describe(self) -> str:
        heads = counted(self.heads, "head") + (
            f" ({self.kv_heads} KV)" if self.kv_heads != self.heads else ""
        )
        return (
            f"{format_count(self.parameters)} parameters: {counted(self.layers, 'layer')}, "
            f"width {self.width}, {heads}, MLP {self.mlp}, context {self.context}, "
            f"vocabulary {self.vocab_size:,}, {'tied' if self.tie else 'separate'} head"
        )


@functools.lru_cache(maxsize=64)
def _parameters(spec: ModelSpec) -> int:
    return sum(map(math.prod, spec.shapes().values()))


def divisors(number: int) -> list[int]:
    return [candidate for candidate in range(1, number + 1) if number % candidate == 0]
