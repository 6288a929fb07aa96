"""Decoding: the one loop behind `generate`, `chat`, samples, `eval` and `serve`."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from snuglm.core.errors import SnugError
from snuglm.core.events import Notice, Reporter
from snuglm.infer.decoder import Decoder
from snuglm.infer.loading import LoadedModel
from snuglm.infer.one_token import OneToken
from snuglm.infer.request import Request
from snuglm.infer.room import Room, decoding_room
from snuglm.infer.sampler import Choice, choose, score
from snuglm.model.caches import Piece
from snuglm.model.causal_lm import CausalLM
from snuglm.runtime.oom import is_out_of_memory

NOT_FINITE = "The model's output is not finite. Try --dtype fp32, or check its weights."


class Generator:
    """Requests join and leave between passes, and are served in the order that they came."""

    def __init__(
        self, network: CausalLM, device: torch.device, room: Room, one_token: OneToken | None = None
    ) -> None:
        self.network, self.context = network, room.context
        self.decoder = Decoder(network, device, room, one_token)
        self.queue: list[Request] = []

    @classmethod
    def of(
        cls, loaded: LoadedModel, context: int, report: Reporter, sequences: int | None = 1
    ) -> "Generator":
        """Within the memory that is free. With None, it takes as many sequences as suit the device."""
        room = decoding_room(loaded, context, sequences)
        if room.context < context:
            text = (
                f"{context:,} tokens do not fit in memory, so the model remembers at most {room.context:,}."
            )
            report(Notice(text, warning=True))
        return cls(loaded.network, loaded.device, room, loaded.one_token)

    def add(self, request: Request) -> None:
        if request.fits(self.context):
            self.queue.append(request)
        else:
            request.end()

    def remove(self, request: Request) -> None:
        if request in self.queue:
            self.queue.remove(request)

    def forget(self) -> None:
        """Free the cache. It is out of date once the weights have changed."""
        self.decoder.clear()

    def stream(self, request: Request) -> Iterator[str]:
        """The reply in pieces of whole characters."""
        said = 0
        self.add(request)
        try:
            while not request.done:
                self.step()
                if piece := request.text[said:]:
                    said += len(piece)
                    yield piece
        finally:
            self.remove(request)
        if request.error:
            raise request.error

    def in_order(
        self, requests: Iterable[Request], after_pass: Callable[[list[Request]], None] = lambda moved: None
    ) -> Iterator[Request]:
        """Each when it is done. They are taken only as places come free, so there can be any number."""
        coming, taken = iter(requests), deque[Request]()
        try:
            while True:
                while len(self.queue) < self.decoder.room.sequences and (request := next(coming, None)):
                    taken.append(request)
                    self.add(request)
                if not taken and not self.queue:
                    return
                after_pass(self.step())
                while taken and taken[0].done:
                    if error := taken[0].error:
                        raise error
                    yield taken.popleft()
        finally:
            for request in taken:
                self.remove(request)

    @torch.inference_mode()
    def step(self) -> list[Request]:
        """One pass. Returns the requests that have a new token, or are done."""
        if not self.queue:
            return []
        try:
            planned = self.decoder.plan(self.queue)
            logits = self.decoder.logits([piece for _, piece in planned])
        except Exception as error:
            at_once = min(len(self.queue), self.decoder.room.sequences)
            has_graph = bool(self.decoder.replayed and self.decoder.replayed.graph)
            if not is_out_of_memory(error) or (at_once == 1 and not has_graph):
                raise
            if has_graph:  # A prompt cannot use its memory.
                self.decoder.may_replay = False
            else:
                self.decoder.room = replace(self.decoder.room, sequences=at_once // 2)
            self.forget()
            return []
        # A Mac would keep a graph for every number of penalised tokens.
        moved = self._sample(planned, logits.cpu() if self.network.kernels.few_shapes else logits)
        self.queue = [request for request in self.queue if not request.done]
        return moved

    def _score_draft(self, request: Request, logits: Tensor) -> bool:
        """Returns whether the request has new tokens, or is done."""
        if not len(logits):
            return False
        request.draft_scores += score(logits, request.draft[len(request.draft_scores) :][: len(logits)], 1)
        if not all(math.isfinite(each.logprob) for each in request.draft_scores):
            self._fail(request, None)  # The caller finds it in the scores, and knows whose loss it is.
        elif request.first_unscored is None:
            request.follow_draft(self.context)
        return request.done or request.first_unscored is None

    def _fail(self, request: Request, error: SnugError | None) -> None:
        request.end(error)
        self.forget()  # No mask hides what is not finite from the row's next sequence.

    def _sample(self, planned: list[tuple[Request, Piece]], logits: Tensor) -> list[Request]:
        moved, ready, rows, end = [], [], [], 0
        for request, piece in planned:
            first, end = end, end + piece.outputs
            stop = piece.start + len(piece.tokens)
            unscored = request.first_unscored
            if unscored is not None and request.draft:
                if self._score_draft(request, logits[first:end]):
                    moved.append(request)
                continue
            if unscored is not None and (targets := request.prompt[unscored + 1 : stop + 1]):
                request.prompt_scores += score(
                    logits[first:][: len(targets)], targets, request.likeliest or 0
                )
            if stop == len(request.seen):
                moved.append(request)
                if request.tokens_left:
                    ready.append(request)
                    rows.append(end - 1)
                else:
                    request.end()
        if len(rows) < len(logits):
            logits = logits.index_select(0, torch.tensor(rows, dtype=torch.long).to(logits.device))
        tokens = choose(logits, [Choice(each.sampler, each.prompt, each.reply) for each in ready])
        for at, (request, token) in enumerate(zip(ready, tokens, strict=True)):
            if token is None:
                self._fail(request, SnugError(NOT_FINITE))
                continue
            if request.likeliest is not None:
                request.scores += score(logits[at : at + 1], [token], request.likeliest)
            request.take(token, self.context)
        return moved
