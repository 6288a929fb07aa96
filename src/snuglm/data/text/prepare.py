"""From people's files to a tokenizer and token shards."""

import hashlib
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from snuglm.config.reading import SMALLEST_VOCABULARY, Preparing
from snuglm.core.errors import UserError
from snuglm.core.events import Notice, Progress, Reporter, silent
from snuglm.core.files import Damaged, clear_partials, remove, set_aside, written_aside
from snuglm.core.units import format_count, format_size
from snuglm.data.read.log import Skipped
from snuglm.data.read.sources import hash_of_listing, sources_available
from snuglm.data.read.splitting import Document
from snuglm.data.text import reuse
from snuglm.data.text.corpus import Corpus, read_corpus
from snuglm.data.text.earlier_holdout import EarlierHoldout
from snuglm.data.text.encoder import Encoder
from snuglm.data.text.holdout import hold_out, tokenizer_sample
from snuglm.data.text.manifest import ReadSummary
from snuglm.data.text.shards import Dataset, SplitWriter, token_dtype, write_manifest
from snuglm.data.text.spool import Spool
from snuglm.data.tokenizer.bpe import default_vocab_size, sample_bytes, train_tokenizer
from snuglm.data.tokenizer.tokenizer import Tokenizer

__all__ = ["PrepareResult", "prepare", "sources_available"]

# Hoffmann et al. 2022 find about 20 tokens per parameter best; Muennighoff et al. 2023 find that up to
# four passes over the same text are nearly as good as new text.
TOKENS_PER_PARAMETER = 20 / 4
# Above this much text, a rerun trusts the files' sizes and times and does not read them again.
TRUST_STAMP_BYTES = 100_000_000
_DEFAULTS = Preparing()


@dataclass(frozen=True)
class PrepareResult:
    """Documents, bytes and tokens count training and validation together."""

    path: Path
    documents: int
    bytes: int
    tokens: int
    val_tokens: int
    vocab_size: int
    fingerprint: str
    bytes_per_token: float
    supported_parameters: int
    reused: bool
    files: int
    duplicates: int
    skipped: list[Skipped]
    skipped_summary: list[str]


def prepare(
    sources: Sequence[str],
    out: Path,
    options: Preparing = _DEFAULTS,
    report: Reporter = silent,
    tokenizer: Tokenizer | None = None,
    max_vocab: int | None = None,
    holdout: Dataset | None = None,
) -> PrepareResult:
    """Prepare `sources` (none: the standard library) in `out`, or reuse what is there if it is the same.

    `tokenizer` is used instead of training one. `max_vocab` caps the automatic vocabulary size.
    The validation text of `holdout`, which has that tokenizer, is kept, and left out of the sources.
    """
    if tokenizer is not None and options.vocab_size not in (None, tokenizer.vocab_size):
        raise UserError(
            f"The given tokenizer has {tokenizer.vocab_size:,} tokens. Leave out --vocab-size or --tokenizer."
        )
    out = Path(out)
    stamp = _stamp(sources, options, out)
    unreadable = reuse.lacks_manifest(out)
    earlier = None if unreadable else reuse.earlier_dataset(out)
    held = EarlierHoldout(holdout) if holdout else None
    document_formats = earlier is None or earlier.origin.document_formats
    if earlier is not None:
        reuse.check_tokenizer(earlier, options, tokenizer, report)
        unchanged = stamp is not None and earlier.origin.stamp == stamp
        if _is_sound(earlier, report):
            summary = earlier.origin.reading
            if not unchanged or summary is None:
                corpus = read_corpus(sources, options, out, None, report, document_formats, held)
                reuse.check_sources(earlier, corpus, sources, options, report)
                summary = _summary_of(corpus)
            clear_partials(out.parent)
            report(Notice(f"{out} already holds this data."))
            return _result(earlier, summary, reused=True)

    with written_aside(out, folder=True) as folder:
        corpus = read_corpus(sources, options, out, folder / "spool", report, document_formats, held)
        made_from = reuse.provenance_of(corpus, options, tokenizer)
        if earlier is not None:
            reuse.check_text(earlier, made_from)
        if document_formats and corpus.log.document_files:
            made_from.content = reuse.content_hash(sources, options, out)
        if corpus.train.bytes > TRUST_STAMP_BYTES:
            made_from.stamp, made_from.reading = stamp, _summary_of(corpus)
        train, val, tokenizer = _write_shards(corpus, folder, options, report, tokenizer, max_vocab, held)
        remove(folder / "spool")
        write_manifest(train, val, tokenizer, made_from)
        if (made := Dataset(folder)).is_large:
            made.verify(report=report)
        if earlier is not None:
            _keep_other_files(earlier, folder)
        elif unreadable:
            text = (
                f"{out} had a damaged manifest, so it is prepared again. What it held is in {set_aside(out)}."
            )
            report(Notice(text, warning=True))
        elif (rival := reuse.earlier_dataset(out)) is not None:  # Another process got there first.
            reuse.check_tokenizer(rival, options, tokenizer, report)
            reuse.check_text(rival, made_from)
    return _result(Dataset.open(out), _summary_of(corpus), reused=False)


def _stamp(sources: Sequence[str], options: Preparing, out: Path) -> str | None:
    stamps = [hash_of_listing(sources, options.reading, out)]
    if options.val:
        stamps.append(hash_of_listing(options.val, options.reading, out))
    return None if None in stamps else hashlib.sha256(repr((stamps, options)).encode()).hexdigest()


def _is_sound(dataset: Dataset, report: Reporter) -> bool:
    try:
        dataset.verify(report=report)
    except Damaged:
        report(
            Notice(f"{dataset.folder} has a missing or damaged file, so it is prepared again.", warning=True)
        )
        return False
    return True


def _keep_other_files(damaged: Dataset, folder: Path) -> None:
    """A repair replaces the folder, but what the user added to it is theirs."""
    for path in damaged.folder.iterdir():
        if not (folder / path.name).exists():
            if path.is_dir():
                shutil.copytree(path, folder / path.name, symlinks=True)
            else:
                shutil.copy2(path, folder / path.name, follow_symlinks=False)


def _write_shards(
    corpus: Corpus,
    folder: Path,
    options: Preparing,
    report: Reporter,
    tokenizer: Tokenizer | None,
    max_vocab: int | None,
    earlier: EarlierHoldout | None,
) -> tuple[SplitWriter, SplitWriter, Tokenizer]:
    if corpus.val is None and earlier is None:
        spool, held = hold_out(corpus.train)
        val_text = spool.read(np.flatnonzero(held))
    else:
        spool, held = corpus.train, np.zeros(len(corpus.train.sizes), bool)
        val_text = corpus.val.read(range(len(corpus.val.sizes))) if corpus.val else iter(())
    if tokenizer is None:
        tokenizer = _new_tokenizer(spool, ~held, options.vocab_size, max_vocab, report)

    encoder = Encoder(tokenizer)
    train, val = (SplitWriter(folder, name, token_dtype(tokenizer.vocab_size)) for name in ("train", "val"))
    total = spool.bytes + (corpus.val.bytes if corpus.val else 0)

    def encode(documents: Iterable[Document], writer: SplitWriter) -> None:
        for batch, ids in encoder.stream(documents):
            writer.write(
                ids, sum(len(item.text.encode()) for item in batch), sum(not item.continues for item in batch)
            )
            share = min(1.0, (train.bytes + val.bytes) / total)
            report(Progress("Encoding", share, f"{format_count(train.tokens + val.tokens)} tokens"))

    encode(val_text, val)
    if earlier and corpus.val is None:
        for ids in earlier.tokens():
            val.write(ids, 0, 0)
        val.bytes, val.documents = earlier.dataset.val.bytes, earlier.dataset.val.documents
        total += val.bytes
    encode(spool.read(np.flatnonzero(~held), consume=True), train)
    return train, val, tokenizer


def _new_tokenizer(
    spool: Spool, allowed: np.ndarray, asked: int | None, cap: int | None, report: Reporter
) -> Tokenizer:
    size = asked or default_vocab_size(spool.bytes)
    why = "" if asked else f", to suit {format_size(spool.bytes)} of text (--vocab-size sets another)"
    if not asked and cap is not None and cap < size:
        size, why = max(cap, SMALLEST_VOCABULARY), ", to suit the time budget (--vocab-size sets another)"
    report(Notice(f"Training a tokenizer of {size:,} tokens{why}."))
    pieces = spool.read(tokenizer_sample(spool, allowed, sample_bytes(size)))
    tokenizer = train_tokenizer((piece.text for piece in pieces), size)
    if tokenizer.vocab_size < size:
        report(Notice(f"The text is too short or repetitive for more than {tokenizer.vocab_size:,} tokens."))
    return tokenizer


def _summary_of(corpus: Corpus) -> ReadSummary:
    duplicates = corpus.train.duplicates + (corpus.val.duplicates if corpus.val else 0)
    return ReadSummary(corpus.log.files, duplicates, corpus.log.skipped, corpus.log.summary())


def _result(data: Dataset, summary: ReadSummary, reused: bool) -> PrepareResult:
    text_bytes, tokens = data.train.bytes + data.val.bytes, data.train.tokens + data.val.tokens
    return PrepareResult(
        path=data.folder,
        documents=data.origin.documents,
        bytes=text_bytes,
        tokens=tokens,
        val_tokens=data.val.tokens,
        vocab_size=data.vocab_size,
        fingerprint=data.fingerprint,
        bytes_per_token=text_bytes / tokens,
        supported_parameters=int(data.train.tokens / TOKENS_PER_PARAMETER),
        reused=reused,
        **msgspec.structs.asdict(summary),
    )
