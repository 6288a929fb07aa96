"""Scoring text: each document follows the start token and is read in consecutive windows."""

import math
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch

from snuglm.config.errors import SnugError, UserError
from snuglm.config.events import Notice, Progress, Report, silent
from snuglm.config.model_jobs import EvalJob
from snuglm.config.units import format_size
from snuglm.data.read.log import ReadLog as Tally
from snuglm.data.read.readers import read_documents
from snuglm.data.read.splitting import Document
from snuglm.data.tokenizer import Tokenizer
from snuglm.infer import room
from snuglm.infer.loaded import Loaded, load_stored
from snuglm.infer.locate import open_model
from snuglm.runtime.policy import micro_batch_tokens

MOST_BATCH_TOKENS = 8192
# The pieces of a document are joined up to this size, since a foreign tokenizer may split them elsewhere.
JOINED_CHARS = 2**20


@dataclass(frozen=True)
class Score:
    loss: float  # Nats per token.
    perplexity: float
    bpb: float
    tokens: int
    bytes: int
    documents: int
    context: int


@dataclass
class _Read:
    bytes: int = 0
    documents: int = 0


def evaluate(job: EvalJob, report: Report = silent) -> Score:
    stored = open_model(job.model, report)
    context = job.context or stored.spec.context
    if context > stored.spec.context:
        report(Notice(f"--context {context} is beyond the {stored.spec.context} it was trained with.", True))
    loaded, tally, read = load_stored(stored, job.loading, report, decoding=False), Tally(report), _Read()
    batch_tokens = _batch_tokens(loaded, context)
    if not job.context:
        context = _longest_window(loaded, context, batch_tokens)
        if context < stored.spec.context:
            text = (
                f"Scoring in windows of {context:,} tokens, since the model's {stored.spec.context:,} do not "
                "fit in memory. To compare scores between machines, give the same --context."
            )
            report(Notice(text, warning=True))
    documents = read_documents(job.text, job.reading, report, tally=tally)
    windows = _windows(_joined(documents), stored.tokenizer, context, read)
    nats, tokens = 0.0, 0
    for batch in _batches(windows, context, batch_tokens):
        _require_room(loaded, batch, batch_tokens)
        nats += _summed_loss(loaded, batch)
        tokens += sum(len(window) - 1 for window in batch)
        report(Progress("Scoring", None, f"{tokens:,} tokens, loss {nats / tokens:.3f}"))
    tally.finish()
    if tokens:
        report(Progress("Scoring", 1, f"{tokens:,} tokens"))
    for line in tally.summary():
        report(Notice(f"Skipped {line}"))
    if not tokens:
        raise UserError(
            f"Found no text in {', '.join(job.text)}. Give --text files or folders that hold text."
        )
    if not math.isfinite(nats):
        raise SnugError("The model's loss is not finite. Try --dtype fp32, or check its weights.")
    loss, bpb = nats / tokens, nats / math.log(2) / read.bytes
    perplexity = math.exp(min(loss, math.log(sys.float_info.max)))
    return Score(loss, perplexity, bpb, tokens, read.bytes, read.documents, context)


def _batch_tokens(loaded: Loaded, context: int) -> int:
    """Batching only gains speed, so it leaves most of the memory to long windows."""
    return room.halved_to_fit(
        min(MOST_BATCH_TOKENS, micro_batch_tokens(loaded.hardware)),
        lambda tokens: room.scoring_bytes(loaded, tokens, min(tokens, context)),
        room.free_bytes(loaded) // 4,
    )


def _longest_window(loaded: Loaded, context: int, batch_tokens: int) -> int:
    """A batch that is nearly full can still get one more window."""
    return room.halved_to_fit(
        context,
        lambda window: room.scoring_bytes(loaded, batch_tokens + window, window),
        room.free_bytes(loaded),
    )


def _require_room(loaded: Loaded, batch: list[list[int]], batch_tokens: int) -> None:
    """By the windows that there are, since a long --context costs nothing on short documents."""
    lengths = [len(window) - 1 for window in batch]
    longest, free = max(lengths), room.free_bytes(loaded)
    needed = room.scoring_bytes(loaded, sum(lengths), longest)
    if longest > room.ALWAYS_TRIED and needed > free:
        raise UserError(
            f"A window of {longest:,} tokens takes about {format_size(needed)}, and {format_size(free)} is "
            f"free beside the weights. Give --context {_longest_window(loaded, longest, batch_tokens)}."
        )


def _joined(pieces: Iterable[Document]) -> Iterator[Document]:
    held: Document | None = None
    for piece in pieces:
        if held and piece.continues and len(held.text) < JOINED_CHARS:
            held = Document(held.text + piece.text, held.continues)
            continue
        if held:
            yield held
        held = piece
    if held:
        yield held


def _windows(
    pieces: Iterable[Document], tokenizer: Tokenizer, context: int, read: _Read
) -> Iterator[list[int]]:
    """Windows overlap by one token, so that every token of the text is predicted exactly once."""
    rest: list[int] = []
    for text, continues in pieces:
        if not continues:
            if len(rest) > 1:
                yield rest
            rest = [tokenizer.start_id]
            read.documents += 1
        read.bytes += len(text.encode())
        tokens = rest + tokenizer.encode(text)
        whole = (len(tokens) - 1) // context * context
        yield from (tokens[start : start + context + 1] for start in range(0, whole, context))
        rest = tokens[whole:]
    if len(rest) > 1:
        yield rest


def _batches(windows: Iterable[list[int]], context: int, tokens: int) -> Iterator[list[list[int]]]:
    """Full windows go together, as rows; the shorter ones go together, end to end."""
    waiting: dict[bool, list[list[int]]] = {}
    for window in windows:
        full = len(window) > context
        waiting.setdefault(full, []).append(window)
        if sum(map(len, waiting[full])) >= tokens:
            yield waiting.pop(full)
    yield from waiting.values()


@torch.inference_mode()
def _summed_loss(loaded: Loaded, windows: list[list[int]]) -> float:
    inputs = torch.tensor([token for window in windows for token in window[:-1]], device=loaded.device)
    targets = torch.tensor([token for window in windows for token in window[1:]], device=loaded.device)
    lengths = [len(window) - 1 for window in windows]
    if len(set(lengths)) == 1:
        return float(loaded.network(inputs.view(len(windows), -1), targets))
    return float(loaded.network(inputs[None], targets, lengths=lengths))
