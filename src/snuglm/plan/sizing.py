"""Size, batch and rates as smooth functions of the budget and the amount of text.

docs/performance.md gives the runs behind each constant.
"""

import dataclasses
from collections.abc import Iterator

from snuglm.config.recipe import Recipe
from snuglm.config.shape import Shape
from snuglm.config.spec import ModelSpec

WIDTHS = (32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1024, 1280, 1536, 1792, 2048)
# nanochat's published run at 12 layers and width 768.
REFERENCE_TOKENS, REFERENCE_BATCH, TOKENS_PER_PARAMETER = 1.3e9, 2**19, 12
STEPS_OF_A_SHORT_RUN = 2400
# Up to here, repeated text is nearly as good as new (Muennighoff et al. 2023).
FRESH_EPOCHS = 4


def candidates(shape: Shape, vocab_size: int) -> Iterator[ModelSpec]:
    """Ever larger models that honour the flags given."""
    whole = 2 * shape.heads if shape.heads else (shape.head_dim or 16) * (shape.kv_heads or 1)
    for width in sorted({max(1, round(width / whole)) * whole for width in WIDTHS}):
        layers = max(2, round(width / 64 + 1 - min(1, width / 512)))
        yield dataclasses.replace(shape, layers=layers, width=width).resolve(vocab_size)


def tokens_wanted(spec: ModelSpec) -> float:
    """With fewer tokens than this, a smaller model would end up better."""
    return TOKENS_PER_PARAMETER * spec.matmul_parameters / 2


def text_supports(spec: ModelSpec, data_tokens: int) -> bool:
    """Whether regularisation can keep a model this large from learning the text by heart."""
    return spec.layers * spec.block_parameters <= 4 * data_tokens


def batch_tokens(total_tokens: float) -> float:
    """Short runs want a fixed number of steps; long ones a batch that grows slowly (Bergsma et al. 2025)."""
    long_run = REFERENCE_BATCH * (total_tokens / REFERENCE_TOKENS) ** 0.383
    return max(1024, min(total_tokens / STEPS_OF_A_SHORT_RUN, long_run))


def pretraining_rates(spec: ModelSpec, recipe: Recipe, steps: int, epochs: float) -> dict[str, float]:
    """The recipe's numbers for a new model, given its optimizer and batch."""
    narrow = 768 / spec.width
    repeated = min(1.0, max(0.0, epochs - FRESH_EPOCHS / 2) / 20)
    rates = {"dropout": round(0.2 * repeated, 2), "muon_lr": 0.016}
    if recipe.optimizer == "muon":
        lr = min(0.008, 0.004 * narrow**0.5)
        rates |= {"lr": lr, "embedding_lr": 0.3 if recipe.unit_embedding(spec) else lr}
        return rates | {"warmup_steps": 0, "weight_decay": 0.1 * repeated}
    lr = min(3e-3, 1e-3 * narrow**0.75) / (5 if recipe.optimizer == "lion" else 1)
    decay = 0.5 if recipe.optimizer == "lion" else 0.1
    warmup = min(1000, steps // 20)
    return rates | {"lr": lr, "embedding_lr": lr, "warmup_steps": warmup, "weight_decay": decay}


def tuning_rates(spec: ModelSpec, recipe: Recipe, steps: int, embedding_rms: float) -> dict[str, float]:
    """The numbers for changing a trained model gently."""
    lr = min(3e-3, 3e-4 * (576 / spec.width) ** 1.5)
    if recipe.lora_rank:
        lr = min(5e-3, 1e-3 * 576 / spec.width)
    if recipe.optimizer == "lion":
        lr /= 5
    return {
        "lr": lr,
        # The same size of step as AdamW's typical one (Liu et al. 2025).
        "muon_lr": 0.2 * lr * spec.width**0.5,
        "embedding_lr": lr if spec.tie else lr * max(1.0, embedding_rms * spec.width**0.5),
        "warmup_steps": min(100, steps // 20),
        "weight_decay": 0.0,
        "dropout": 0.0,
    }
