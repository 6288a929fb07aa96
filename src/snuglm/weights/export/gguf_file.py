"""A GGUF file, for llama.cpp and what is built on it."""

import dataclasses
import math
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind
from torch import Tensor

from snuglm.config.spec import ModelSpec
from snuglm.core.errors import UserError
from snuglm.core.events import Notice, Reporter
from snuglm.model.rotary import frequencies
from snuglm.weights.export.gguf_inherited import add_inherited
from snuglm.weights.export.gguf_tokenizer import add_tokenizer
from snuglm.weights.export.tensors import converted, with_progress
from snuglm.weights.stored import StoredModel

KINDS = {"fp32": Kind.F32, "fp16": Kind.F16, "bf16": Kind.BF16, "q8_0": Kind.Q8_0}
FILE_TYPES = {
    "fp32": gguf.LlamaFileType.ALL_F32,
    "fp16": gguf.LlamaFileType.MOSTLY_F16,
    "bf16": gguf.LlamaFileType.MOSTLY_BF16,
    "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
}
ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
}
ROPE_FACTORS = "rope_freqs.weight"


def usable_context(spec: ModelSpec, report: Reporter) -> int:
    """The context within which llama.cpp computes what the model does. Refuses a model that has none."""
    if spec.foreign:
        raise UserError(
            f"snuglm writes GGUF for Llama and Qwen 2 and 3, not for this {spec.family} model. Export with "
            "--format hf, and give that folder to llama.cpp's convert_hf_to_gguf.py."
        )
    if spec.rope_scaling and spec.family != "llama":
        raise UserError("llama.cpp applies Llama 3's rotary scaling only to Llama. Export with --format hf.")
    if spec.family == "qwen2" and spec.heads * spec.head_dim != spec.width:
        raise UserError(
            "llama.cpp needs a Qwen2 model's heads to add up to its width. Export with --format hf."
        )
    if not spec.short_layers or spec.window >= spec.context:
        return spec.context
    text = (
        "llama.cpp ignores this model's sliding window, so the GGUF's context is limited to the window: "
        f"{spec.window} tokens, not {spec.context}. Longer texts would come out wrong there; "
        "--format hf keeps the whole context."
    )
    report(Notice(text, warning=True))
    return spec.window


def write_gguf(stored: StoredModel, path: Path, dtype: str, context: int, report: Reporter) -> None:
    spec, shapes = stored.spec, stored.spec.shapes()
    writer = gguf.GGUFWriter(path, spec.family)
    writer.add_name(path.stem.encode(errors="replace").decode())
    writer.add_file_type(FILE_TYPES[dtype])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_shape(writer, spec, context)
    add_tokenizer(writer, stored, report)
    add_inherited(writer, stored.inherited)

    names = gguf.get_tensor_name_map(ARCHITECTURES[spec.family], spec.layers)
    types = {name: _type_for(shape, dtype) for name, shape in shapes.items()}
    for name, shape in shapes.items():
        _declare(writer, str(names.get_name(name, try_suffixes=(".weight", ".bias"))), shape, types[name])
    if spec.rope_scaling:
        _declare(writer, ROPE_FACTORS, (spec.head_dim // 2,), "fp32")
    if dtype == "q8_0" and "fp16" in types.values():
        report(Notice("q8_0 needs rows of a multiple of 32 weights; the other matrices are stored as fp16."))

    source = with_progress(stored.tensor, shapes, report)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        assert writer.fout is not None
        file = writer.fout[0]  # The writer itself takes only whole tensors.
        writer.write_padding(file, file.tell())
        for name in shapes:
            for piece in source(name).pieces(multiple=spec.head_dim):
                file.write(_encoded(name, _in_rotary_order(name, piece, spec), types[name]).data)
            writer.write_padding(file, file.tell())
        if spec.rope_scaling:
            unscaled = frequencies(dataclasses.replace(spec, rope_scaling=None))
            file.write((unscaled / frequencies(spec)).numpy().data)
            writer.write_padding(file, file.tell())
    finally:
        writer.close()


def _add_shape(writer: gguf.GGUFWriter, spec: ModelSpec, context: int) -> None:
    writer.add_vocab_size(spec.vocab_size)
    writer.add_context_length(context)
    writer.add_block_count(spec.layers)
    writer.add_embedding_length(spec.width)
    writer.add_feed_forward_length(spec.mlp)
    writer.add_head_count(spec.heads)
    writer.add_head_count_kv(spec.kv_heads)
    writer.add_key_length(spec.head_dim)
    writer.add_value_length(spec.head_dim)
    writer.add_rope_dimension_count(spec.head_dim)
    writer.add_rope_freq_base(spec.rope_theta)
    writer.add_layer_norm_rms_eps(spec.norm_eps)


def _type_for(shape: tuple[int, ...], dtype: str) -> str:
    """llama.cpp takes gains and biases only in fp32, and quantises whole blocks."""
    if len(shape) == 1:
        return "fp32"
    return "fp16" if shape[1] % gguf.GGML_QUANT_SIZES[KINDS[dtype]][0] else dtype


def _declare(writer: gguf.GGUFWriter, name: str, shape: tuple[int, ...], dtype: str) -> None:
    block, block_bytes = gguf.GGML_QUANT_SIZES[KINDS[dtype]]
    size = math.prod(shape) // block * block_bytes
    writer.add_tensor_info(name, shape, np.dtype(np.float32), size, raw_dtype=KINDS[dtype])


def _in_rotary_order(name: str, tensor: Tensor, spec: ModelSpec) -> Tensor:
    """For Llama, llama.cpp rotates neighbouring dimensions, where we pair a head's two halves."""
    if spec.family != "llama" or not name.endswith(("q_proj.weight", "k_proj.weight")):
        return tensor
    return tensor.unflatten(0, (-1, 2, spec.head_dim // 2)).transpose(1, 2).reshape(tensor.shape)


def _encoded(name: str, tensor: Tensor, dtype: str) -> np.ndarray:
    if dtype == "q8_0":
        return gguf.quantize(converted(name, tensor, "fp32").numpy(), Kind.Q8_0)
    return converted(name, tensor, dtype).view(torch.uint8).numpy()
