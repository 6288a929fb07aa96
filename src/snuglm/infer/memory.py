"""How many tokens fit beside a loaded model's weights, when scoring and when decoding."""

from collections.abc import Callable

from snuglm.infer.loading import LoadedModel
from snuglm.infer.placement import ALWAYS_TRIED, activation_bytes, cached_bytes
from snuglm.runtime import policy

# A long prompt is read in pieces, so that its activations stay small.
PREFILL_TOKENS = 512


def free_bytes(loaded: LoadedModel) -> int:
    process = policy.process_bytes(loaded.stored.spec, loaded.hardware, loaded.network.kernels.precision)
    return max(0, loaded.hardware.memory - loaded.resident_bytes - process)


def halved_to_fit(tokens: int, cost: Callable[[int], int], room: int) -> int:
    """Halving keeps the answer the same while the free memory wavers."""
    while tokens > ALWAYS_TRIED and cost(tokens) > room:
        tokens = max(ALWAYS_TRIED, tokens // 2)
    return tokens


def scoring_bytes(loaded: LoadedModel, tokens: int, longest: int) -> int:
    """The most that one pass takes over `tokens` in all, in windows of up to `longest`."""
    spec, kernels = loaded.stored.spec, loaded.network.kernels
    logits = 8 * min(tokens, kernels.loss_rows) * spec.vocab_size
    mask = 6 * min(longest, 2 * spec.window) ** 2
    return tokens * (_activation_bytes(loaded) + longest * _score_bytes(loaded)) + logits + mask


def decoding_context(loaded: LoadedModel, wanted: int) -> int:
    """`wanted`, or fewer tokens if their KV cache does not fit."""
    spec, size = loaded.stored.spec, loaded.network.dtype.itemsize
    cached = cached_bytes(spec, size)
    # Reading a piece of the prompt takes a mask, scores, and one layer's keys and values for every head.
    reading = PREFILL_TOKENS * (6 + _score_bytes(loaded)) + 2 * spec.heads * spec.head_dim * size
    room = free_bytes(loaded) - PREFILL_TOKENS * _activation_bytes(loaded)
    return halved_to_fit(wanted, lambda tokens: tokens * (cached + reading), room)


def _activation_bytes(loaded: LoadedModel) -> int:
    return activation_bytes(loaded.stored.spec, loaded.network.dtype.itemsize)


def _score_bytes(loaded: LoadedModel) -> int:
    """For each pair of tokens, where no fused kernel can be counted on."""
    quadratic = policy.quadratic_attention(loaded.hardware, loaded.network.kernels.precision)
    spec = loaded.stored.spec
    return max(12 * spec.heads if quadratic else 0, 3 * spec.foreign.saved_per_pair if spec.foreign else 0)
