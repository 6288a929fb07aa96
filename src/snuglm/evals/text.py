"""Scoring text: each document follows the start token and is read in consecutive windows."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from snuglm.config.model_jobs import EvalJob
from snuglm.core.errors import SnugError, UserError
from snuglm.core.events import Notice, Progress, Reporter, silent
from snuglm.core.units import format_size
from snuglm.data.batches import Example
from snuglm.data.read.log import ReadLog
from snuglm.data.read.readers import read_documents
from snuglm.data.read.splitting import Document
from snuglm.data.tokenizer.tokenizer import Tokenizer
from snuglm.engine.microbatch import MicroBatch, PassLimits, split_batch
from snuglm.engine.objectives import Objective
from snuglm.evals.text_metrics import TEXT_METRICS, Totals
from snuglm.infer import memory
from snuglm.infer.loading import LoadedModel, load_stored
from snuglm.infer.placement import ALWAYS_TRIED
from snuglm.runtime.group import Group
from snuglm.runtime.policy import micro_batch_tokens
from snuglm.weights.locate import open_model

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
    metrics: dict[str, float]


def evaluate(job: EvalJob, report: Reporter = silent) -> Score:
    stored = open_model(job.model, report)
    context = job.context or stored.spec.context
    stored.spec.check_context(context)
    if context > stored.spec.context:
        report(Notice(f"--context {context} is beyond the {stored.spec.context} it was trained with.", True))
    loaded, log, totals = load_stored(stored, job.loading, report, use="scoring"), ReadLog(report), Totals()
    batch_tokens = batch_tokens_for(loaded, context)
    if not job.context:
        context = _longest_window(loaded, context, batch_tokens)
        if context < stored.spec.context:
            text = (
                f"Scoring in windows of {context:,} tokens, since the model's {stored.spec.context:,} do not "
                "fit in memory. To compare scores between machines, give the same --context."
            )
            report(Notice(text, warning=True))
    documents = read_documents(job.text, job.reading, report, log=log)
    windows = _windows(_joined(documents), stored.tokenizer, context, totals)
    for batch in _batches(windows, context, batch_tokens):
        require_room(loaded, [len(window) - 1 for window in batch], batch_tokens)
        totals.nats += summed_loss(loaded, [Example(np.array(window)) for window in batch], context)
        totals.tokens += sum(len(window) - 1 for window in batch)
        report(Progress("Scoring", None, f"{totals.tokens:,} tokens, loss {totals.nats / totals.tokens:.3f}"))
    log.finish()
    if totals.tokens:
        report(Progress("Scoring", 1, f"{totals.tokens:,} tokens"))
    for line in log.summary():
        report(Notice(f"Skipped {line}"))
    if not totals.tokens:
        raise UserError(
            f"Found no text in {', '.join(job.text)}. Give --text files or folders that hold text."
        )
    if not math.isfinite(totals.nats):
        raise SnugError("The model's loss is not finite. Try --dtype fp32, or check its weights.")
    found = {name: metric.of(totals) for name, metric in TEXT_METRICS.items()}
    sizes = (totals.tokens, totals.bytes, totals.documents, context)
    return Score(found["loss"], found["perplexity"], found["bpb"], *sizes, metrics=found)


def batch_tokens_for(loaded: LoadedModel, context: int) -> int:
    """Batching only gains speed, so it leaves most of the memory to long windows."""
    return memory.halved_to_fit(
        min(MOST_BATCH_TOKENS, micro_batch_tokens(loaded.hardware)),
        lambda tokens: memory.scoring_bytes(loaded, tokens, min(tokens, context)),
        memory.free_bytes(loaded) // 4,
    )


def _longest_window(loaded: LoadedModel, context: int, batch_tokens: int) -> int:
    """A batch that is nearly full can still get one more window."""
    return memory.halved_to_fit(
        context,
        lambda window: memory.scoring_bytes(loaded, batch_tokens + window, window),
        memory.free_bytes(loaded),
    )


def require_room(loaded: LoadedModel, lengths: list[int], batch_tokens: int) -> None:
    """By the windows that there are, since a long --context costs nothing on short documents."""
    longest, free = max(lengths), memory.free_bytes(loaded)
    needed = memory.scoring_bytes(loaded, sum(lengths), longest)
    if longest > ALWAYS_TRIED and needed > free:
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
    pieces: Iterable[Document], tokenizer: Tokenizer, context: int, totals: Totals
) -> Iterator[list[int]]:
    """Windows overlap by one token, so that every token of the text is predicted exactly once."""
    rest: list[int] = []
    for text, continues in pieces:
        if not continues:
            if len(rest) > 1:
                yield rest
            rest = [tokenizer.start_id]
            totals.documents += 1
        totals.bytes += len(text.encode())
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


def _passes(loaded: LoadedModel, examples: list[Example], context: int) -> list[MicroBatch]:
    rows = math.ceil(sum(len(example.tokens) - 1 for example in examples) / context)
    return split_batch(examples, PassLimits.of(loaded.network, rows, context), Group(), loaded.device)


@torch.inference_mode()
def summed_loss(loaded: LoadedModel, examples: list[Example], context: int) -> float:
    return sum(float(Objective().loss(loaded.network, part)) for part in _passes(loaded, examples, context))


@torch.inference_mode()
def each_loss(loaded: LoadedModel, examples: list[Example], context: int) -> list[float]:
    """Summed over each example's targets."""
    found: dict[int, float] = {}
    for part in _passes(loaded, examples, context):
        sums = part.sums(-part.log_probs(loaded.network)).tolist()
        found.update(zip(map(id, part.examples), sums, strict=True))
    return [found[id(example)] for example in examples]
