"""The architecture: the Qwen3 layout, which also covers Llama (no QK norm) and Qwen2 (QKV biases)."""

import functools
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from snuglm.core.errors import UserError
from snuglm.core.files import since_version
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
# A weight's role is one of these, "router", "vector" or "buffer". GPT-2 stores its matrices transposed.
# A "direct" matrix is used past its module, where an adapter would be missed.
TABLE_ROLES, BLOCK_ROLES = ("embedding", "head", "table"), ("matrix", "transposed", "experts", "direct")
# A family's own code multiplies by these.
RAW_ROLES = ("experts", "direct")


@dataclass(frozen=True)
class RopeScaling:
    """Llama 3's stretching of the slow rotary frequencies."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_context: int


@dataclass(frozen=True)
class Foreign:
    """What is known of a model that transformers runs. The figures are counted in a pass without weights."""

    model_type: str
    config: str  # Its config.json.
    blocks: str  # The name of its list of blocks.
    tensors: tuple[tuple[str, tuple[int, ...], str], ...]  # Name, shape and role.
    head: str = "lm_head"  # The name of that module.
    logit_scale: float = 1.0
    logit_cap: float | None = None
    caches: bool = True  # False if it cannot go on from a cache, and reads its text again for each token.
    attention_only: bool = True  # False if any layer carries a state, or a convolution, along the tokens.
    batches: bool = False  # Whether sequences of unlike lengths can go on from their caches in one pass.
    fixed_context: bool = False  # Whether it has positions for no more tokens than its context.
    multiplied: int = 0  # The weights of the blocks that one token is multiplied by.
    # In fp32: the bytes that a block keeps for backward, on average and at most, and its temporaries.
    saved_per_token: int = 0
    most_saved_per_token: int = 0
    saved_per_pair: int = 0
    temporary_per_token: int = 0
    runs_narrow: bool = True  # False if its code fails in half precision.
    narrow_share: float = 1.0  # Of `saved_per_token`, what is kept in half precision, where norms stay wide.
    narrow_copies: int = since_version(11, 0)  # What half precision adds to `saved_per_pair`.
    packs: bool = since_version(10, False)  # Whether its tokens meet only in attention, which can be ours.
    row_caches: bool = since_version(10, False)  # Whether its keys and values then fit our cache too.

    def __hash__(self) -> int:
        return hash(self.config)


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
    foreign: Foreign | None = since_version(2, None)  # With this, the sizes above only describe the model.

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
        if self.foreign:
            return self.foreign.model_type
        return next(name for name, traits in FAMILIES.items() if traits.items() <= vars(self).items())

    @property
    def packs(self) -> bool:
        """Whether examples can share a row, and their beginnings, without seeing each other."""
        return self.foreign is None or self.foreign.packs

    def check_context(self, tokens: int) -> None:
        if self.foreign and self.foreign.fixed_context and tokens > self.context:
            raise UserError(
                f"This {self.family} model has positions for {self.context:,} tokens, not {tokens:,}. "
                f"Keep --context, or the text, to {self.context}."
            )

    def window_of(self, layer: int) -> int:
        """How many tokens a position of this layer sees, itself included; 0 means all before it."""
        return self.window if layer in self.short_layers else 0

    def block_matrices(self) -> dict[str, tuple[int, int]]:
        """The projections of one block, as (outputs, inputs)."""
        if self.foreign:  # Its blocks may differ, so this is one of each kind.
            return {name.rpartition(".")[2]: shape for name, shape in self.matrices().items()}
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
        if self.foreign:
            return {name: shape for name, shape, _ in self.foreign.tensors}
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

    def roles(self) -> Mapping[str, str]:
        """What each weight is, by its name."""
        return _roles(self)

    def matrices(self) -> Mapping[str, tuple[int, int]]:
        """Those that can take an adapter, by their modules' names, as (outputs, inputs)."""
        return _matrices(self)

    def count(self, *roles: str) -> int:
        """The weights that have one of these roles."""
        return sum(_counts(self)[role] for role in roles)

    @property
    def unsuited_precisions(self) -> tuple[str, ...]:
        """The own model's families are known to do well in bf16, however they are stored."""
        if self.foreign is None:
            return ()
        if not self.foreign.runs_narrow:
            return ("bf16", "fp16")
        return ("bf16",) if '"dtype": "float16"' in self.foreign.config else ()

    @property
    def embedding(self) -> str:
        return self._first("embedding") if self.foreign else EMBEDDING

    @property
    def head(self) -> str:
        if self.tie:
            return self.embedding
        return self._first("head") if self.foreign else HEAD

    def _first(self, role: str) -> str:
        return next(name for name, own in self.roles().items() if own == role)

    @property
    def parameters(self) -> int:
        return _counts(self).total() - self.count("buffer")

    @property
    def block_parameters(self) -> int:
        """The matrix weights of one block."""
        if self.foreign:
            return self.count(*BLOCK_ROLES) // self.layers
        return sum(map(math.prod, self.block_matrices().values()))

    @property
    def matmul_parameters(self) -> int:
        """The weights that every token is multiplied by: all blocks and the head."""
        blocks = self.foreign.multiplied if self.foreign else self.layers * self.block_parameters
        return blocks + self.vocab_size * self.width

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
def _roles(spec: ModelSpec) -> dict[str, str]:
    if spec.foreign:
        return {name: role for name, _, role in spec.foreign.tensors}
    roles = {name: "matrix" if len(shape) == 2 else "vector" for name, shape in spec.shapes().items()}
    return roles | {EMBEDDING: "embedding"} | ({} if spec.tie else {HEAD: "head"})


@functools.lru_cache(maxsize=64)
def _matrices(spec: ModelSpec) -> dict[str, tuple[int, int]]:
    found = {}
    for name, shape in spec.shapes().items():
        if spec.roles()[name] == "matrix":
            found[name.removesuffix(".weight")] = shape[0], shape[1]
        elif spec.roles()[name] == "transposed":
            found[name.removesuffix(".weight")] = shape[1], shape[0]
    return found


@functools.lru_cache(maxsize=64)
def _counts(spec: ModelSpec) -> Counter[str]:
    counts: Counter[str] = Counter()
    for name, shape in spec.shapes().items():
        counts[spec.roles()[name]] += math.prod(shape)
    return counts


def divisors(number: int) -> list[int]:
    return [candidate for candidate in range(1, number + 1) if number % candidate == 0]
