"""Conversations as training examples: counted, split and served in batches."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from snuglm.config.spec import ModelSpec
from snuglm.core.errors import UserError
from snuglm.core.events import Notice, Reporter, silent
from snuglm.data.batches import BatchSource, Example, common_length, visited
from snuglm.data.chat.cache import open_examples
from snuglm.data.chat.encoding import Encoding
from snuglm.data.chat.example_file import Manifest, Selection
from snuglm.data.chat.labels import with_rare_repeated
from snuglm.data.chat.renderer import Renderer
from snuglm.data.chat.summary import Refusal, Summary
from snuglm.data.tokenizer.tokenizer import Tokenizer

LONGEST_DEFAULT_CONTEXT = 2048
VALIDATION_SHARE, MOST_VALIDATION = 0.05, 500
# With fewer distinct conversations, each one is worth more as a lesson than as a test.
FEWEST_TO_SPLIT = 40
OFTEN_VALIDATED = 100  # Any further ones may be scored only at the end.


@dataclass(frozen=True)
class ChatData:
    """The counts are of the data given, before a share of it is held out."""

    train: Selection
    val: Selection
    examples: int
    target_tokens: int
    fingerprint: str
    longest: int
    mean_length: float
    summary: Summary
    val_summary: Summary | None  # Of --val.
    refusal: Refusal | None  # Why a new run should not begin on this data.
    notices: list[Notice]

    @property
    def mostly_shared(self) -> bool:
        """Whether, in a batch, a row usually has half the longest row's length in common with another."""
        rows = self._sorted_sample()
        return 2 * sum(map(common_length, rows, rows[1:])) > self.longest * (len(rows) - 1)

    def own_lengths(self, rows: Selection) -> np.ndarray:
        """Without the beginning that most rows have, where that is most of them. All are read for that."""
        if not self.mostly_shared:
            return rows.column("length")
        sample = self._sorted_sample()
        usual = sample[len(sample) // 2]
        return np.array([len(row.tokens) - common_length(row.tokens, usual) for row in rows])

    def _sorted_sample(self) -> list[np.ndarray]:
        batch = ChatBatches(self, min(8, len(self.train)), 0).batch(1)
        return sorted((each.tokens for each in batch), key=np.ndarray.tobytes)


def default_context(spec: ModelSpec) -> int:
    return min(spec.context, LONGEST_DEFAULT_CONTEXT)


def load_chat_data(
    data: Sequence[str],
    val: Sequence[str],
    tokenizer: Tokenizer,
    encoding: Encoding,
    report: Reporter = silent,
) -> ChatData:
    """`report` hears of the reading. What became of the rows is in the result, for the caller to tell."""
    renderer = Renderer(tokenizer)
    given = _all_examples(data, renderer, encoding, report)
    held = _all_examples(val, renderer, encoding, report) if val else _hold_out(given)
    train = Selection(given.file, np.flatnonzero(~_among(given.column("digest"), held.column("digest"))))
    if not train:
        raise UserError("Every conversation is also in --val, which is never trained on. Give another --val.")
    manifest, val_manifest = given.file.manifest, held.file.manifest
    notices = manifest.summary.notices() + (val_manifest.summary.notices() if val else [])
    if val and len(train) < len(given):
        shared = np.sum(given.column("part") == 0) - np.sum(train.column("part") == 0)
        notices.append(
            Notice(f"Conversations left out of training because they are also in --val: {shared:,}.")
        )
    if not held:
        notices.append(
            Notice("Too few conversations to hold any out: validation uses the training ones. See --val.")
        )
    digests = train.column("digest").tobytes() + b"/" + held.column("digest").tobytes()
    return ChatData(
        train=train,
        val=held or train[:MOST_VALIDATION],
        examples=len(given),
        target_tokens=int(given.column("targets").sum(dtype=np.int64)),
        fingerprint=hashlib.sha256(digests).hexdigest(),
        longest=int(given.column("length").max()),
        mean_length=int(given.column("length").sum(dtype=np.int64)) / len(given),
        summary=manifest.summary,
        val_summary=val_manifest.summary if val else None,
        refusal=manifest.refusal or val_manifest.refusal,
        notices=notices,
    )


def _all_examples(
    sources: Sequence[str], renderer: Renderer, encoding: Encoding, report: Reporter
) -> Selection:
    file = open_examples(sources, renderer, encoding, report)
    if not file.manifest.examples:
        raise _nothing_left(file.manifest, ", ".join(sources), encoding)
    return Selection(file, np.arange(file.manifest.examples))


def _nothing_left(manifest: Manifest, label: str, encoding: Encoding) -> UserError:
    context = encoding.context
    if manifest.refusal and manifest.refusal.flags:
        return manifest.refusal.error()
    if not manifest.summary.read and encoding.rows == "prompts":
        return UserError(f"Found no prompt in {label}. Give rows, or name each .txt file of prompts.")
    if not manifest.summary.read:
        return UserError(f"Found no prompt with a reply in {label}. Give rows that have both.")
    cause = f"Nothing is left of {label} to train on."
    if manifest.longest_uncut > context:
        cause += f" The longest row has {manifest.longest_uncut:,} tokens, and --context is {context:,}."
    return UserError("\n".join([cause, *map(str, manifest.summary.reasons)]))


def _among(digests: np.ndarray, others: np.ndarray) -> np.ndarray:
    """`np.isin`, without the several copies of `digests` that it makes."""
    ordered = np.sort(others)
    return np.searchsorted(ordered, digests, "left") < np.searchsorted(ordered, digests, "right")


def _hold_out(given: Selection) -> Selection:
    """Chosen by content, so that row order does not matter and a repeat is never on both sides."""
    firsts = np.unique(given.column("digest"), return_index=True)[1]
    if len(firsts) < FEWEST_TO_SPLIT:
        return given[:0]
    parts = given.column("part")
    numbers: list[int] = []
    for first in firsts[: min(MOST_VALIDATION, round(VALIDATION_SHARE * len(firsts)))]:
        end = next((at for at in range(first + 1, len(parts)) if parts[at] == 0), len(parts))
        numbers += range(first, end)
    return Selection(given.file, np.array(numbers))


class ChatBatches(BatchSource):
    """Each epoch visits every training conversation in a new order: once, or up to `rare_turns` times."""

    def __init__(self, data: ChatData, batch_size: int, seed: int, rare_turns: int = 1) -> None:
        self.data, self.batch_size, self.seed = data, batch_size, seed
        self.train, self.fingerprint = with_rare_repeated(data.train, rare_turns), data.fingerprint

    def batch(self, step: int, pieces: int = 1) -> list[Example]:
        return [self.train[at] for at in visited(step, self.batch_size, len(self.train), self.seed)]

    def validation(self, tokens: int) -> list[Example]:
        totals = np.cumsum(self.data.val.column("length"))
        return list(self.data.val[: 1 + int(np.sum(totals < tokens))])

    def all_once(self) -> Iterator[list[Example]]:
        """The first held-out examples, which come most often, and then the batches of the first epoch."""
        val, size = self.data.val[:OFTEN_VALIDATED], 4 * self.batch_size  # More rows share more.
        yield from (list(val[start : start + size]) for start in range(0, len(val), size))
        yield from map(self.batch, range(1, 1 + math.ceil(len(self.train) / self.batch_size)))
