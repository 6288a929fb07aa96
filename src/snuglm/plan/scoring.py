"""The peak memory of judging a model on held-out rows."""

import mmap
import statistics
from collections.abc import Sequence

from snuglm.config.execution import BYTES
from snuglm.config.spec import ModelSpec
from snuglm.infer.memory import PREFILL_TOKENS
from snuglm.infer.placement import activation_bytes, cached_bytes, compute_dtype
from snuglm.infer.room import room_in
from snuglm.model.together import fewest_lent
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
    common: int = 0,
) -> int:
    """The peak of loading a model in `dtype`, scoring examples of `lengths`, and replying to `prompts`.

    All the prompts begin with the same `common` tokens.
    """
    precision = compute_dtype(spec, hardware, dtype, stored_dtype)
    size = BYTES[precision]
    is_narrow = stored_dtype == "bf16" and policy.scores_as_stored(spec, dtype, offload, hardware)
    held = policy.frozen_bytes(spec, stored_dtype if is_narrow else dtype, stored_dtype, offload, hardware)
    held += policy.process_bytes(spec, hardware, precision, lanes=1)  # With BLAS's buffers.
    scored = min(sum(lengths), max([policy.micro_batch_tokens(hardware), *lengths]))
    logits = 4 * policy.loss_rows(hardware, spec.vocab_size) * spec.vocab_size
    if spec.vocab_size * spec.width > policy.piece_elements(hardware) and hardware.is_cpu:
        logits //= 4
    scoring, replying = scored * activation_bytes(spec, size) + logits, 0.0
    if prompts:
        # A CPU pays only for the pages of the cache that are used, and each head wastes about one.
        paid = statistics.fmean(prompts) + mmap.PAGESIZE / (spec.head_dim * size)
        length = (paid if hardware.is_cpu else max(prompts)) + reply_tokens
        room = room_in(hardware.memory - held, spec, hardware, size, max(prompts) + reply_tokens, None)
        at_once = min(len(prompts), room.sequences)
        rows = min(at_once, room.tokens / length)
        lent = common * (common >= fewest_lent(spec, hardware.is_cpu))
        # The last row to end takes a copy of its own.
        cache = (rows * (length - lent) + min(rows, 2) * lent) * cached_bytes(spec, size)
        replying = cache + at_once * 8 * spec.vocab_size
    reading = min(scored, PREFILL_TOKENS) * activation_bytes(spec, size)
    return held + int(max(scoring, replying + reading))
