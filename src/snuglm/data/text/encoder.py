"""Encodes text in bulk on all cores: with tiktoken where that gives the same ids, since it is faster."""

import json
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import tiktoken

from snuglm.core.cores import usable_cores
from snuglm.data.read.splitting import Document
from snuglm.data.tokenizer.bpe import SPLIT_PATTERN, pre_tokenizer
from snuglm.data.tokenizer.tokenizer import END_OF_TEXT, Tokenizer

BATCH_CHARS = 2**18
# The same matches, a quarter faster: the atomic group goes to one automaton, not to the backtracking engine.
_FAST_PATTERN = "(?>" + SPLIT_PATTERN.replace(r"|\s+(?!\S)", r")|\s+(?!\S)")


class Encoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.fast = _as_tiktoken(tokenizer)

    def encode(self, documents: Sequence[Document]) -> np.ndarray:
        """The ids of some documents end to end, each after the start token unless it continues the last."""
        texts = [document.text for document in documents]
        encoded: Sequence[Sequence[int] | np.ndarray]
        if self.fast is None:
            encoded = self.tokenizer.encode_many(texts)
        else:
            encoded = [self.fast.encode_to_numpy(text, disallowed_special=()) for text in texts]
        start = np.array([self.tokenizer.start_id], np.uint32)
        parts = []
        for document, ids in zip(documents, encoded, strict=True):
            if not document.continues:
                parts.append(start)
            parts.append(np.asarray(ids, np.uint32))
        return np.concatenate(parts)

    def stream(self, documents: Iterable[Document]) -> Iterator[tuple[list[Document], np.ndarray]]:
        """Batches and their ids, in order, with only a few in memory. Both libraries release the GIL."""
        workers = usable_cores()
        pending: deque[tuple[list[Document], Future[np.ndarray]]] = deque()
        with ThreadPoolExecutor(workers) as pool:
            for batch in _batches(documents):
                pending.append((batch, pool.submit(self.encode, batch)))
                if len(pending) > 2 * workers:
                    done, ids = pending.popleft()
                    yield done, ids.result()
            for done, ids in pending:
                yield done, ids.result()


def _batches(documents: Iterable[Document]) -> Iterator[list[Document]]:
    batch: list[Document] = []
    size = 0
    for document in documents:
        batch.append(document)
        size += len(document.text)
        if size >= BATCH_CHARS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _as_tiktoken(tokenizer: Tokenizer) -> tiktoken.Encoding | None:
    """tiktoken merges by the rank of the result, Hugging Face by the rank of the pair.

    They agree when merges make tokens in the order of their ids and each token encodes to itself.
    """
    spec, model = tokenizer.spec, tokenizer.spec["model"]
    if (
        model["type"] != "BPE"
        or spec["normalizer"] is not None
        or spec["pre_tokenizer"] != json.loads(pre_tokenizer().__getstate__())
        or any(model.get(key) for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"))
        or not all(token["special"] for token in spec["added_tokens"])
    ):
        return None
    vocab = {text: token for text, token in model["vocab"].items() if text not in tokenizer.special_ids}
    made = [vocab.get(left + right, -1) for left, right in model["merges"]]
    if made != sorted(set(made)) or len(vocab) != 256 + len(made):
        return None
    if any(len(tokenizer.backend.model.tokenize(text)) != 1 for text in vocab):
        return None
    ranks = {tokenizer.token_bytes(token): token for token in vocab.values()}
    # Given no special token, tiktoken finds an empty one at every character and runs at half the speed.
    unused = {END_OF_TEXT: tokenizer.vocab_size}
    return tiktoken.Encoding("snuglm", pat_str=_FAST_PATTERN, mergeable_ranks=ranks, special_tokens=unused)
