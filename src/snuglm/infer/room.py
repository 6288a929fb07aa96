"""How many sequences, and how long, fit beside a model's weights."""

from dataclasses import dataclass

from snuglm.config.spec import ModelSpec
from snuglm.infer.loading import LoadedModel
from snuglm.infer.memory import PREFILL_TOKENS, decoding_context, free_bytes
from snuglm.infer.placement import activation_bytes, cached_bytes
from snuglm.runtime.hardware import Hardware

# The most tokens of prompts whose logits one pass makes.
SCORED_TOKENS = 128


@dataclass(frozen=True)
class Room:
    context: int  # The most tokens of one sequence.
    sequences: int  # The most that are decoded at once.
    tokens: int  # The most that the cache has places for: its rows times their length.


def decoding_room(loaded: LoadedModel, context: int, sequences: int | None) -> Room:
    spec, size = loaded.stored.spec, loaded.network.dtype.itemsize
    context = decoding_context(loaded, context)
    return room_in(free_bytes(loaded), spec, loaded.hardware, size, context, sequences)


def room_in(
    free: int, spec: ModelSpec, hardware: Hardware, itemsize: int, context: int, sequences: int | None
) -> Room:
    """`free` is the bytes that the weights and the process leave."""
    # The other half is left to whatever else the machine runs.
    free = (free - PREFILL_TOKENS * activation_bytes(spec, itemsize)) // 2
    sequences = sequences or (64 if hardware.kind in ("cpu", "mps") else 256)
    sequences = max(1, min(sequences, free // 4 // (16 * spec.vocab_size)))
    return Room(context, sequences, max(context, free * 3 // 4 // max(1, cached_bytes(spec, itemsize))))
