"""Tokenizes conversations once. An entry's name is a hash of everything that decides its content."""

import contextlib
import functools
import hashlib
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import IO

from filelock import FileLock

from snuglm.core.cache import cache_folder
from snuglm.core.errors import SnugError, UserError
from snuglm.core.events import Event, Notice, Reporter
from snuglm.core.files import Damaged, remove, sha256_of, sha256_of_json, to_plain, written_aside
from snuglm.data.chat.encoding import Encoder, Encoding
from snuglm.data.chat.example_file import VERSION, ExampleFile, ExampleWriter, Manifest
from snuglm.data.chat.renderer import Renderer
from snuglm.data.read.files import SourceFile
from snuglm.data.read.log import ReadLog
from snuglm.data.read.sources import find_files

KIND, KEPT_DAYS = "conversations", 30


def open_examples(
    sources: Sequence[str], renderer: Renderer, encoding: Encoding, report: Reporter
) -> ExampleFile:
    def write(file: IO[bytes]) -> None:
        _write(file, sources, renderer, encoding, report)

    key = _key(sources, renderer, encoding)
    with contextlib.ExitStack() as held:
        if key is None or not _lock(held, key, report):
            return _unkept(write)
        path = cache_folder(KIND) / f"{key}.examples"
        if found := _reuse(path, report):
            return found
        _remove_unused(path.parent)
        with written_aside(path) as partial, partial.open("wb") as file:
            write(file)
            if _key(sources, renderer, encoding) != key:
                raise UserError(f"{', '.join(sources)} changed while it was read. Run the command again.")
        return ExampleFile(path.open("rb"))


def _lock(held: contextlib.ExitStack, key: str, report: Reporter) -> bool:
    """Of several processes that want the same entry, one makes it while the others wait."""
    folder = cache_folder(KIND)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # The tokens are the user's text.
        held.enter_context(FileLock(folder / f"{key}.lock"))
    except OSError as error:
        advice = "Set SNUG_CACHE to a folder that can be, or they are tokenized each time."
        report(Notice(f"Conversations cannot be kept in {folder}: {error.strerror}. {advice}", warning=True))
        return False
    return True


def _reuse(path: Path, report: Reporter) -> ExampleFile | None:
    try:
        found = ExampleFile(path.open("rb"))
    except OSError:
        return None
    except Damaged as fault:
        report(Notice(f"{fault} Preparing the conversations again.", warning=True))
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    for notice in found.manifest.notices:
        report(notice)
    return found


def _unkept(write: Callable[[IO[bytes]], None]) -> ExampleFile:
    with contextlib.ExitStack() as held:
        try:
            file = held.enter_context(tempfile.TemporaryFile())
            write(file)
        except OSError as error:
            raise SnugError(
                f"Could not write the examples to {tempfile.gettempdir()}: {error.strerror}. "
                "Free some space, or set TMPDIR to a folder that has it."
            ) from error
        held.pop_all()
    return ExampleFile(file)


def _write(
    file: IO[bytes], sources: Sequence[str], renderer: Renderer, encoding: Encoding, report: Reporter
) -> None:
    notices = []

    def remember(event: Event) -> None:
        if isinstance(event, Notice):
            notices.append(event)
        report(event)

    encoder, writer = Encoder(renderer, encoding, remember), ExampleWriter(file)
    for examples in encoder.conversations(sources):
        writer.add(examples)
    tally = encoder.tally
    writer.finish(Manifest(writer.examples, encoder.longest_uncut, tally.summary(), tally.refusal(), notices))


def _remove_unused(folder: Path) -> None:
    for path in folder.glob("*.examples"):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > KEPT_DAYS * 86400:
                remove(path)
                remove(path.with_suffix(".lock"))


def _key(sources: Sequence[str], renderer: Renderer, encoding: Encoding) -> str | None:
    """None if a source can be read only once, as a pipe can."""
    files = find_files(sources, encoding.reading, ReadLog())
    if any(file.version is None for file in files):
        return None
    tokenizer = renderer.tokenizer
    definition = hashlib.sha256(tokenizer.definition.encode()).hexdigest()
    listing = [(file.name, file.among, _content_hash(file)) for file in files]
    return sha256_of_json(
        [
            VERSION,
            _code_hash(),
            list(sources),
            listing,
            to_plain(encoding),
            definition,
            tokenizer.roles,
            renderer.sources,
        ]
    )


def _content_hash(file: SourceFile) -> str:
    """The Hub names a file's content. A local file's time can stay the same when its content does not."""
    if isinstance(file.version, str):
        return file.version
    with file.explain_errors(file.name), file.open() as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()  # type: ignore[call-overload]


@functools.cache
def _code_hash() -> str:
    """Any change to reading or rendering can change the tokens, so none has to remember to say so."""
    code = [sha256_of(path) for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    return sha256_of_json([code, [version(name) for name in ("tokenizers", "jinja2", "chardet")]])
