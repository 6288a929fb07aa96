"""The flags that choose a model's shape, and the presets."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from snuglm.config.settings import setting
from snuglm.config.spec import ModelSpec, divisors
from snuglm.core.errors import UserError

DEFAULT_ASPECT_RATIO = 64
DEFAULT_VOCAB_SIZE = 8192

# Layers, width, heads, KV heads, MLP, context, tied head.
PRESETS = {
    "tiny": (3, 64, 4, 2, 192, 128, False),
    "5m": (4, 256, 4, 4, 704, 256, False),
    "15m": (6, 384, 6, 6, 1024, 512, False),
    "30m": (8, 512, 8, 4, 1408, 512, False),
    "60m": (12, 640, 10, 5, 1728, 1024, True),
    "135m": (30, 576, 9, 3, 1536, 1024, True),
    "385m": (34, 1024, 16, 4, 2752, 1024, True),
    "750m": (30, 1536, 24, 6, 4096, 1024, True),
    "1.5b": (34, 2048, 32, 8, 5504, 1024, True),
}


@dataclass(frozen=True)
class Shape:
    """Model shape (left out: sized for the budget and the data)."""

    preset: str | None = setting(None, f"One of {', '.join(PRESETS)}.", metavar="NAME")
    depth: int | None = setting(None, "Layers; the width follows.", minimum=1, maximum=1024)
    aspect_ratio: int | None = setting(
        None, f"Width per layer of --depth. Default: {DEFAULT_ASPECT_RATIO}.", minimum=1, maximum=4096
    )
    head_dim: int | None = setting(None, "Size of one attention head.", minimum=2, maximum=1024)
    layers: int | None = setting(None, "Number of blocks.", minimum=1, maximum=1024)
    width: int | None = setting(None, "Size of the residual stream.", minimum=2, maximum=2**17)
    heads: int | None = setting(None, "Query heads.", minimum=1, maximum=4096)
    kv_heads: int | None = setting(None, "Key and value heads; must divide --heads.", minimum=1, maximum=4096)
    mlp: int | None = setting(
        None, "Hidden size of the MLP. Default: 8/3 of the width.", minimum=1, maximum=2**20
    )
    context: int | None = setting(None, "Tokens per sequence.", minimum=2, maximum=2**22)
    window_pattern: str | None = setting(
        None,
        "Short (S, a quarter of the context) and long (L) attention, tiled over the layers, such as SSSL.",
        metavar="PATTERN",
    )
    tie: bool | None = setting(None, "Share the embedding with the output head.")

    def __post_init__(self) -> None:
        if self.preset is not None and self.preset.lower() not in PRESETS:
            raise UserError(f"Unknown preset {self.preset!r}. Choose from: {', '.join(PRESETS)}.")
        if self.preset and self.depth:
            raise UserError("Give --preset or --depth, not both. To change a preset's depth, use --layers.")
        if self.aspect_ratio and not self.depth:
            raise UserError("--aspect-ratio sets the width from --depth. Add --depth, or give --width.")
        pattern = self.window_pattern
        if pattern is not None and (not pattern or set(pattern.upper()) - set("SL")):
            raise UserError(f"--window-pattern {pattern!r} may hold only the letters S and L, such as SSSL.")

    @property
    def sets_size(self) -> bool:
        return any((self.preset, self.depth, self.layers, self.width))

    def resolve(self, vocab_size: int, base: ModelSpec | None = None) -> ModelSpec:
        """The spec these flags describe. What they leave open comes from the preset, else from `base`."""
        if self.preset:
            base = _with_preset(base, self.preset.lower(), vocab_size)
        layers = self.layers or self.depth or (base.layers if base else max(2, (self.width or 256) // 64))
        width = self._width(layers, base)
        heads, head_dim = self._heads(width, base)
        context = self.context or (base.context if base else default_context(width))
        chosen: dict[str, Any] = {
            "vocab_size": vocab_size,
            "layers": layers,
            "width": width,
            "heads": heads,
            "kv_heads": self.kv_heads or _kv_heads(heads, base),
            "head_dim": head_dim,
            "mlp": self.mlp or (base.mlp if base and base.width == width else default_mlp(width)),
            "context": context,
            "tie": self.tie if self.tie is not None else bool(base and base.tie),
        }
        sizes = dataclasses.replace(base, **chosen) if base else ModelSpec(**chosen)
        if self.window_pattern is None:
            return sizes
        pattern = self.window_pattern.upper()
        short = tuple(layer for layer in range(layers - 1) if pattern[layer % len(pattern)] == "S")
        return dataclasses.replace(sizes, window=max(1, context // 4) if short else 0, short_layers=short)

    def grown_from(self, base: ModelSpec) -> ModelSpec:
        """Heads grow only to a multiple of their size. Qwen3's need not fill the width, so they can stay."""
        spec = self.resolve(base.vocab_size, base)
        if not (spec.head_dim % base.head_dim and base.qk_norm) or self.heads or self.head_dim:
            return spec
        heads = max(base.heads, spec.width // base.head_dim)
        return dataclasses.replace(self, heads=heads, head_dim=base.head_dim).resolve(base.vocab_size, base)

    def _width(self, layers: int, base: ModelSpec | None) -> int:
        if self.width:
            return self.width
        if base and not self.depth:
            return base.width
        wanted = (self.depth or layers) * (self.aspect_ratio or DEFAULT_ASPECT_RATIO)
        return round_up(wanted, self.head_dim or (2 * self.heads if self.heads else 64))

    def _heads(self, width: int, base: ModelSpec | None) -> tuple[int, int]:
        if self.heads and self.head_dim:
            return self.heads, self.head_dim
        if base and base.width == width and self.heads in (None, base.heads) and not self.head_dim:
            return base.heads, base.head_dim
        sizes = [size for size in divisors(width) if size % 2 == 0]
        if not sizes:
            raise UserError(f"--width {width} cannot be split into heads of even size. Try {width + 1}.")
        if self.heads:
            if width / self.heads not in sizes:
                valid = ", ".join(str(width // size) for size in reversed(sizes))
                raise UserError(
                    f"--heads {self.heads} does not split width {width} into heads of even size. "
                    f"Choose from: {valid}."
                )
            return self.heads, width // self.heads
        if self.head_dim and self.head_dim not in sizes:
            raise UserError(
                f"--head-dim {self.head_dim} must be even and divide width {width}. "
                f"Choose from: {', '.join(map(str, sizes))}."
            )
        wanted = base.head_dim if base else 64 if self.depth or width > 128 else 32
        grouped = [size for size in sizes if width // size % (self.kv_heads or 1) == 0] or sizes
        size = self.head_dim or min(grouped, key=lambda size: abs(math.log(size / wanted)))
        return width // size, size


def _with_preset(base: ModelSpec | None, name: str, vocab_size: int) -> ModelSpec:
    layers, width, heads, kv_heads, mlp, context, tie = PRESETS[name]
    sizes = {"layers": layers, "width": width, "heads": heads, "kv_heads": kv_heads, "mlp": mlp}
    plain = base or ModelSpec(vocab_size, layers, width, heads, kv_heads, width // heads, mlp, context)
    return dataclasses.replace(plain, **sizes, head_dim=width // heads, context=context, tie=tie)  # type: ignore[arg-type]


def _kv_heads(heads: int, base: ModelSpec | None) -> int:
    group = base.heads // base.kv_heads if base else 1
    return heads // group if heads % group == 0 else heads


def round_up(number: float, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple


def default_mlp(width: int) -> int:
    return round_up(width * 8 / 3, 64)


def default_context(width: int) -> int:
    """Narrow models gain little from distant tokens, and attention would dominate their cost."""
    return 256 if width < 384 else 512 if width < 576 else 1024
