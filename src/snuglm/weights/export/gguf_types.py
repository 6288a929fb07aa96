"""The type of each tensor in a GGUF file. The choices are llama-quantize's, so the files are too."""

from collections.abc import Mapping
from typing import Any

from gguf import GGML_QUANT_SIZES, LlamaFileType
from gguf import GGMLQuantizationType as Kind

from snuglm.weights.export.tensors import Shapes

# The type of most matrices, and what the file is called.
DTYPES = {
    "fp32": (Kind.F32, LlamaFileType.ALL_F32),
    "fp16": (Kind.F16, LlamaFileType.MOSTLY_F16),
    "bf16": (Kind.BF16, LlamaFileType.MOSTLY_BF16),
    "q8_0": (Kind.Q8_0, LlamaFileType.MOSTLY_Q8_0),
    "q4_k_m": (Kind.Q4_K, LlamaFileType.MOSTLY_Q4_K_M),
}
FLOATS = {Kind.F32: "fp32", Kind.F16: "fp16", Kind.BF16: "bf16"}
# For rows that are not whole blocks: from blocks of 256 to blocks of 32, and from those to none.
FALLBACKS = {Kind.Q4_K: Kind.Q5_0, Kind.Q5_K: Kind.Q5_1, Kind.Q6_K: Kind.Q8_0}
# llama.cpp takes routers and convolutions only in fp32, as it does gains and biases.
EXACT = ("ffn_gate_inp", "conv")
NEVER_QUANTIZED = "per_layer_model_proj.weight"


def tensor_types(
    shapes: Shapes, dtype: str, architecture: str, settings: Mapping[str, Any]
) -> dict[str, Kind]:
    usual = DTYPES[dtype][0]
    raised = _raised_in_q4_k_m(shapes, architecture, settings) if dtype == "q4_k_m" else {}

    def choose(name: str, shape: tuple[int, ...]) -> Kind:
        if len(shape) == 1 or any(part in name for part in EXACT):
            return Kind.F32
        if name == NEVER_QUANTIZED and usual not in FLOATS:
            return Kind.BF16
        kind = raised.get(name, usual)
        while shape[-1] % GGML_QUANT_SIZES[kind][0]:
            kind = FALLBACKS.get(kind, Kind.F16)
        return kind

    return {name: choose(name, shape) for name, shape in shapes.items()}


def _raised_in_q4_k_m(shapes: Shapes, architecture: str, settings: Mapping[str, Any]) -> dict[str, Kind]:
    """The matrices that get more than Q4_K."""

    def layers_of(*parts: str) -> dict[str, int]:
        split = (name.split(".") for name in shapes if name.startswith("blk.") and name.endswith(".weight"))
        return {".".join(each): int(each[1]) for each in split if each[2] in parts}

    heads = ["output.weight"] if "output.weight" in shapes else ["token_embd.weight"]
    if heads == ["token_embd.weight"]:
        heads.append("per_layer_token_embd.weight")
    raised = dict.fromkeys(heads, Kind.Q6_K)

    layers, values = settings["block_count"], layers_of("attn_v", "attn_qkv")
    grouped = settings["head_count"] != settings["head_count_kv"]
    if layers == 80 and (architecture == "qwen2" or (architecture == "llama" and grouped)):
        raised |= dict.fromkeys(values, Kind.Q5_K)  # The 70B models, whose values are small.
    for place, name in enumerate(sorted(values, key=values.__getitem__)):
        if _is_sensitive(place, len(values)):
            raised[name] = Kind.Q6_K
    for name, layer in layers_of("ffn_down", "ffn_down_exps", "ffn_down_shexp").items():
        if _is_sensitive(layer, layers):
            raised[name] = Kind.Q6_K
    if settings.get("expert_count") == 8:  # Mixtral, whose attention is a small part of it.
        raised |= dict.fromkeys([*values, *layers_of("attn_k")], Kind.Q8_0)
        raised |= dict.fromkeys(layers_of("attn_output"), Kind.Q5_K)
    return raised


def _is_sensitive(place: int, count: int) -> bool:
    """The first and the last eighth, and every third between."""
    return place < count // 8 or place >= 7 * count // 8 or (place - count // 8) % 3 == 2
