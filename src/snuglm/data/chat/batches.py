"""Conversations as training examples: cut to the context, counted, split and served in batches."""

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from snuglm.config.reading import Reading
from snuglm.config.spec import ModelSpec
from snuglm.core.errors import UserError
from snuglm.core.events import Notice, Progress, Reporter, silent
from snuglm.core.seeds import derive
from snuglm.data.batches import BatchSource, Example, shuffled
from snuglm.data.chat.conversations import read_conversations
from snuglm.data.chat.renderer import Renderer
from snuglm.data.tokenizer.tokenizer import Tokenizer

LONGEST_DEFAULT_CONTEXT = 2048
VALIDATION_SHARE, MOST_VALIDATION = 0.05, 500
# With fewer distinct conversations, each one is worth more as a lesson than as a test.
FEWEST_TO_SPLIT = 40


@dataclass(frozen=True)
class ChatData:
    """The counts are of the data given, before a share of it is held out."""

    train: Sequence[Example]
    val: Sequence[Example]
    examples: int
    target_tokens: int
    dropped: int
    truncated: int
    fingerprint: str
    longest: int
    mean_length: float


@dataclass
class _Encoded:
    examples: list[Example] = field(default_factory=list)
    # The places of the conversations that could not be used as they stand.
    incomplete: list[str] = field(default_factory=list)
    too_long: list[str] = field(default_factory=list)
    truncated: list[str] = field(default_factory=list)
    longest_uncut: int = 0


def default_context(spec: ModelSpec) -> int:
    return min(spec.context, LONGEST_DEFAULT_CONTEXT)


def load_chat_data(
    data: Sequence[str],
    val: Sequence[str],
    reading: Reading,
    tokenizer: Tokenizer,
    context: int,
    report: Reporter = silent,
) -> ChatData:
    renderer = Renderer(tokenizer)
    given = _encode(data, reading, renderer, context, report)
    held = _encode(val, reading, renderer, context, report).examples if val else _hold_out(given.examples)
    held_digests = set(map(_digest, held))
    train = [example for example in given.examples if _digest(example) not in held_digests]
    if not train:
        raise UserError("Every conversation is also in --val, which is never trained on. Give another --val.")
    if val and len(train) < len(given.examples):
        shared = len(given.examples) - len(train)
        report(Notice(f"Conversations left out of training because they are also in --val: {shared:,}."))
    if not held:
        report(Notice("Too few conversations to hold any out: validation uses the training ones. See --val."))
    lengths = [len(example.tokens) for example in given.examples]
    return ChatData(
        train=train,
        val=held or train[:MOST_VALIDATION],
        examples=len(given.examples),
        target_tokens=sum(example.targets for example in given.examples),
        dropped=len(given.incomplete) + len(given.too_long),
        truncated=len(given.truncated),
        fingerprint=hashlib.sha256(b"".join([*map(_digest, train), b"/", *map(_digest, held)])).hexdigest(),
        longest=max(lengths),
        mean_length=sum(lengths) / len(lengths),
    )


def _encode(
    sources: Sequence[str], reading: Reading, renderer: Renderer, context: int, report: Reporter
) -> _Encoded:
    found, count = _Encoded(), 0
    for count, conversation in enumerate(read_conversations(sources, reading, report), start=1):
        if count % 5000 == 0:
            report(Progress("Reading conversations", None, f"{count:,}"))
        try:
            speakers = {message.role for message in conversation.messages if message.content.strip()}
            whole = renderer.example(conversation.messages) if speakers > {"assistant"} else None
        except UserError as error:
            raise UserError(f"{conversation.place}: {error}") from error
        if whole is None or whole.trained is None or not whole.targets:
            found.incomplete.append(conversation.place)
            continue
        # Nothing is learned from what follows the last target.
        ends = np.flatnonzero(whole.trained) + 1
        found.longest_uncut = max(found.longest_uncut, int(ends[-1]))
        if ends[0] > context:
            found.too_long.append(conversation.place)
            continue
        if ends[-1] > context:
            found.truncated.append(conversation.place)
        end = ends[ends <= context][-1]
        found.examples.append(Example(whole.tokens[:end].copy(), whole.trained[:end].copy()))
    if count >= 5000:
        report(Progress("Reading conversations", 1, f"{count:,}"))
    _account_for(found, ", ".join(sources), context, report)
    return found


def _account_for(found: _Encoded, label: str, context: int, report: Reporter) -> None:
    remedy = f"The longest has {found.longest_uncut:,} tokens; raise --context or shorten them."
    if not found.examples and found.too_long:
        raise UserError(
            f"Nothing is left of {label}: {len(found.too_long):,} conversations were dropped because no "
            f"reply begins within the context of {context:,} tokens. {remedy}"
        )
    if not found.examples:
        raise UserError(f"Found no prompt with a reply in {label}. Give rows that have both.")
    for places, what, advice in (
        (found.incomplete, "Dropped for having no prompt or no reply", ""),
        (found.too_long, f"Dropped because no reply begins within {context:,} tokens", remedy),
        (found.truncated, f"Truncated to {context:,} tokens", remedy),
    ):
        if places:
            text = f"{what}: {len(places):,} of the conversations, first {places[0]}. {advice}"
            report(Notice(text.strip(), warning=True))


def _digest(example: Example) -> bytes:
    mask = b"" if example.trained is None else example.trained.tobytes()
    return hashlib.sha256(example.tokens.astype("<i4").tobytes() + mask).digest()


def _hold_out(examples: Sequence[Example]) -> list[Example]:
    """Chosen by content, so that row order does not matter and a repeat is never on both sides."""
    distinct = {_digest(example): example for example in examples}
    if len(distinct) < FEWEST_TO_SPLIT:
        return []
    count = min(MOST_VALIDATION, round(VALIDATION_SHARE * len(distinct)))
    return [distinct[digest] for digest in sorted(distinct)[:count]]


class ChatBatches(BatchSource):
    """Each epoch visits every training conversation once, in a new order."""

    def __init__(self, data: ChatData, batch_size: int, seed: int) -> None:
        self.data, self.batch_size, self.seed = data, batch_size, seed
        self.fingerprint = data.fingerprint

    def batch(self, step: int, pieces: int = 1) -> list[Example]:
        train, first = self.data.train, (step - 1) * self.batch_size
        visits = (divmod(index, len(train)) for index in range(first, first + self.batch_size))
        return [train[shuffled(at, len(train), derive(self.seed, "epoch", epoch))] for epoch, at in visits]

    def validation(self, tokens: int) -> list[Example]:
        totals = itertools.accumulate(len(example.tokens) for example in self.data.val)
        return list(self.data.val[: 1 + sum(total < tokens for total in totals)])
