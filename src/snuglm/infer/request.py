"""One sequence to continue, and its reply so far."""

import codecs
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from snuglm.data.tokenizer.tokenizer import Tokenizer
from snuglm.infer.sampler import Sampler, Scored


class ReplyText:
    """Text as it becomes certain: a character waits for its last byte, and the start of a stop string too."""

    def __init__(self, stops: Sequence[str] = ()) -> None:
        self.stops, self.certain, self.waiting = stops, "", ""
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, piece: bytes) -> bool:
        """Whether a stop string has come. It is left out, with all that follows."""
        text = self.waiting + self._decoder.decode(piece)
        found = [at for stop in self.stops if (at := text.find(stop)) >= 0]
        end = min(found) if found else len(text) - unfinished(text, self.stops)
        self.certain, self.waiting = self.certain + text[:end], "" if found else text[end:]
        return bool(found)

    def end(self) -> None:
        self.certain, self.waiting = self.certain + self.waiting, ""


def unfinished(text: str, marks: Sequence[str]) -> int:
    """How many of the last characters may be the start of a mark."""
    starts = range(max(0, len(text) - max(map(len, marks), default=0)), len(text))
    return next((len(text) - at for at in starts if any(mark.startswith(text[at:]) for mark in marks)), 0)


@dataclass(eq=False)
class Request:
    prompt: list[int]
    sampler: Sampler
    stop_ids: Collection[int]
    tokenizer: Tokenizer
    # Called with the tokens seen and the reply once they exceed the context. Gives the tokens to go on from.
    shorten: Callable[[list[int], list[int]], list[int]] | None = None
    likeliest: int | None = None  # If given, each token is scored, beside so many of the likeliest.
    scores_prompt: bool = False
    spelled: Mapping[int, bytes] = field(default_factory=dict)  # Special tokens that the text shows.
    # A reply to score as the prompt is read. The request must be greedy, without penalties or other scores.
    draft: Sequence[int] = ()

    # The generator fills in the rest.
    reply: list[int] = field(init=False, default_factory=list)
    scores: list[Scored] = field(init=False, default_factory=list)  # The stop token's too.
    prompt_scores: list[Scored] = field(init=False, default_factory=list)  # From its second token on.
    draft_scores: list[Scored] = field(init=False, default_factory=list)
    stop_token: int | None = field(init=False, default=None)  # It is not part of the reply.
    stopped: bool = field(init=False, default=False)  # Whether a stop token or a stop string ended it.
    done: bool = field(init=False, default=False)
    error: Exception | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        self.seen = [*self.prompt, *self.draft[:-1]]  # What the next token follows.
        self._text = ReplyText(self.sampler.sampling.stop)

    @property
    def text(self) -> str:
        """It only ever grows."""
        return self._text.certain

    @property
    def tokens_generated(self) -> int:
        return len(self.reply) + (self.stop_token is not None)

    @property
    def tokens_left(self) -> int:
        return self.sampler.sampling.max_tokens - len(self.reply)

    @property
    def first_unscored(self) -> int | None:
        """The first place whose logits are still wanted for scores, of the prompt or of the draft."""
        if len(self.draft_scores) < len(self.draft):
            return len(self.prompt) - 1 + len(self.draft_scores)
        scored = len(self.prompt_scores)
        return scored if self.scores_prompt and scored < len(self.prompt) - 1 else None

    def bytes_of(self, token: int) -> bytes:
        return self.spelled.get(token) or self.tokenizer.token_bytes(token)

    def take(self, token: int, context: int) -> None:
        if token in self.stop_ids:
            self.stop_token, self.stopped = token, True
        else:
            self.reply.append(token)
            self.seen.append(token)
            self.stopped = self._text.add(self.bytes_of(token))
        if self.stopped or not self.tokens_left or not self.fits(context):
            self.end()

    def follow_draft(self, context: int) -> None:
        """Once it is scored: the likeliest token at each place, up to the first that is not the draft's."""
        self.seen = list(self.prompt)
        for scored in self.draft_scores:
            self.take(token := scored.likeliest[0][0], context)
            if self.done or token != scored.token:
                break

    def fits(self, context: int) -> bool:
        if len(self.seen) > context and self.shorten:
            self.seen = self.shorten(self.seen, self.reply)
        return len(self.seen) <= context

    def end(self, error: Exception | None = None) -> None:
        self._text.end()
        self.error, self.done = error, True
