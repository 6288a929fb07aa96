"""The families that GGUF export knows, and how each differs from Llama in llama.cpp."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from snuglm.config.spec import ModelSpec

# Values of config.json, or GGUF's settings under the names of GGUFWriter's `add_` methods.
# A name with a dot is the key itself. Only Ollama reads those, where it has a model's code of its own.
Values = Mapping[str, Any]
SILU: Values = {"hidden_act": "silu"}
NO_BIAS: Values = {"attention_bias": False, "mlp_bias": False}
GEMMA: Values = {**NO_BIAS, "hidden_act": "gelu_pytorch_tanh", "hidden_activation": "gelu_pytorch_tanh"}
ALL_SPARSE: Values = {"mlp_only_layers": [], "decoder_sparse_step": 1}
SCALINGS = ("linear", "yarn")


class Unwritable(Exception):
    """llama.cpp would compute something else than this model does. The text says why."""


@dataclass(frozen=True)
class Family:
    architecture: str  # llama.cpp's name.
    settings: Callable[[ModelSpec, Values], Values] = lambda spec, config: {}
    # What llama.cpp assumes of config.json, whatever the file says.
    assumes: Values = field(default_factory=lambda: {**SILU, **NO_BIAS})
    scalings: tuple[str, ...] = SCALINGS  # Of rotary positions.
    pairs_neighbours: bool = False  # llama.cpp rotates neighbouring dimensions, not a head's two halves.
    partial_rotary: bool = False  # It may rotate only a part of each head.
    gains_from_zero: bool = False  # Its norms multiply by one plus their weights.
    square_attention: bool = False  # llama.cpp needs its heads to add up to its width.
    separate_head: bool = False  # llama.cpp needs the head even when it is tied.


def sliding_layers(spec: ModelSpec, config: Values) -> list[bool]:
    if not spec.foreign:
        return [spec.window_of(layer) > 0 for layer in range(spec.layers)]
    kinds = config.get("layer_types") if spec.family not in ("mistral", "mixtral", "phi3") else None
    kinds = kinds or ["sliding_attention"] * spec.layers
    return [bool(config.get("sliding_window")) and kind == "sliding_attention" for kind in kinds]


def _period(limited: list[bool]) -> int:
    """Of the layers with full attention."""
    period = [*limited, False].index(False) + 1
    if limited != [(layer + 1) % period != 0 for layer in range(len(limited))]:
        raise Unwritable("it needs layer_types to repeat, with one full layer at the end of each turn")
    return period


def _periodic_window(spec: ModelSpec, config: Values) -> Values:
    sliding = sliding_layers(spec, config)
    period = _period(sliding)
    return (
        {"sliding_window": config["sliding_window"], "sliding_window_pattern": period} if any(sliding) else {}
    )


def _check_query_scale(spec: ModelSpec, config: Values, layers_of_27b: int) -> None:
    assumed = spec.width // spec.heads if spec.layers == layers_of_27b else spec.head_dim
    if config["query_pre_attn_scalar"] != assumed:
        raise Unwritable(f"it takes query_pre_attn_scalar to be {assumed}")


def _gemma2(spec: ModelSpec, config: Values) -> Values:
    _check_query_scale(spec, config, 46)
    caps = {name: config.get(name) for name in ("attn_logit_softcapping", "final_logit_softcapping")}
    if not all(caps.values()):
        raise Unwritable(f"it always applies {' and '.join(caps)}")
    return {"sliding_window_pattern": 1, **_periodic_window(spec, config), **caps}


def _gemma3(spec: ModelSpec, config: Values) -> Values:
    _check_query_scale(spec, config, 62)
    return {
        **_periodic_window(spec, config),
        "final_logit_softcapping": config["final_logit_softcapping"],
        "rope.local.freq_base": config["rope_parameters"].get("sliding_attention", {}).get("rope_theta"),
    }


def _gemma4(spec: ModelSpec, config: Values) -> Values:
    """Its layers differ in size, which the tensors show more plainly than the config does."""
    shapes, sliding = spec.shapes(), sliding_layers(spec, config)

    def rows(part: str) -> list[int]:
        return [shapes.get(f"model.layers.{layer}.{part}.weight", (0,))[0] for layer in range(spec.layers)]

    def of_kind(sizes: list[int]) -> tuple[int, int]:
        """In the full layers and in the sliding ones."""
        found = {(size, kind) for size, kind in zip(sizes, sliding, strict=True) if size}
        if sorted(kind for _, kind in found) != [False, True]:
            raise Unwritable("it needs sliding layers of one size and full layers of one size")
        by_kind = {kind: size for size, kind in found}
        return by_kind[False], by_kind[True]

    heads, keys, mlps = (
        of_kind(rows("self_attn.q_norm")),
        of_kind(rows("self_attn.k_proj")),
        rows("mlp.up_proj"),
    )
    kv_heads, own = (
        [keys[kind] // heads[kind] for kind in sliding],
        spec.layers - config["num_kv_shared_layers"],
    )
    if own < spec.layers and sliding[own - 2 : own] != [True, False]:
        raise Unwritable("the shared keys must be those of a sliding layer and of the full layer after it")
    if shapes.get("model.embed_tokens_per_layer.weight", (spec.vocab_size,))[0] != spec.vocab_size:
        raise Unwritable("it needs a per-layer embedding for every token")
    return {
        **(_experts(spec, config) if config.get("enable_moe_block") else {}),
        **dict.fromkeys(("key_length", "value_length", "rope_dimension_count"), heads[0]),
        **dict.fromkeys(("key_length_swa", "value_length_swa", "rope_dimension_count_swa"), heads[1]),
        "head_count_kv": kv_heads if len(set(kv_heads)) > 1 else kv_heads[0],
        "feed_forward_length": mlps if len(set(mlps)) > 1 else mlps[0],
        "sliding_window": config["sliding_window"],
        "sliding_window_pattern": sliding,
        "shared_kv_layers": spec.layers - own,
        "embedding_length_per_layer_input": config.get("hidden_size_per_layer_input") or 0,
        "final_logit_softcapping": config.get("final_logit_softcapping") or 0.0,
    }


def _experts(spec: ModelSpec, config: Values) -> Values:
    count, _, size = next(
        shape for name, shape in spec.shapes().items() if name.endswith("experts.down_proj")
    )
    return {
        "expert_count": count,
        "expert_used_count": config.get("num_experts_per_tok") or config["top_k_experts"],
        "expert_feed_forward_length": size,
        "expert_shared_feed_forward_length": config.get("shared_expert_intermediate_size"),
    }


def _qwen35(spec: ModelSpec, config: Values) -> Values:
    period = _period([kind == "linear_attention" for kind in config["layer_types"]])
    size, heads = config["linear_key_head_dim"], config["linear_num_value_heads"]
    if config["linear_value_head_dim"] != size:
        raise Unwritable("it takes linear_value_head_dim to equal linear_key_head_dim")
    # These part the frequencies among an image's axes. In text, every axis has the same position.
    sections = config["rope_parameters"].get("mrope_section") or [11, 11, 10]
    return {
        **(_experts(spec, config) if "num_experts_per_tok" in config else {}),
        "rope_dimension_sections": [*sections, 0][:4],
        "rope.mrope_interleaved": True,
        "ssm_conv_kernel": config["linear_conv_kernel_dim"],
        "ssm_state_size": size,
        "ssm_group_count": config["linear_num_key_heads"],
        "ssm_time_step_rank": heads,
        "ssm_inner_size": heads * size,
        "full_attention_interval": period,
    }


def _ministral3(spec: ModelSpec, config: Values) -> Values:
    rope = config["rope_parameters"]
    return {
        "attn_temperature_scale": rope.get("llama_4_scaling_beta"),
        "rope_scaling_orig_ctx_len": rope.get("original_max_position_embeddings"),
        "rope.scaling_beta": rope.get("llama_4_scaling_beta"),
        "rope.scaling.mscale": rope.get("mscale"),
        "rope.scaling.mscale_all_dim": rope.get("mscale_all_dim"),
    }


def _smollm3(spec: ModelSpec, config: Values) -> Values:
    if config["no_rope_layers"][: spec.layers] != [(layer + 1) % 4 != 0 for layer in range(spec.layers)]:
        raise Unwritable("it takes no_rope_layers to leave out every fourth layer")
    return {}


def _granite(spec: ModelSpec, config: Values) -> Values:
    scales = {
        f"{part}_scale": config[f"{part}_multiplier"] for part in ("embedding", "attention", "residual")
    }
    return {**scales, "logit_scale": config["logits_scaling"]}


def _llama_like(architecture: str, **changes: Any) -> Family:
    usual: dict[str, Any] = {"assumes": SILU, "scalings": (*SCALINGS, "llama3"), "pairs_neighbours": True}
    return Family(architecture, **usual | changes)


TIED_GEMMA = {**GEMMA, "tie_word_embeddings": True}
GEMMA4 = Family("gemma4", _gemma4, GEMMA, scalings=("proportional",))
# By config.json's model_type. Each has a model in the tests.
FAMILIES = {
    "llama": _llama_like("llama"),
    "mistral": _llama_like("llama"),
    "ministral": _llama_like("llama"),
    "ministral3": _llama_like("mistral3", settings=_ministral3),
    "mixtral": _llama_like("llama", settings=_experts),
    "granite": _llama_like("granite", settings=_granite),
    "smollm3": Family("smollm3", _smollm3, pairs_neighbours=True),
    "qwen2": Family("qwen2", assumes=SILU, square_attention=True),
    "qwen3": Family("qwen3"),
    "qwen2_moe": Family(
        "qwen2moe",
        _experts,
        {**SILU, **ALL_SPARSE, "norm_topk_prob": False},
        square_attention=True,
        separate_head=True,
    ),
    "qwen3_moe": Family("qwen3moe", _experts, {**SILU, **NO_BIAS, **ALL_SPARSE, "norm_topk_prob": True}),
    "qwen3_5_text": Family("qwen35", _qwen35, partial_rotary=True, gains_from_zero=True),
    "qwen3_5_moe_text": Family("qwen35moe", _qwen35, partial_rotary=True, gains_from_zero=True),
    "phi3": Family("phi3", scalings=("longrope",), partial_rotary=True, square_attention=True),
    "gemma": Family("gemma", assumes=TIED_GEMMA, gains_from_zero=True),
    "gemma2": Family("gemma2", _gemma2, TIED_GEMMA, gains_from_zero=True),
    "gemma3_text": Family("gemma3", _gemma3, GEMMA, gains_from_zero=True),
    "gemma4_text": GEMMA4,
    "gemma4_unified_text": GEMMA4,
    "olmo2": Family("olmo2", square_attention=True, separate_head=True),
    "olmo3": Family("olmo2", _periodic_window, square_attention=True, separate_head=True),
}
