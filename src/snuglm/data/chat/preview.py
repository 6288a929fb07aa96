"""What would be trained of some conversations."""

import codecs
import itertools
from dataclasses import dataclass

from snuglm.data.batches import Example
from snuglm.data.chat.batches import ChatData
from snuglm.data.chat.summary import Summary
from snuglm.data.tokenizer.tokenizer import Tokenizer

SHOWN = 3


@dataclass(frozen=True)
class Span:
    text: str
    trained: bool


@dataclass(frozen=True)
class Preview:
    examples: int
    target_tokens: int
    dropped: int
    truncated: int
    fingerprint: str
    held_out: int
    context: int
    longest: int
    mean_length: float
    samples: list[list[Span]]
    summary: Summary
    val_summary: Summary | None


def preview(data: ChatData, tokenizer: Tokenizer, context: int, given_val: bool) -> Preview:
    return Preview(
        examples=data.examples,
        target_tokens=data.target_tokens,
        dropped=data.summary.dropped,
        truncated=data.summary.cut,
        fingerprint=data.fingerprint,
        held_out=len(data.val) if given_val else data.examples - len(data.train),
        context=context,
        longest=data.longest,
        mean_length=data.mean_length,
        samples=[spans_of(example, tokenizer) for example in data.train[:SHOWN]],
        summary=data.summary,
        val_summary=data.val_summary,
    )


def spans_of(example: Example, tokenizer: Tokenizer) -> list[Span]:
    assert example.trained is not None
    spelled = {token: text.encode() for text, token in tokenizer.special_ids.items()}
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    pairs = zip(example.tokens.tolist(), example.trained.tolist(), strict=True)
    return [
        Span(
            decoder.decode(b"".join(spelled.get(token) or tokenizer.token_bytes(token) for token, _ in run)),
            trained,
        )
        for trained, run in itertools.groupby(pairs, key=lambda pair: pair[1])
    ]
