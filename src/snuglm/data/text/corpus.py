"""Reads the training and validation sources into spools."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from snuglm.config.reading import Preparing
from snuglm.core.errors import UserError
from snuglm.core.events import Notice, Progress, Reporter
from snuglm.core.units import format_size
from snuglm.data.read.filters import OWN_OUTPUT
from snuglm.data.read.log import ReadLog
from snuglm.data.read.readers import read_documents
from snuglm.data.read.splitting import Document
from snuglm.data.text.earlier_holdout import EarlierHoldout
from snuglm.data.text.spool import Spool, hash_of

BYTES_BETWEEN_REPORTS = 2**21


@dataclass(frozen=True)
class Corpus:
    train: Spool
    val: Spool | None
    log: ReadLog
    document_formats: bool


def read_corpus(
    sources: Sequence[str],
    options: Preparing,
    out: Path,
    scratch: Path | None,
    report: Reporter,
    document_formats: bool = True,
    held: EarlierHoldout | None = None,
) -> Corpus:
    """Read everything once. With no scratch folder the text is only hashed."""
    log = ReadLog(report)
    avoid = {out: OWN_OUTPUT}
    read = functools.partial(read_documents, log=log, document_formats=document_formats)
    val = None
    if options.val:
        documents = read(options.val, options.reading, report, avoid=avoid)
        val = Spool.fill(documents, scratch and scratch / "val")
        _need_text(val, f"--val {' '.join(options.val)}", log)
        avoid |= {Path(source): "validation text" for source in options.val}
    documents = read(sources, options.reading, report, avoid=avoid)
    if val is not None:
        documents = _without(documents, set(val.hashes.tolist()), report)
    elif held is not None:
        documents = held.without(documents)
    limit = None if options.max_mb is None else max(1, round(options.max_mb * 1e6))
    train = Spool.fill(_up_to_limit(documents, limit, log), scratch and scratch / "train")
    log.finish()
    label = ", ".join(sources) or "the standard library"
    _need_text(train, f"{label} besides --val" if val else label, log)
    return Corpus(train, val, log, document_formats)


def _need_text(spool: Spool, label: str, log: ReadLog) -> None:
    if not spool.documents:
        skipped = "".join(f"\n  skipped {line}" for line in log.summary()[:5])
        raise UserError(f"Found no text in {label}. Give files or folders that hold text.{skipped}")


def _without(documents: Iterable[Document], hashes: set[int], report: Reporter) -> Iterator[Document]:
    dropped, after_gap = 0, False
    for text, continues in documents:
        if hash_of(text.encode()) in hashes:
            if not (continues and after_gap):
                dropped += 1
            after_gap = True
        else:
            yield Document(text, continues and not after_gap)
            after_gap = False
    if dropped:
        report(Notice(f"Documents left out of training because they are also in --val: {dropped:,}."))


def _up_to_limit(documents: Iterable[Document], limit: int | None, log: ReadLog) -> Iterator[Document]:
    """Report progress, and stop at the limit."""
    total = reported = 0
    for document in documents:
        raw = document.text.encode()
        if limit is not None and total + len(raw) > limit:
            if rest := raw[: limit - total].decode(errors="ignore"):
                yield Document(rest, document.continues)
            log.report(Notice(f"Stopped reading at {limit / 1e6:g} MB of text, as --max-mb asks."))
            total = limit
            break
        total += len(raw)
        yield document
        if total - reported >= BYTES_BETWEEN_REPORTS:
            reported = total
            share = max(log.passed_bytes / (log.stored_bytes or 1), total / limit if limit else 0)
            log.report(Progress("Reading", min(share, 0.99) or None, format_size(total)))
    if reported:
        log.report(Progress("Reading", 1, format_size(total)))
