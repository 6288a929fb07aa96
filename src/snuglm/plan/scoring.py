"""The peak memory of judging a model on held-out rows."""

import statistics
from collections.abc import Sequence

from snuglm.config.execution import BYTES
from snuglm.config.spec import ModelSpec
from snuglm.infer.memory import PREFILL_TOKENS
from snuglm.infer.placement import activation_bytes, cached_bytes, compute_dtype
from snuglm.runtime import policy
from snuglm.runtime.hardware import Hardware


def predict_scoring(
    spec: ModelSpec,
    hardware: Hardware,
    dtype: str,
    stored_dtype: str,
    lengths: Sequence[int],
    prompts: Sequence[int],
    reply_tokens: int,
    offload: str,
) -> int:
    """The peak of loading a model in `dtype`, scoring examples of `lengths`, and replying to `prompts`."""
    precision = compute_dtype(spec, hardware, dtype, stored_dtype)
    size, at_once = BYTES[precision], min(len(prompts), 64 if hardware.kind in ("cpu", "mps") else 256)
    scored = min(sum(lengths), max([policy.micro_batch_tokens(hardware), *lengths]))
    logits = 4 * policy.loss_rows(hardware, spec.vocab_size) * spec.vocab_size
    if spec.vocab_size * spec.width > policy.piece_elements(hardware) and hardware.is_cpu:
        logits //= 4
    scoring, replying = scored * activation_bytes(spec, size) + logits, 0.0
    if prompts:
        # A CPU pays only for the pages of the cache that are used.
        length = (statistics.fmean(prompts) if hardware.is_cpu else max(prompts)) + reply_tokens
        replying = at_once * (length * cached_bytes(spec, size) + 8 * spec.vocab_size)
    held = policy.frozen_bytes(spec, dtype, stored_dtype, offload, hardware)
    reading = min(scored, PREFILL_TOKENS) * activation_bytes(spec, size)
    return held + policy.process_bytes(spec, hardware, precision) + int(max(scoring, replying + reading))
