"""Trains our byte-level BPE with rustbpe and stores it in the form that Hugging Face reads."""

from collections.abc import Iterable
from itertools import pairwise

import rustbpe
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from snuglm.data.tokenizer.tokenizer import CHAR_OF_BYTE, END_OF_TEXT, RESERVED, Tokenizer

# llama.cpp has its split patterns compiled in, and knows this one as `qwen2`.
SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Rare tokens are never learned from little text, and the output layer's cost grows with each one.
_VOCABULARY_BELOW = ((2e5, 512), (3e6, 1024), (8e6, 2048), (1e8, 4096), (6e8, 8192), (2e9, 16384))


def default_vocab_size(text_bytes: int) -> int:
    return next((size for limit, size in _VOCABULARY_BELOW if text_bytes < limit), 32768)


def sample_bytes(vocab_size: int) -> int:
    """How much text settles a vocabulary of this size."""
    return min(max(2000 * vocab_size, 4_000_000), 128_000_000)


def pre_tokenizer() -> pre_tokenizers.PreTokenizer:
    return pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(SPLIT_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )


def train_tokenizer(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    """The vocabulary comes out smaller if the text runs out of pairs to merge."""
    trainer = rustbpe.Tokenizer()
    trainer.train_from_iterator(
        iter(texts), vocab_size - len(RESERVED), buffer_size=256, pattern=SPLIT_PATTERN
    )
    ranks: dict[bytes, int] = {}
    merges = []
    for token, _ in sorted(trainer.get_mergeable_ranks(), key=lambda entry: entry[1]):
        # rustbpe gives tokens, not merges. A token's merge is what the earlier tokens leave of it.
        parts = _merge_fully(bytes(token), ranks)
        if len(parts) == 2:
            merges.append((_spell(parts[0]), _spell(parts[1])))
        if len(parts) == 2 or len(token) == 1:
            ranks[bytes(token)] = len(ranks)
    backend = tokenizers.Tokenizer(models.BPE({_spell(token): rank for token, rank in ranks.items()}, merges))
    backend.pre_tokenizer = pre_tokenizer()
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(RESERVED))
    return Tokenizer(backend.to_str(), {"eos_token": END_OF_TEXT})


def _spell(token: bytes) -> str:
    return token.decode("latin-1").translate(CHAR_OF_BYTE)


def _merge_fully(token: bytes, ranks: dict[bytes, int]) -> list[bytes]:
    parts = [token[at : at + 1] for at in range(len(token))]
    while pairs := [(ranks[a + b], a, b) for a, b in pairwise(parts) if a + b in ranks]:
        _, left, right = min(pairs)
        merged: list[bytes] = []
        for part in parts:
            if part == right and merged and merged[-1] == left:
                merged[-1] = left + right
            else:
                merged.append(part)
        parts = merged
    return parts
