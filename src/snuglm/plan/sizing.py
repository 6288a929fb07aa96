"""Size, batch and rates as smooth functions of the budget and the amount of text.

docs/performance.md gives the reason for each constant.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from snuglm.config.recipe import Recipe
from snuglm.config.shape import Shape, default_context, round_up
from snuglm.config.spec import ModelSpec

WIDTHS = (32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1024, 1280, 1536, 1792, 2048)
# Two large heads copy better than more small ones, and attend faster.
WIDTHS_OF_TWO_HEADS = (96, 128)
# nanochat's published run at 12 layers and width 768.
REFERENCE_PARAMETERS, TOKENS_PER_PARAMETER, REFERENCE_BATCH = 110e6, 12, 2**19
REFERENCE_TOKENS = REFERENCE_PARAMETERS * TOKENS_PER_PARAMETER
# The tokens that the priors spare a model, as far as its size goes.
HEAD_START = 650_000
STEPS_OF_A_MIDDLING_RUN = 2400
CONTEXT_WARMUP, SMALL_BATCH = 0.85, 32
# Up to here, repeated text is as good as new.
FRESH_EPOCHS = 2
DECAY_FOR_DROPOUT = 2  # Under Muon.


@dataclass(frozen=True)
class BaseTraits:
    """A trained model to go on from."""

    spec: ModelSpec
    native: bool
    embedding_rms: float


def candidates(shape: Shape, vocab_size: int, data_tokens: int | None) -> Iterator[ModelSpec]:
    """Ever larger models that honour the flags given."""
    whole = 2 * shape.heads if shape.heads else (shape.head_dim or 16) * (shape.kv_heads or 1)
    for width in sorted({max(1, round(width / whole)) * whole for width in WIDTHS}):
        layers = max(2, width // 64)
        # A narrow model gains more from its tables and its attention than from its MLP.
        mlp = shape.mlp or round_up(width * min(8 / 3, max(min(1.5, width / 128), width / 192)), 64)
        context = shape.context or max(2, min(default_context(width), (data_tokens or 2**30) // 8))
        sized = replace(shape, layers=layers, width=width, mlp=mlp, context=context)
        if width in WIDTHS_OF_TWO_HEADS and not (shape.heads or shape.head_dim or shape.kv_heads):
            sized = replace(sized, heads=2)
        yield sized.resolve(vocab_size)


def tokens_wanted(spec: ModelSpec, priors: bool = False) -> float:
    """With fewer tokens than this, a smaller model would end up better."""
    size = spec.matmul_parameters
    # Sizes are about twice apart in cost, so the middle of each one's range is some 1.4 times this.
    wanted = size * TOKENS_PER_PARAMETER / 1.4 * min(1.0, size / REFERENCE_PARAMETERS) ** 0.26
    return max(wanted / 2, wanted - HEAD_START) if priors else wanted


def suits(spec: ModelSpec, tokens: float, data_tokens: int | None, priors: bool) -> bool:
    """Whether the run is long enough for the model, and the text too large for it to learn by heart."""
    memorises = data_tokens is not None and spec.layers * spec.block_parameters > 4 * data_tokens
    return tokens >= tokens_wanted(spec, priors) and not memorises


def batch_tokens(total_tokens: float) -> float:
    """Short and long runs want a batch that grows slowly (Bergsma et al. 2025); a line joins the two."""
    short_run = 1400 * (total_tokens / 1e6) ** 0.383
    long_run = REFERENCE_BATCH * (total_tokens / REFERENCE_TOKENS) ** 0.383
    return max(1024, short_run, min(total_tokens / STEPS_OF_A_MIDDLING_RUN, long_run))


def regularisation(spec: ModelSpec, tokens: float, epochs: float) -> float:
    """The dropout: more for each repeat, and for a model with room to memorise the text."""
    room = spec.layers * spec.block_parameters * epochs / tokens
    return min(0.3, max(0.0, epochs - FRESH_EPOCHS) / 70 * max(1.0, room) ** 0.5)


def pretraining_rates(
    spec: ModelSpec, recipe: Recipe, steps: int, epochs: float, base: BaseTraits | None
) -> dict[str, Any]:
    """The recipe's numbers, given its optimizer and batch."""
    fresh = _fresh_rates(spec, recipe, steps, epochs)
    if base is None:
        return fresh
    gentle = tuning_rates(base, recipe, steps)
    if not base.native:
        return gentle
    # Our own models were trained at these rates, and take half of them again without harm.
    halved = {name: fresh[name] / 2 for name in ("lr", "muon_lr", "embedding_lr")}
    halved["embedding_lr"] = min(halved["embedding_lr"], base.embedding_rms / 10)
    return fresh | halved | {"warmup_steps": gentle["warmup_steps"]}


def _fresh_rates(spec: ModelSpec, recipe: Recipe, steps: int, epochs: float) -> dict[str, Any]:
    narrow = 768 / spec.width
    restraint = regularisation(spec, steps * recipe.batch_tokens, epochs)
    rates: dict[str, Any] = {"dropout": round(restraint, 2), "muon_lr": 0.02 * narrow**0.1}
    if recipe.optimizer == "muon":
        lr = min(0.008, 0.004 * narrow**0.5)
        embedding_lr = 0.3 * min(1.0, recipe.batch_tokens / REFERENCE_BATCH) ** 0.11
        if recipe.priors:  # The tables start out knowing something, which a high rate would wipe out.
            lr, embedding_lr = lr / 2, embedding_lr / 5
        rates |= {"lr": lr, "embedding_lr": embedding_lr if recipe.unit_embedding(spec) else lr}
        return rates | {"warmup_steps": min(10, steps // 20), "weight_decay": DECAY_FOR_DROPOUT * restraint}
    lr = min(3e-3, 1e-3 * narrow**0.75) / (5 if recipe.optimizer == "lion" else 1)
    decay = 0.5 if recipe.optimizer == "lion" else 0.1
    warmup = min(1000, steps // 20)
    return rates | {"lr": lr, "embedding_lr": lr, "warmup_steps": warmup, "weight_decay": decay}


def tuning_rates(base: BaseTraits, recipe: Recipe, steps: int) -> dict[str, Any]:
    """The numbers for changing a trained model gently."""
    width = base.spec.width
    lr = min(5e-3, 1e-3 * 576 / width) if recipe.adapter else min(3e-3, 3e-4 * (576 / width) ** 1.5)
    trained_matrix = recipe.adapter.shapes(width, width)[0] if recipe.adapter else (width, width)
    if recipe.optimizer == "lion":
        lr /= 5
    return {
        "lr": lr,
        # The same size of step as AdamW's typical one (Liu et al. 2025).
        "muon_lr": 0.2 * lr * trained_matrix[0] ** 0.5,
        "embedding_lr": lr if base.spec.tie else lr * max(1.0, base.embedding_rms * width**0.5),
        "warmup_steps": min(100, steps // 20),
        "weight_decay": 0.0,
        "dropout": 0.0,
    }
