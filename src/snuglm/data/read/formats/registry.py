"""The table of file formats. A file that matches no line is an archive, or else text, JSON or CSV."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from snuglm.data.read.formats.base import Record, Unwanted
from snuglm.data.read.formats.excel import read_excel
from snuglm.data.read.formats.parquet import read_arrow, read_parquet
from snuglm.data.read.open_file import OpenFile

Reader = Callable[[OpenFile], Iterator[Record]]


@dataclass(frozen=True)
class Format:
    """A file is of this format by its first bytes, its extension, or a member if it is a zip file inside."""

    read: Reader
    signature: bytes = b""
    suffixes: tuple[str, ...] = ()
    zip_member: str = ""

    def matches(self, file: OpenFile) -> bool:
        if file.suffix in self.suffixes or (
            self.signature and re.match(self.signature, file.head, re.DOTALL)
        ):
            return True
        return bool(self.zip_member and file.zip and self.zip_member in file.zip.namelist())


def _skip(advice: str) -> Reader:
    def read(file: OpenFile) -> Iterator[Record]:
        raise Unwanted(advice)

    return read


_OFFICE = _skip("a Word or other office file; save it as plain text, or convert it with `pandoc -t plain`")
_SHEET = _skip("an older or OpenDocument spreadsheet; save it as .xlsx or .csv")
# The first match counts.
FORMATS = [
    Format(_skip("a PDF file; convert it to text first, as with `pdftotext`"), rb"\s*%PDF-", ("pdf",)),
    Format(_SHEET, suffixes=("xlsb", "ods", "numbers")),
    Format(_OFFICE, rb"\{\\rtf", ("docx", "odt", "pptx", "odp", "epub", "pages"), "word/document.xml"),
    Format(_skip("an older Word or Excel file; save it as plain text, .csv or .xlsx"), rb"\xd0\xcf\x11\xe0"),
    Format(_skip("a 7z or RAR archive; unpack it first"), rb"7z\xbc\xaf|Rar!\x1a"),
    Format(_skip("a Git LFS pointer, not the file; run `git lfs pull`"), rb"version https://git-lfs\."),
    Format(read_excel, zip_member="xl/workbook.xml"),
    Format(read_parquet, rb"PAR1[\x00-\x1f]"),
    Format(read_arrow, rb"ARROW1\0\0|\xff{4}..\0\0"),
]
