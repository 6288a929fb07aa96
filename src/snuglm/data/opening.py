"""Opens files, through any compression and archives, and skips or refuses those that cannot be read."""

import contextlib
import functools
import itertools
import re
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any, Generic, TypeVar

from snuglm.config.errors import UserError
from snuglm.config.reading import Reading
from snuglm.data.formats import archives
from snuglm.data.formats.base import CONTAINER_DEPTH, Record, Unreadable, Unwanted, unpacking
from snuglm.data.formats.columns import KNOWN_NAMES, asked_names
from snuglm.data.formats.compression import compression_of, decompress
from snuglm.data.formats.decoding import decode
from snuglm.data.formats.parquet import arrow_records, parquet_records
from snuglm.data.formats.streams import Stored, Stream, chunks_of, temporary_copy
from snuglm.data.formats.workbook import workbook_records
from snuglm.data.screen import SECRET, Screen, is_private_key
from snuglm.data.tally import Tally
from snuglm.data.trees import Found, suffix_of

T = TypeVar("T")

PDF = "a PDF file; convert it to text first, as with `pdftotext`"
WORD = "a Word or other office file; save it as plain text, or convert it with `pandoc -t plain`"
SPREADSHEET = "an older or OpenDocument spreadsheet; save it as .xlsx or .csv"
_UNSUPPORTED = {
    re.compile(rb"\s*%PDF-"): PDF,
    re.compile(rb"\{\\rtf|\xd0\xcf\x11\xe0"): WORD,
    re.compile(rb"7z\xbc\xaf|Rar!\x1a"): "a 7z or RAR archive; unpack it first",
    re.compile(rb"version https://git-lfs\."): "a Git LFS pointer, not the file; run `git lfs pull`",
}
_BY_SUFFIX = (
    {"pdf": PDF}
    | dict.fromkeys(("docx", "odt", "pptx", "odp", "epub", "pages"), WORD)
    | dict.fromkeys(("xls", "xlsb", "ods", "numbers"), SPREADSHEET)
)
_INDEXED = re.compile(
    rb"(?P<zip>PK\x03\x04|PK\x05\x06)|(?P<parquet>PAR1[\x00-\x1f])|(?P<arrow>ARROW1\0\0|\xff{4}..\0\0)",
    re.DOTALL,
)


@dataclass(frozen=True)
class TextFile:
    """`chunks` give all of the text, of which `head` is the start, or the `whole`."""

    head: str
    whole: bool
    chunks: Iterator[str]


Content = TextFile | Iterator[Record]


class Opener(Generic[T]):
    """Yields what `read` makes of each file's content. If `strict`, only a folder's extras are skipped."""

    def __init__(
        self, read: Callable[[Found, Content], Iterator[T]], reading: Reading, tally: Tally, strict: bool
    ) -> None:
        self.read, self.reading, self.tally, self.strict = read, reading, tally, strict
        self.screen = Screen.of(reading)

    def all(self, files: list[Found]) -> Iterator[T]:
        self.tally.stored_bytes, self.tally.passed_bytes = sum(file.size for file in files), 0
        for file in files:
            passed = self.tally.passed_bytes + file.size
            yield from self._or_skipped(file, self._stored(file))
            self.tally.passed_bytes = passed

    def _or_skipped(self, file: Found, items: Iterator[T]) -> Iterator[T]:
        named, started = file.among == "named", False
        try:
            for item in items:
                started = True
                yield item
        except Unwanted as error:
            if named and self.strict:
                raise UserError(f"{file.name} cannot be used: {error}.") from error
            self.tally.skip(file.name, str(error), warn=named)
        except Unreadable as error:
            # Part of a file cannot be taken back, and would pass for the whole.
            if named or started or self.strict:
                raise
            self.tally.skip(file.name, error.reason, warn=True)
        except UserError as error:
            if named or "--exclude" in str(error):
                raise
            raise UserError(f"{error} Or leave the file out with --exclude.") from error

    def _stored(self, file: Found) -> Iterator[T]:
        with Stored(file, self.tally) as stored:
            yield from self._content(file, stored, stored, 0)

    def _member(self, file: Found, stored: Stored, depth: int) -> Iterator[T]:
        with unpacking(file.name, "archived"):
            source = file.open()
        yield from self._content(file, source, stored, depth)

    def _content(self, file: Found, source: Any, stored: Stored, depth: int) -> Iterator[T]:
        stream, inner = _decompressed(file.name, source, stored, depth)
        on_disk = source is stored and stored.seekable()
        if reason := _unsupported(file.name, stream.head):
            raise Unwanted(reason)
        with contextlib.ExitStack() as stack:
            if indexed := _INDEXED.match(stream.head):
                copy = not on_disk or inner > depth
                source = stack.enter_context(temporary_copy(stream, file.name)) if copy else source
                source.seek(0)
                yield from self._indexed(file, str(indexed.lastgroup), source, stored, inner + 1)
            elif archives.is_tar(stream.head):
                source = source if on_disk else stack.enter_context(temporary_copy(stream, file.name))

                def restart() -> Stream:
                    stored.rewind() if on_disk else source.seek(0)
                    return _decompressed(file.name, source, stored, 0)[0]

                for member in archives.tar_members(restart, file, self.screen, self.tally):
                    yield from self._or_skipped(member, self._member(member, stored, inner + 1))
            else:
                yield from self.read(file, self._text(file, stream))

    def _indexed(self, file: Found, kind: str, source: IO[bytes], stored: Stored, depth: int) -> Iterator[T]:
        if kind != "zip":
            reader = parquet_records if kind == "parquet" else arrow_records
            yield from self.read(file, reader(source, file.name, functools.partial(stored.expanded, depth)))
            return
        with unpacking(file.name, "zip"):
            archive = zipfile.ZipFile(source)
        names = archive.namelist()
        if "word/document.xml" in names:
            raise Unwanted(WORD)
        workbook = "xl/workbook.xml" in names
        if not workbook and file.among != "named" and suffix_of(file.name) not in ("zip", ""):
            raise Unwanted("binary")  # Many programs' own formats are zip files inside.
        stored.allow(sum(entry.file_size for entry in archive.infolist()), stored.found.size or stored.taken)
        if workbook:
            known = KNOWN_NAMES | asked_names(self.reading.text_field)
            yield from self.read(file, workbook_records(source, file.name, known, self.tally))
        else:
            for member in archives.zip_members(archive, file, self.screen, self.tally):
                yield from self._or_skipped(member, self._member(member, stored, depth))

    def _text(self, file: Found, stream: Stream) -> TextFile:
        chunks = decode(stream.chunks, file.name, self.reading.encoding, self.tally)
        first = list(itertools.islice(chunks, 2))
        head = "".join(first)
        if is_private_key(head):
            raise Unwanted(SECRET)
        return TextFile(head, len(first) < 2, itertools.chain(first, chunks))


def _decompressed(name: str, source: Any, stored: Stored, depth: int) -> tuple[Stream, int]:
    """The bytes under every layer of compression, and how many layers deep they lie."""
    chunks = chunks_of(source, name, "archived")
    while depth <= CONTAINER_DEPTH:
        stream = Stream(_counted(chunks, stored, depth) if depth else chunks)
        if (kind := compression_of(stream.head)) is None:
            return stream, depth
        chunks, depth = decompress(stream, kind, name), depth + 1
    raise UserError(
        f"{name} lies under more than {CONTAINER_DEPTH} layers of archives and compression, which is the "
        "limit. Unpack it first, or leave it out with --exclude."
    )


def _counted(chunks: Iterator[bytes], stored: Stored, depth: int) -> Iterator[bytes]:
    for chunk in chunks:
        stored.expanded(depth, len(chunk))
        yield chunk


def _unsupported(name: str, head: bytes) -> str | None:
    by_content = next((reason for pattern, reason in _UNSUPPORTED.items() if pattern.match(head)), None)
    suffix = suffix_of(name)
    if suffix == "xls" and by_content is None:  # Many exports that are called .xls are CSV or xlsx.
        return None
    return _BY_SUFFIX.get(suffix, by_content)
