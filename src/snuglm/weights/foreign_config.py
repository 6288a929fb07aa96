"""The spec of a model that transformers runs, from its config alone. One that cannot work is refused here."""

import contextlib
import functools
import json
import re
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
import transformers
from torch import nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.pytorch_utils import Conv1D

from snuglm.config.spec import Foreign, ModelSpec
from snuglm.core.cache import cache_folder
from snuglm.core.errors import SnugError, UserError, first_line
from snuglm.core.events import Notice, Reporter
from snuglm.core.files import from_plain, read_versioned, sha256_of_json, write_versioned
from snuglm.model.stand_in import Unusable
from snuglm.model.wrapped import parse_config, transformers_model
from snuglm.weights.foreign_probe import probed
from snuglm.weights.foreign_trial import tried

# Raise the version whenever what is found out about a model changes.
KIND, VERSION = "spec", 4
# These could name code or further files to load.
NEVER_READ = re.compile(r"_.*|auto_map|configuration_files|custom_pipelines|.*_implementation")
ROUTER = re.compile(r"(^|\.)(router|gate|shared_expert_gate)(\.|$)")
GENERATES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "ForMultimodalLM")
CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "context_length", "seq_length")
# For a family that has no limit, such as a recurrent one.
UNLIMITED_CONTEXT = 8192


def foreign_spec(values: Mapping[str, Any], place: object, report: Reporter) -> ModelSpec:
    def refuse(why: str) -> NoReturn:
        raise UserError(f"{place}: {why}. Choose another model.")

    family, version = values.get("model_type"), transformers.__version__
    if not isinstance(family, str) or family not in transformers.CONFIG_MAPPING:
        if values.get("auto_map"):
            refuse(f"model_type = {family} needs the model's own code (auto_map), which snuglm never runs")
        refuse(f"transformers {version} does not know model_type = {family}; a newer one may")
    names = [str(name) for name in values.get("architectures") or []]
    if names and not any(map(_generates, names)):
        refuse(f"architectures = {names} is not a causal language model of transformers")
    if values.get("quantization_config"):
        raise UserError(
            f"{place}: its weights are quantized (quantization_config). Give a copy in bf16, fp16 or fp32; "
            "--base-dtype nf4 tunes that in 4 bits."
        )
    if values.get("auto_map"):
        report(Notice(f"{place} names code of its own, which is not run; transformers' {family} is."))
    try:
        whole = parse_config(json.dumps(without_code(values)))
        config = _text_config(whole)
        if "text_config" in values and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            refuse(f"transformers {version} has no causal language model for the text part of {family}")
        if whole.is_encoder_decoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            refuse(f"model_type = {family} is not a causal language model")
        if config is not whole:
            report(Notice(f"{place} is multimodal. Only its text model is used, and exported."))
        config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
        return spec_of(config.to_json_string())
    except Unusable as why:
        refuse(f"this {family} model cannot be used, since {why}")
    except UserError:
        raise
    except Exception as error:  # A family's code can fail in any way on a config that it does not expect.
        cause = f"{type(error).__name__}: {first_line(error)[:200]}"
        raise UserError(
            f"{place}: this {family} model cannot be run ({cause}). Mend the file, or choose another model."
        ) from error


@functools.lru_cache(maxsize=8)
def spec_of(config_text: str) -> ModelSpec:
    """Finding it out takes seconds for a large model, so it is cached."""
    key = sha256_of_json([VERSION, transformers.__version__, str(torch.__version__), config_text])
    entry = cache_folder("specs") / f"{key}.json"
    with contextlib.suppress(SnugError, KeyError, ValueError):
        return from_plain(ModelSpec, read_versioned(entry, KIND, VERSION)["spec"])
    spec = probed(tried(_described(config_text)))
    with contextlib.suppress(SnugError, OSError):
        write_versioned(entry, KIND, VERSION, {"spec": spec})
    return spec


def with_settings(spec: ModelSpec, **changes: Any) -> ModelSpec:
    """Of the same model with some values of its config.json changed."""
    assert spec.foreign is not None
    return spec_of(json.dumps(json.loads(spec.foreign.config) | changes))


def _generates(architecture: str) -> bool:
    """Not a classifier or a bare encoder, which has no head to predict tokens with."""
    return architecture.endswith(GENERATES) or architecture in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()


def _text_config(whole: Any) -> Any:
    """That of the text model alone, wherever transformers has a class for it."""
    text = whole.get_text_config(decoder=True)
    if text is whole or type(text) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return whole
    if hasattr(whole, "tie_word_embeddings"):
        text.tie_word_embeddings = whole.tie_word_embeddings
    return text


def without_code(values: Any) -> Any:
    if not isinstance(values, Mapping):
        return values
    return {
        key: without_code(value)
        for key, value in values.items()
        if key == "__float__" or not NEVER_READ.fullmatch(key)
    }


def _is_mamba(mixer: nn.Module) -> bool:
    """Its fused kernel multiplies by out_proj itself, so peft refuses an adapter there."""
    return hasattr(mixer, "A_log") and hasattr(mixer, "D")


def _text_lists(model: Any) -> dict[str, nn.ModuleList]:
    """Its lists of modules, but for those of a tower for images or sound, which has a config of its own."""
    text = model.config.get_text_config(decoder=True)
    others = [each for key in model.config.sub_configs if (each := getattr(model.config, key)) is not text]
    towers = tuple(
        f"{name}."
        for name, module in model.named_modules()
        if any(each is not None and getattr(module, "config", None) is each for each in others)
    )
    lists = {name: each for name, each in model.named_modules() if isinstance(each, nn.ModuleList)}
    return {name: each for name, each in lists.items() if not name.startswith(towers)}


def _described(text: str) -> ModelSpec:
    model = transformers_model(text)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    lists = _text_lists(model)
    if head is None or not lists:
        raise Unusable("it has no head, or no list of blocks")
    blocks = max(lists, key=lambda name: sum(p.numel() for p in lists[name].parameters()))

    def role(name: str, shape: tuple[int, ...]) -> str:
        owner = model.get_submodule(name.rpartition(".")[0])
        if len(shape) < 2 or isinstance(owner, nn.Conv1d | nn.Conv2d | nn.Conv3d):
            return "vector"
        if owner is embedding or owner is head:
            return "embedding" if owner is embedding else "head"
        if isinstance(owner, nn.Embedding):
            return "table"
        if not name.startswith(f"{blocks}."):
            return "table" if isinstance(owner, nn.Linear) else "vector"
        if ROUTER.search(name):
            return "router"
        if name.endswith(".out_proj.weight") and _is_mamba(model.get_submodule(name.rsplit(".", 2)[0])):
            return "direct"
        if isinstance(owner, nn.Linear | Conv1D) and name.endswith(".weight"):
            return "matrix" if isinstance(owner, nn.Linear) else "transposed"
        return "experts" if len(shape) == 3 and min(shape) > 1 else "vector"

    tensors = [(name, tuple(p.shape), role(name, tuple(p.shape))) for name, p in model.named_parameters()]
    roles = {role for _, _, role in tensors}
    if "embedding" not in roles or not (head.weight is embedding.weight or "head" in roles):
        raise Unusable("its embedding or its head is tied to another of its matrices")
    stored = model.state_dict()
    tensors += [(name, tuple(each.shape), "buffer") for name, each in model.named_buffers() if name in stored]

    config = model.config.get_text_config(decoder=True)
    sizes = config.to_dict()  # As an attribute, a size that differs between the layers is refused.

    def size(*keys: str, otherwise: int) -> int:
        found = (sizes.get(config.attribute_map.get(key, key)) for key in keys)
        return next((each for each in found if isinstance(each, int) and each > 0), otherwise)

    vocab_size, width = head.weight.shape[0], size("hidden_size", otherwise=head.weight.shape[1])
    heads = size("num_attention_heads", otherwise=1)
    kv_heads = size("num_key_value_heads", otherwise=heads)
    # Without rotary positions, a model makes its table or its biases for the context that it names.
    fixed = bool(size(*CONTEXT_KEYS, otherwise=0)) and not sizes.get("rope_parameters")
    head_name = next(name for name, module in model.named_modules() if module is head)
    return ModelSpec(
        vocab_size=vocab_size,
        layers=len(lists[blocks]),
        width=width,
        heads=heads,
        kv_heads=kv_heads if heads % kv_heads == 0 else heads,
        head_dim=(size("head_dim", otherwise=width // heads) + 1) // 2 * 2,
        mlp=size("intermediate_size", "ffn_dim", "n_inner", otherwise=4 * width),
        context=size(*CONTEXT_KEYS, otherwise=UNLIMITED_CONTEXT),
        tie=head.weight is embedding.weight,
        qk_norm=False,
        foreign=Foreign(
            model.config.model_type, text, blocks, tuple(tensors), head_name, fixed_context=fixed
        ),
    )
