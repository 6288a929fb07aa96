"""A model as llama.cpp is told of it, from its spec alone. One that would come out wrong there is refused."""

import json
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from snuglm.config.spec import ModelSpec
from snuglm.core.errors import UserError
from snuglm.core.events import Notice, Reporter
from snuglm.weights.export.gguf_families import FAMILIES, Family, Unwritable, Values, sliding_layers
from snuglm.weights.export.gguf_rotary import rotary


@dataclass(frozen=True)
class Description:
    family: Family
    settings: Values  # Under the names of GGUFWriter's `add_` methods.
    rotary_tensors: dict[str, Tensor]
    usual_context: int  # The longest that a program should take unasked.


def describe(spec: ModelSpec, report: Reporter) -> Description:
    if spec.family not in FAMILIES:
        raise UserError(
            f"snuglm does not write GGUF for {spec.family} models. Export with --format hf, and give that "
            f"folder to llama.cpp's convert_hf_to_gguf.py. "
            f"GGUF is written for: {', '.join(sorted(FAMILIES))}."
        )
    try:
        return _described(spec, FAMILIES[spec.family], _config(spec), report)
    except Unwritable as why:
        raise UserError(
            f"llama.cpp would not compute what this {spec.family} model does: {why}. Export with --format hf."
        ) from None


def _config(spec: ModelSpec) -> Values:
    """As transformers 5 spells it."""
    if spec.foreign:
        return json.loads(spec.foreign.config)
    rope: dict[str, Any] = {"rope_theta": spec.rope_theta}
    if scaling := spec.rope_scaling:
        rope |= vars(scaling) | {
            "rope_type": "llama3",
            "original_max_position_embeddings": scaling.original_context,
        }
    return {"rope_parameters": rope, "rms_norm_eps": spec.norm_eps, "sliding_window": spec.window}


def _described(spec: ModelSpec, family: Family, config: Values, report: Reporter) -> Description:
    for name, assumed in family.assumes.items():
        if config.get(name) not in (None, assumed):
            raise Unwritable(f"it takes {name} to be {json.dumps(assumed)}, not {json.dumps(config[name])}")
    if family.square_attention and spec.heads * spec.head_dim != spec.width:
        raise Unwritable("it needs the heads to add up to its width")
    own = family.settings(spec, config)
    positions, tensors = rotary(spec, config, family, own.get("key_length", spec.head_dim))
    context = spec.context if "sliding_window" in own else _within_window(spec, config, report)
    settings = {
        "vocab_size": spec.vocab_size,
        "context_length": context,
        "block_count": spec.layers,
        "embedding_length": spec.width,
        "feed_forward_length": spec.mlp,
        "head_count": spec.heads,
        "head_count_kv": spec.kv_heads,
        "key_length": spec.head_dim,
        "value_length": spec.head_dim,
        **positions,
        "layer_norm_rms_eps": config["rms_norm_eps"],
        **{name: value for name, value in own.items() if value is not None},
    }
    if "rope_factors_long.weight" in tensors and (short := settings["rope_scaling_orig_ctx_len"]) < context:
        text = (
            "llama.cpp picks this model's rotary scaling by the context that it is given, and "
            "transformers by "
            f"the length of the text. For texts of up to {short} tokens, run it with -c {short}."
        )
        report(Notice(text))
        context = short
    return Description(family, settings, tensors, context)


def _within_window(spec: ModelSpec, config: Values, report: Reporter) -> int:
    if not any(sliding_layers(spec, config)) or (window := config["sliding_window"]) >= spec.context:
        return spec.context
    text = (
        "llama.cpp ignores this model's sliding window, so the GGUF's context is limited to the window: "
        f"{window} tokens, not {spec.context}. Longer texts would come out wrong there; "
        "--format hf keeps the whole context."
    )
    report(Notice(text, warning=True))
    return window
