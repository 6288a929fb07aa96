"""Running a model a token at a time over a preallocated KV cache, and turning the tokens into text."""

import codecs
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from snuglm.data.tokenizer import Tokenizer
from snuglm.infer.loaded import Loaded
from snuglm.model.attention import KVCache
from snuglm.model.shapes import size_below

# A long prompt is read in pieces, so that its activations stay small.
PREFILL_TOKENS = 512


class Decoder:
    """Remembers which tokens its cache holds, and computes only what differs from them."""

    def __init__(self, loaded: Loaded, capacity: int) -> None:
        self.network, self.device, self.one_token = loaded.network, loaded.device, loaded.one_token
        self.cache = KVCache(self.network.spec, capacity, self.network.dtype, self.device)
        self.held: list[int] = []

    @torch.inference_mode()
    def logits_after(self, tokens: list[int]) -> Tensor:
        shared = min(len(self.held), len(tokens) - 1)
        if self.held[:shared] != tokens[:shared]:
            shared = next(at for at in range(shared) if self.held[at] != tokens[at])
        # `held` shrinks first and grows last, so an interrupt never leaves it claiming too much.
        del self.held[shared:]
        self.cache.length = shared
        if self.one_token and shared == len(tokens) - 1:
            logits = self.one_token(tokens[-1], self.cache)
            self.held.append(tokens[-1])
            return logits
        while piece := tokens[len(self.held) : len(self.held) + PREFILL_TOKENS]:
            if self.network.kernels.few_shapes:
                piece = piece[: size_below(len(piece))]
            hidden = self.network.hidden(torch.tensor([piece], device=self.device), cache=self.cache)
            self.held += piece
        return self.network.logits(hidden[-1:])[0]


def whole_characters(tokens: Iterable[int], tokenizer: Tokenizer) -> Iterator[str]:
    """The text of tokens as they come. A character split over several waits for its last byte."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    for token in tokens:
        if text := decoder.decode(tokenizer.token_bytes(token)):
            yield text
