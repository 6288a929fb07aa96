"""A GGUF file, for llama.cpp and what is built on it."""

import math
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind
from torch import Tensor

from snuglm.core.events import Notice, Reporter
from snuglm.weights.export.ggml import quantize
from snuglm.weights.export.gguf_inherited import add_inherited
from snuglm.weights.export.gguf_settings import Description
from snuglm.weights.export.gguf_tensors import gguf_tensors
from snuglm.weights.export.gguf_tokenizer import add_tokenizer, model_name
from snuglm.weights.export.gguf_types import DTYPES, FALLBACKS, FLOATS, tensor_types
from snuglm.weights.export.tensors import converted, with_progress
from snuglm.weights.stored import StoredModel


class GgufFile:
    def __init__(self, stored: StoredModel, description: Description, dtype: str) -> None:
        self.stored, self.description, self.dtype = stored, description, dtype
        self.architecture = description.family.architecture
        self.tensors = gguf_tensors(stored, description)
        self.shapes = {name: placed.tensor.shape for name, placed in self.tensors.items()}
        self.types = tensor_types(self.shapes, dtype, self.architecture, description.settings)

    @property
    def tensor_bytes(self) -> int:
        return sum(map(self._bytes, self.shapes))

    def write(self, path: Path, report: Reporter) -> None:
        writer = self._header(path, report)
        self._tell_of_fallbacks(report)
        source = with_progress(lambda name: self.tensors[name].tensor, self.shapes, report)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            assert writer.fout is not None
            file = writer.fout[0]  # The writer itself takes only whole tensors.
            writer.write_padding(file, file.tell())
            for name, placed in self.tensors.items():
                for piece in source(name).pieces(multiple=self.stored.spec.head_dim):
                    file.write(_encoded(placed.origin, piece, self.types[name]).data)
                writer.write_padding(file, file.tell())
        finally:
            writer.close()

    def _header(self, path: Path, report: Reporter) -> gguf.GGUFWriter:
        writer = gguf.GGUFWriter(path, self.architecture)
        writer.add_name(model_name(path.stem.encode(errors="replace").decode(), self.stored.tokenizer))
        writer.add_file_type(DTYPES[self.dtype][1])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for name, value in self.description.settings.items():
            if "." not in name:
                getattr(writer, f"add_{name}")(value)
            else:
                add = writer.add_bool if isinstance(value, bool) else writer.add_float32
                add(f"{self.architecture}.{name}", value)
        add_tokenizer(writer, self.stored, report)
        add_inherited(writer, self.stored.inherited)
        for name, shape in self.shapes.items():
            writer.add_tensor_info(name, shape, np.dtype(np.float32), self._bytes(name), self.types[name])
        return writer

    def _bytes(self, name: str) -> int:
        block, block_bytes = gguf.GGML_QUANT_SIZES[self.types[name]]
        return math.prod(self.shapes[name]) // block * block_bytes

    def _tell_of_fallbacks(self, report: Reporter) -> None:
        kinds = self.types.values()
        if self.dtype == "q8_0" and Kind.F16 in kinds:
            report(
                Notice("q8_0 needs rows of a multiple of 32 weights; the other matrices are stored as fp16.")
            )
        uneven = (name for name, kind in self.types.items() if kind in (Kind.F16, *FALLBACKS.values()))
        if self.dtype == "q4_k_m" and any(self.shapes[name][-1] % 256 for name in uneven):
            bits = 8 * self.tensor_bytes / sum(map(math.prod, self.shapes.values()))
            text = (
                "q4_k_m needs rows of a multiple of 256 weights. The other matrices get larger types, as in "
                f"llama-quantize, so this file takes {bits:.1f} bits a weight and not about 5."
            )
            report(Notice(text))


def _encoded(name: str, rows: Tensor, kind: Kind) -> np.ndarray:
    if kind in FLOATS:
        return converted(name, rows, FLOATS[kind]).view(torch.uint8).numpy()
    return quantize(name, converted(name, rows, "fp32").numpy(), kind)
