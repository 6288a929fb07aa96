"""Hugging Face's config.json, to and from a `ModelSpec`. What would change the numbers is never ignored."""

import json
from collections.abc import Mapping
from typing import Any, NoReturn

from snuglm.config.execution import TORCH_NAMES
from snuglm.config.limits import check_limits
from snuglm.config.spec import ModelSpec, RopeScaling
from snuglm.core.errors import UserError
from snuglm.core.events import Notice, Reporter
from snuglm.core.imports import import_for_good

ARCHITECTURES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}
SIZES = {
    "vocab_size": "vocab_size",
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "mlp": "intermediate_size",
}
# Options that snuglm has only one value of, besides null.
FIXED: dict[str, Any] = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "quantization_config": None,
    "auto_map": None,
}
WINDOW_KEYS = {"use_sliding_window", "sliding_window", "max_window_layers", "layer_types"}
READ = {
    *("model_type", "architectures", "num_key_value_heads", "head_dim", "max_position_embeddings"),
    *("tie_word_embeddings", "rms_norm_eps", "rope_theta", "rope_scaling", "rope_parameters", "eos_token_id"),
}
# These have no bearing on what a trained model computes.
HARMLESS = {
    *("bos_token_id", "pad_token_id", "dtype", "torch_dtype", "initializer_range", "pretraining_tp"),
    *("use_cache", "transformers_version", "transformers.js_config", "is_llama_config", "_name_or_path"),
}


class _NotOurs(Exception):
    """Our own model does not compute what this config describes."""


class _Config:
    def __init__(self, values: Mapping[str, Any], place: object) -> None:
        self.values, self.place = values, place

    def number(self, key: str, default: float | None = None, kind: type = int) -> Any:
        value = default if self.values.get(key) is None else self.values[key]
        if isinstance(value, bool) or not isinstance(value, int | kind) or value <= 0:  # type: ignore[operator]
            raise UserError(f"{self.place}: {key} must be a positive number, not {value!r}. Mend the file.")
        return kind(value)

    def refuse(self, key: str, value: Any, needed: str) -> NoReturn:
        raise UserError(
            f"{self.place}: {key} = {str(value)[:80]} cannot work; it must be {needed}. Mend the file."
        )


def read_spec(values: Mapping[str, Any], place: object, report: Reporter) -> ModelSpec:
    """For our own model wherever that computes the same, and otherwise for transformers'."""
    check_limits(dict(values), place)
    try:
        return _own_spec(values, place, report)
    except _NotOurs:
        import_for_good("snuglm.weights.foreign_config")
        from snuglm.weights.foreign_config import foreign_spec

        return foreign_spec(values, place, report)


def _own_spec(values: Mapping[str, Any], place: object, report: Reporter) -> ModelSpec:
    config, family = _Config(values, place), str(values.get("model_type"))
    if family not in ARCHITECTURES or values.get("architectures") not in (None, [], [ARCHITECTURES[family]]):
        raise _NotOurs
    for key, only in FIXED.items():
        # Qwen2 has its biases whatever the config says.
        if values.get(key) not in (None, only) and (family, key) != ("qwen2", "attention_bias"):
            raise _NotOurs
    rotary = _rotary(config)
    known = {*SIZES.values(), *FIXED, *READ, *HARMLESS, *(() if family == "llama" else WINDOW_KEYS)}
    if unused := [key for key, value in values.items() if value and key not in known]:
        report(Notice(f"{place}: these settings are not used: {', '.join(unused)}.", warning=True))

    sizes = {name: config.number(key) for name, key in SIZES.items()}
    kv_heads = config.number("num_key_value_heads", sizes["heads"])
    head_dim = config.number("head_dim", 128 if family == "qwen3" else sizes["width"] // sizes["heads"])
    if sizes["heads"] % kv_heads:
        config.refuse("num_key_value_heads", kv_heads, "a divisor of num_attention_heads")
    if head_dim % 2:
        config.refuse("head_dim", head_dim, "even")
    return ModelSpec(
        **sizes,
        **rotary,
        **({} if family == "llama" else _windows(config, sizes["layers"])),
        kv_heads=kv_heads,
        head_dim=head_dim,
        context=config.number("max_position_embeddings", 2048 if family == "llama" else 32768),
        tie=bool(values.get("tie_word_embeddings")),
        qk_norm=family == "qwen3",
        qkv_bias=family == "qwen2",
        norm_eps=config.number("rms_norm_eps", 1e-6, float),
    )


def _rotary(config: _Config) -> dict[str, Any]:
    key = "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    values = config.values.get(key) or {}
    if not isinstance(values, dict) or any(isinstance(value, dict) for value in values.values()):
        raise _NotOurs
    rope, kind = _Config(values, f"{config.place}, {key}"), values.get("rope_type", values.get("type"))
    if kind not in (None, "default", "llama3") or values.get("partial_rotary_factor") not in (None, 1):
        raise _NotOurs
    theta = rope.number("rope_theta", config.number("rope_theta", 10_000, float), float)
    if kind != "llama3":
        return {"rope_theta": theta}
    factor, low, high = (rope.number(f"{name}factor", kind=float) for name in ("", "low_freq_", "high_freq_"))
    scaling = RopeScaling(factor, low, high, rope.number("original_max_position_embeddings"))
    return {"rope_theta": theta, "rope_scaling": scaling}


def _windows(config: _Config, layers: int) -> dict[str, Any]:
    values = config.values
    windowed = values.get("use_sliding_window") and values.get("sliding_window", 4096) is not None
    kinds = values.get("layer_types")
    if kinds is None:
        short = tuple(range(values.get("max_window_layers", 28), layers)) if windowed else ()
    elif len(kinds) == layers and all(kind in ("full_attention", "sliding_attention") for kind in kinds):
        short = tuple(layer for layer, kind in enumerate(kinds) if kind == "sliding_attention")
    else:
        config.refuse("layer_types", kinds, "full_attention or sliding_attention, one for each layer")
    if short and not windowed:
        config.refuse("layer_types", "sliding_attention", "given with use_sliding_window and sliding_window")
    return {"window": config.number("sliding_window", 4096), "short_layers": short} if short else {}


def config_of(spec: ModelSpec, dtype: str) -> dict[str, Any]:
    """Spelled so that transformers 4 and 5 both read it, as do the servers built on them."""
    if spec.foreign:
        return json.loads(spec.foreign.config) | {"dtype": TORCH_NAMES[dtype]}
    config: dict[str, Any] = {"architectures": [ARCHITECTURES[spec.family]], "model_type": spec.family}
    config |= {key: getattr(spec, name) for name, key in SIZES.items()}
    config |= {
        "num_key_value_heads": spec.kv_heads,
        "head_dim": spec.head_dim,
        "max_position_embeddings": spec.context,
        "tie_word_embeddings": spec.tie,
        "hidden_act": "silu",
        "rms_norm_eps": spec.norm_eps,
        "rope_theta": spec.rope_theta,
        "dtype": TORCH_NAMES[dtype],
        "torch_dtype": TORCH_NAMES[dtype],
    }
    if scaling := spec.rope_scaling:
        config["rope_scaling"] = {
            "rope_type": "llama3",
            "factor": scaling.factor,
            "low_freq_factor": scaling.low_freq_factor,
            "high_freq_factor": scaling.high_freq_factor,
            "original_max_position_embeddings": scaling.original_context,
        }
    if spec.short_layers:
        if spec.family == "llama":
            raise UserError("The Llama architecture has no sliding window. Train without --window-pattern.")
        kinds = [
            f"{'sliding' if spec.window_of(layer) else 'full'}_attention" for layer in range(spec.layers)
        ]
        config |= {"use_sliding_window": True, "sliding_window": spec.window, "layer_types": kinds}
    return config
