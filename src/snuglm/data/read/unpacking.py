"""Goes through files and the archives among them, and skips or refuses those that cannot be read."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from snuglm.config.reading import Reading
from snuglm.core.errors import UserError
from snuglm.data.read.files import SourceFile
from snuglm.data.read.formats.archives import is_tar, tar_members, zip_members
from snuglm.data.read.formats.base import Excludable, Malformed, Record, Unreadable, Unwanted, blame_file
from snuglm.data.read.formats.registry import DOCUMENT_FORMATS, FORMATS, DocumentFormat
from snuglm.data.read.formats.streams import CountedFile
from snuglm.data.read.log import ReadLog
from snuglm.data.read.open_file import OpenFile, TextFile

T = TypeVar("T")
Content = TextFile | Iterator[Record]


@dataclass
class Unpacker(Generic[T]):
    """Yields what `convert` makes of each file's content. If `strict`, only a folder's extras are skipped.

    The document formats are read only if there is a `convert_texts` for what they give.
    """

    convert: Callable[[SourceFile, Content], Iterator[T]]
    reading: Reading
    log: ReadLog
    strict: bool
    convert_texts: Callable[[Iterator[str]], Iterator[T]] | None = None

    def read(self, sources: list[SourceFile]) -> Iterator[T]:
        self.log.stored_bytes, self.log.passed_bytes = sum(source.size for source in sources), 0
        for source in sources:
            passed = self.log.passed_bytes + source.size
            yield from self._skip_or_refuse(source, self._read_stored(source))
            self.log.passed_bytes = passed

    def _skip_or_refuse(self, source: SourceFile, items: Iterator[T]) -> Iterator[T]:
        """Once a file has given something it cannot be skipped: the part would pass for the whole."""
        named, started = source.among == "named", False
        try:
            for item in items:
                started = True
                yield item
        except Unwanted as error:
            if started or (named and self.strict):
                kind = UserError if named else Excludable
                raise kind(f"{source.name} cannot be used: {error}.") from error
            self.log.skip(source.name, str(error), warn=named or error.warn)
        except Unreadable as error:
            if named or started or self.strict:
                raise
            self.log.skip(source.name, error.reason, warn=True)
        except UserError as error:
            if named or isinstance(error, Excludable):
                raise
            raise Excludable(str(error)) from error

    def _read_stored(self, source: SourceFile) -> Iterator[T]:
        with source.explain_errors(source.name):
            raw = source.open()
        counted = CountedFile(source, raw, self.log)
        with raw, OpenFile(source, counted, counted, 0, self.reading) as file:
            yield from self._read_open(file)

    def _read_member(self, member: SourceFile, archive: OpenFile) -> Iterator[T]:
        with blame_file(member.name, "archived"):
            raw = member.open()
        with OpenFile(member, raw, archive.outermost, archive.depth + 1, self.reading) as file:
            yield from self._read_open(file)

    def _read_open(self, file: OpenFile) -> Iterator[T]:
        if (document := self._document_format(file)) is not None:
            self.log.document_files += 1
            if self.convert_texts is not None:
                yield from self.convert_texts(_texts(document, file))
                return
        read = next((candidate.read for candidate in FORMATS if candidate.matches(file)), None)
        if file.zip:
            if read is None and file.source.among != "named" and file.suffix not in ("zip", ""):
                raise Unwanted("binary")  # Many programs' own formats are zip files inside.
            _check_zip_size(file)
        if read is not None:
            yield from self.convert(file.source, read(file))
        elif file.zip or is_tar(file.head):
            for member in zip_members(file) if file.zip else tar_members(file):
                yield from self._skip_or_refuse(member, self._read_member(member, file))
        else:
            yield from self.convert(file.source, file.text())

    def _document_format(self, file: OpenFile) -> DocumentFormat | None:
        found = next(
            (candidate for candidate in DOCUMENT_FORMATS if file.head and candidate.matches(file)), None
        )
        return None if found is None or found.is_overridden(self.reading) else found


def _texts(document: DocumentFormat, file: OpenFile) -> Iterator[str]:
    _check_zip_size(file)
    try:
        with blame_file(file.name, document.name):
            yield from document.read(file)
    except Malformed as error:
        raise Unreadable(str(error), f"a damaged {document.name} file") from error


def _check_zip_size(file: OpenFile) -> None:
    if file.zip:
        file.check_expansion(sum(entry.file_size for entry in file.zip.infolist()))
