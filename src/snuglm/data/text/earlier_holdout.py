"""Keeping an earlier run's held-out text out of new training text, wherever in the sources it now stands."""

import itertools
import re
from collections.abc import Iterable, Iterator

import numpy as np

from snuglm.data.read.splitting import Document
from snuglm.data.text.shards import Dataset

SENTENCE_END = re.compile(r"(?<=\n)|(?<=[.!?] )|(?<=[。！？])")
# A match is of whole sentences or lines, and of at least so many characters, or of a whole document.
MATCH_CHARS, LONGEST_SENTENCE = 120, 240
TOKENS_AT_ONCE = 2**20


class EarlierHoldout:
    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self._matches = {key for text in self._documents() for key, _, _ in _stretches(_sentences(text))}

    def tokens(self) -> Iterator[np.ndarray]:
        val = self.dataset.val
        return (
            val.read(at, min(TOKENS_AT_ONCE, val.tokens - at)) for at in range(0, val.tokens, TOKENS_AT_ONCE)
        )

    def _documents(self) -> Iterator[str]:
        tokenizer = self.dataset.tokenizer
        for ids in self.tokens():
            for each in np.split(ids, np.flatnonzero(ids == tokenizer.start_id)):
                yield tokenizer.decode(each[each != tokenizer.start_id].tolist())

    def without(self, documents: Iterable[Document]) -> Iterator[Document]:
        """After a gap a new document begins."""
        after_gap = False
        for text, continues in documents:
            sentences = _sentences(text)
            held = [False] * len(sentences)
            for key, first, end in _stretches(sentences):
                if key in self._matches:
                    held[first:end] = [True] * (end - first)
            for is_held, run in itertools.groupby(zip(held, sentences, strict=True), lambda pair: pair[0]):
                if not is_held:
                    yield Document("".join(sentence for _, sentence in run), continues and not after_gap)
                after_gap = is_held


def _sentences(text: str) -> list[str]:
    return [part for each in SENTENCE_END.split(text) for part in _in_parts(each) if part]


def _in_parts(sentence: str) -> list[str]:
    """Text with no punctuation is cut at places that its own characters choose, wherever it stands."""
    if len(sentence) <= LONGEST_SENTENCE:
        return [sentence]
    codes = np.frombuffer(sentence.encode("utf-32-le"), np.uint32)
    mixed = (codes[:-2] * np.uint32(40503) + codes[1:-1] * np.uint32(257) + codes[2:]) * np.uint32(2654435761)
    edges = [0, *(np.flatnonzero(mixed >> 28 == 0) + 3).tolist(), len(sentence)]
    return [sentence[start:stop] for start, stop in itertools.pairwise(edges)]


def _stretches(sentences: list[str]) -> Iterator[tuple[int, int, int]]:
    """From each sentence on, the shortest that is long enough: its hash, its first sentence and its end."""
    end = size = 0
    for first, sentence in enumerate(sentences):
        while end < len(sentences) and size < MATCH_CHARS:
            size, end = size + len(sentences[end]), end + 1
        if size < MATCH_CHARS and first:
            return
        yield hash("".join(sentences[first:end])), first, end
        size -= len(sentence)
