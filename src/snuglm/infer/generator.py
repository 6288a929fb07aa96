"""Decoding: the one loop behind `generate`, `chat` and samples."""

import codecs
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from snuglm.core.events import Notice, Reporter
from snuglm.data.tokenizer.tokenizer import Tokenizer
from snuglm.infer.loading import LoadedModel
from snuglm.infer.memory import PREFILL_TOKENS, decoding_context
from snuglm.infer.sampler import Sampler
from snuglm.model.shapes import size_below


@dataclass
class Request:
    """One sequence to continue. The generator fills in `reply` and `stopped`."""

    prompt: list[int]
    sampler: Sampler
    stop_ids: Collection[int]
    # Called with the tokens seen and the reply once they exceed the context. Gives the tokens to go on from.
    shorten: Callable[[list[int], list[int]], list[int]]
    reply: list[int] = field(default_factory=list)
    stopped: bool = False  # Whether the model ended it, with a token that is not part of the reply.

    @property
    def tokens_generated(self) -> int:
        return len(self.reply) + self.stopped


class Generator:
    """Remembers which tokens its cache holds, and computes only what differs from them."""

    def __init__(self, loaded: LoadedModel, context: int, report: Reporter) -> None:
        self.network, self.device, self.one_token = loaded.network, loaded.device, loaded.one_token
        self.context = decoding_context(loaded, context)
        if self.context < context:
            text = (
                f"{context:,} tokens do not fit in memory, so the model remembers at most {self.context:,}."
            )
            report(Notice(text, warning=True))
        self.cache = self.network.new_cache(self.context, self.device)
        self.held: list[int] = []

    def tokens(self, request: Request) -> Iterator[int]:
        seen = list(request.prompt)
        while len(request.reply) < request.sampler.sampling.max_tokens:
            if len(seen) > self.context:
                seen = request.shorten(seen, request.reply)
            if len(seen) > self.context:
                return
            token = request.sampler(self.logits_after(seen))
            if token in request.stop_ids:
                request.stopped = True
                return
            request.reply.append(token)
            seen.append(token)
            yield token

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
