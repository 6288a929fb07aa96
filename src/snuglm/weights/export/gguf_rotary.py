"""Rotary positions in GGUF's terms: some settings, and for some scalings a divisor for each frequency."""

import dataclasses
import math
from typing import Any

import torch
from gguf import RopeScalingType
from torch import Tensor

from snuglm.config.spec import ModelSpec, RopeScaling
from snuglm.model.rotary import frequencies
from snuglm.weights.export.gguf_families import Family, Unwritable, Values

Rotary = tuple[dict[str, Any], dict[str, Tensor]]
FACTORS = "rope_freqs.weight"
# Divided by this, a frequency turns nothing.
STILL = 1e30
YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True}


def rotary(spec: ModelSpec, config: Values, family: Family, head_dim: int) -> Rotary:
    """The settings, and the tensors by name. `head_dim` is that of the layers with full attention."""
    given = config["rope_parameters"]
    rope, sliding = given.get("full_attention", given), given.get("sliding_attention")
    kind, share = rope.get("rope_type") or "default", rope.get("partial_rotary_factor") or 1
    # Dynamic scaling begins only beyond the model's context.
    if kind not in ("default", "dynamic", *family.scalings):
        raise Unwritable(f"it has no {kind} rotary scaling for this family")
    if share != 1 and kind != "proportional" and not family.partial_rotary:
        raise Unwritable("it has no partial_rotary_factor for this family")
    settings = {
        "rope_dimension_count": int(head_dim * share) if family.partial_rotary else head_dim,
        "rope_freq_base": rope["rope_theta"],
    }
    if sliding:
        if sliding.get("rope_type", "default") != "default" or sliding.get("partial_rotary_factor", 1) != 1:
            raise Unwritable("it does not scale the rotary positions of sliding layers")
        if family.architecture == "olmo2" and sliding["rope_theta"] != rope["rope_theta"]:
            raise Unwritable("it has one rope_theta for all layers of this family")
        settings["rope_freq_base_swa"] = sliding["rope_theta"]

    if kind == "linear":
        settings |= {"rope_scaling_type": RopeScalingType.LINEAR, "rope_scaling_factor": rope["factor"]}
    elif kind == "yarn":
        settings |= _yarn(spec, rope, family)
    elif kind == "llama3":
        return settings, {FACTORS: _llama3_factors(spec, rope)}
    elif kind == "longrope":
        factors = {f"rope_factors_{each}.weight": rope[f"{each}_factor"] for each in ("long", "short")}
        return settings | _longrope(spec, rope), {name: torch.tensor(each) for name, each in factors.items()}
    elif "proportional" in family.scalings:  # llama.cpp wants these even if all are 1.
        divisors = torch.full((head_dim // 2,), float(rope.get("factor", 1) if kind == "proportional" else 1))
        divisors[int(share * head_dim // 2) :] = STILL
        return settings, {FACTORS: divisors}
    return settings, {}


def _llama3_factors(spec: ModelSpec, rope: Values) -> Tensor:
    names = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
    plain = dataclasses.replace(spec, rope_theta=rope["rope_theta"], rope_scaling=None)
    scaled = dataclasses.replace(plain, rope_scaling=RopeScaling(*(rope[name] for name in names)))
    return frequencies(plain) / frequencies(scaled)


def _yarn(spec: ModelSpec, rope: Values, family: Family) -> dict[str, Any]:
    original = rope["original_max_position_embeddings"]
    factor = rope.get("factor") or spec.context / original
    for name, usual in YARN_DEFAULTS.items():
        if rope.get(name) not in (None, usual):
            raise Unwritable(f"it takes YaRN's {name} to be {usual}")
    settings = {
        "rope_scaling_type": RopeScalingType.YARN,
        "rope_scaling_factor": factor,
        "rope_scaling_orig_ctx_len": original,
    }

    def gain(weight: float = 1.0) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    wanted, applied = rope.get("attention_factor"), gain()
    if wanted is None and rope.get("mscale") and rope.get("mscale_all_dim"):
        wanted = gain(rope["mscale"]) / gain(rope["mscale_all_dim"])
        if family.architecture == "mistral3":
            settings["rope_scaling_yarn_log_mul"] = rope["mscale_all_dim"]
            applied /= gain(rope["mscale_all_dim"])
    if wanted and not math.isclose(wanted, applied, rel_tol=1e-6):
        if family.architecture == "gemma3":  # The correction would reach its sliding layers too.
            raise Unwritable("it has no attention_factor for this family")
        settings["rope_scaling_attn_factors"] = wanted / applied
    return settings


def _longrope(spec: ModelSpec, rope: Values) -> dict[str, Any]:
    original = rope["original_max_position_embeddings"]
    factor = max(rope.get("factor") or spec.context / original, 1)
    gain = rope.get("attention_factor") or math.sqrt(1 + math.log(factor) / math.log(original))
    return {"rope_scaling_orig_ctx_len": original, "rope_scaling_attn_factors": gain}
