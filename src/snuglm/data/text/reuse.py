"""Decides whether a folder already holds what `prepare` was asked to make."""

import dataclasses
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

from snuglm.config.reading import Preparing
from snuglm.core.errors import ELSEWHERE, SnugError, UserError
from snuglm.core.events import Notice, Reporter
from snuglm.core.files import Damaged
from snuglm.data.read.sources import hash_of_content
from snuglm.data.text.agreement import suits
from snuglm.data.text.corpus import Corpus
from snuglm.data.text.manifest import Provenance
from snuglm.data.text.shards import MANIFEST, Dataset, damage_in
from snuglm.data.tokenizer.tokenizer import Tokenizer

# Hashing the sources is a second pass over them, and --max-mb may have spared the first.
MOST_HASHED_BYTES = 4 * 10**9
_REMEDY = "Choose another --out."


class OtherData(UserError):
    """A folder holds data from other sources or flags. A run may need it, so it is never replaced."""


def _other(cause: str) -> OtherData:
    return OtherData(cause).advising("prepare it in another folder", out=ELSEWHERE)


def lacks_manifest(out: Path) -> bool:
    """Whether it is prepared data of which the manifest is missing or damaged."""
    try:
        Dataset(out)
    except SnugError:
        return damage_in(out) is not None
    return False


def earlier_dataset(out: Path) -> Dataset | None:
    """The prepared data in a folder, or None if the place is free. Anything else there is refused."""
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        # The finished folder is renamed into place, which these two do not allow.
        if out.exists() and (out.samefile(".") or os.path.ismount(out)):
            raise UserError(
                f"{out} is the current folder or a mounted drive. Try --out {out / 'data'}."
            ).advising("use a folder in it", out=out / "data")
        return None
    if not (out / MANIFEST).is_file():
        raise UserError(f"{out} exists and is not prepared data. Give --out a new or empty folder.").advising(
            "use another", out=ELSEWHERE
        )
    try:
        return Dataset(out)
    except Damaged as error:
        raise UserError(
            f"{out} has a {MANIFEST} that is damaged or is not that of prepared data. {_REMEDY}"
        ) from error


def provenance_of(corpus: Corpus, options: Preparing, given: Tokenizer | None) -> Provenance:
    """It names no path or time, so it is the same on any machine."""
    return Provenance(
        text=corpus.train.digest,
        val=corpus.val.digest if corpus.val else None,
        max_mb=options.max_mb,
        tokenizer=_identity(given) if given else None,
        vocab_size=options.vocab_size,
        documents=corpus.train.documents + (corpus.val.documents if corpus.val else 0),
        document_formats=corpus.document_formats,
    )


def content_hash(sources: Sequence[str], options: Preparing, out: Path) -> str | None:
    groups = [sources, options.val] if options.val else [sources]
    hashes = [hash_of_content(group, options.reading, out, MOST_HASHED_BYTES) for group in groups]
    settings = (options.max_mb, dataclasses.astuple(options.reading))
    return None if None in hashes else hashlib.sha256(repr((hashes, settings)).encode()).hexdigest()


def check_sources(
    earlier: Dataset, corpus: Corpus, sources: Sequence[str], options: Preparing, report: Reporter
) -> None:
    """Refuse sound data unless it is from this text, or from these bytes as other libraries read them."""
    was, now = earlier.origin, provenance_of(corpus, options, None)
    same_text = (was.text, was.val) == (now.text, now.val)
    if not same_text and was.content and was.content == content_hash(sources, options, earlier.folder):
        cause = "from these files, but with other versions of the document libraries or without them"
    else:
        check_text(earlier, now)
        if was.document_formats or not corpus.log.document_files:
            return
        cause = (
            "before snuglm read PDF, Word, EPUB, web pages, notebooks and chat exports, so it lacks such "
            f"files or holds them raw ({corpus.log.document_files:,} here)"
        )
    text = f"{earlier.folder} was prepared {cause}. It is used as it is; another --out reads them afresh."
    report(Notice(text, warning=True))


def check_tokenizer(earlier: Dataset, options: Preparing, given: Tokenizer | None, report: Reporter) -> None:
    was_given, was_size = earlier.origin.tokenizer, earlier.origin.vocab_size
    if given is not None:
        if _identity(given) == was_given:
            return
        same_start = earlier.tokenizer.start_id in (given.start_id, given.as_written.start_id)
        if not (same_start and suits(earlier, given, report)):
            raise _other(f"{earlier.folder} was prepared with another tokenizer.")
    elif was_given:
        raise _other(f"{earlier.folder} was prepared with --tokenizer. Give that again.")
    elif options.vocab_size not in (was_size, earlier.vocab_size):
        size = was_size or earlier.vocab_size
        raise _other(f"{earlier.folder} was prepared with --vocab-size {size}.")


def check_text(earlier: Dataset, now: Provenance) -> None:
    was = earlier.origin
    if was.val != now.val:
        raise _other(f"{earlier.folder} was prepared with other validation text (--val).")
    if was.text == now.text:
        return
    if was.max_mb != now.max_mb:
        raise _other(f"{earlier.folder} was prepared with another --max-mb.")
    raise _other(
        f"{earlier.folder} holds different data: the text of the sources has changed "
        f"(documents then: {was.documents}, now: {now.documents})."
    )


def _identity(tokenizer: Tokenizer) -> str:
    return f"{tokenizer.fingerprint}:{tokenizer.start_id}"
