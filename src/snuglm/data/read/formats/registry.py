"""The tables of file formats. A file that matches no line is an archive, or else text, JSON or CSV."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from snuglm.config.reading import Reading
from snuglm.data.read.formats.base import Record, Unwanted, normalize_key
from snuglm.data.read.formats.chats.chatgpt import is_chatgpt, read_chatgpt
from snuglm.data.read.formats.chats.claude import is_claude, read_claude
from snuglm.data.read.formats.chats.discord import is_discord, read_discord
from snuglm.data.read.formats.chats.messenger import is_messenger, read_messenger
from snuglm.data.read.formats.chats.slack import is_slack, read_slack
from snuglm.data.read.formats.chats.telegram import (
    is_telegram,
    is_telegram_html,
    read_telegram,
    read_telegram_html,
)
from snuglm.data.read.formats.chats.whatsapp import is_whatsapp, read_whatsapp
from snuglm.data.read.formats.epub import is_epub, read_epub
from snuglm.data.read.formats.excel import read_excel
from snuglm.data.read.formats.notebook import is_notebook, read_notebook
from snuglm.data.read.formats.parquet import read_arrow, read_parquet
from snuglm.data.read.formats.pdf import read_pdf
from snuglm.data.read.formats.web_page import is_web_page, read_html, read_mhtml
from snuglm.data.read.formats.word import read_word
from snuglm.data.read.open_file import OpenFile

T = TypeVar("T")
# Flags that name these ask for what a chat's reader gives anyway.
_MESSAGE_KEYS = {"text", "content", "contents", "messages", "chats.list"}


@dataclass(frozen=True)
class Format(Generic[T]):
    """A file is of this format by its first bytes, its extension, a member of it as a zip file, or a test."""

    read: Callable[[OpenFile], Iterator[T]]
    signature: bytes = b""
    suffixes: tuple[str, ...] = ()
    zip_member: str = ""
    test: Callable[[OpenFile], bool] | None = None

    def matches(self, file: OpenFile) -> bool:
        if file.suffix in self.suffixes or (
            self.signature and re.match(self.signature, file.head, re.DOTALL)
        ):
            return True
        if self.test is not None and self.test(file):
            return True
        return bool(self.zip_member and file.zip and self.zip_member in file.zip.namelist())


@dataclass(frozen=True)
class DocumentFormat(Format[str]):
    """A format whose reader gives texts. `stored_as` says which reading flags can ask for it as it stands."""

    name: str = "document"
    stored_as: Literal["binary", "text", "records"] = "binary"

    def is_overridden(self, reading: Reading) -> bool:
        if self.stored_as == "binary":
            return False
        asked = {normalize_key(name) for name in (reading.text_field, reading.json_key) if name}
        return reading.records is False or (self.stored_as == "records" and not asked <= _MESSAGE_KEYS)


def _skip(advice: str) -> Callable[[OpenFile], Iterator[Any]]:
    def read(file: OpenFile) -> Iterator[Record]:
        raise Unwanted(advice)

    return read


def _skip_companion(file: OpenFile) -> Iterator[str]:
    raise Unwanted(file.source.companion)


_OFFICE = _skip("an office file; for its text, save it as .docx or convert it with `pandoc -t plain`")
_SHEET = _skip("an older or OpenDocument spreadsheet; save it as .xlsx or .csv")
_LFS = Format(_skip("a Git LFS pointer, not the file; run `git lfs pull`"), rb"version https://git-lfs\.")
# The first match counts. Where running text is wanted, this table comes before the next.
DOCUMENT_FORMATS = [
    DocumentFormat(_LFS.read, _LFS.signature),
    DocumentFormat(read_pdf, rb"\s*%PDF-", ("pdf",), name="PDF"),
    DocumentFormat(read_word, suffixes=("docx",), zip_member="word/document.xml", name="Word"),
    DocumentFormat(read_epub, test=is_epub, name="EPUB"),
    DocumentFormat(read_notebook, test=is_notebook, name="notebook", stored_as="text"),
    DocumentFormat(read_telegram, test=is_telegram, name="Telegram", stored_as="records"),
    DocumentFormat(read_telegram_html, test=is_telegram_html, name="Telegram", stored_as="text"),
    DocumentFormat(read_whatsapp, test=is_whatsapp, name="WhatsApp", stored_as="text"),
    DocumentFormat(read_slack, test=is_slack, name="Slack", stored_as="records"),
    DocumentFormat(read_discord, test=is_discord, name="Discord", stored_as="records"),
    DocumentFormat(read_messenger, test=is_messenger, name="Messenger", stored_as="records"),
    DocumentFormat(read_chatgpt, test=is_chatgpt, name="ChatGPT", stored_as="records"),
    DocumentFormat(read_claude, test=is_claude, name="Claude", stored_as="records"),
    DocumentFormat(_skip_companion, test=lambda file: bool(file.source.companion), stored_as="records"),
    DocumentFormat(read_mhtml, rb"From: <Saved by ", ("mhtml", "mht"), name="MHTML", stored_as="text"),
    DocumentFormat(read_html, test=is_web_page, name="HTML", stored_as="text"),
]
FORMATS: list[Format[Record]] = [
    Format(_skip("a PDF file, which holds no records"), rb"\s*%PDF-", ("pdf",)),
    Format(_SHEET, suffixes=("xlsb", "ods", "numbers")),
    Format(_OFFICE, rb"\{\\rtf", ("docx", "odt", "pptx", "odp", "epub", "pages"), "word/document.xml"),
    Format(_skip("an older Word or Excel file; save it as .docx, .xlsx or .csv"), rb"\xd0\xcf\x11\xe0"),
    Format(_skip("a 7z or RAR archive; unpack it first"), rb"7z\xbc\xaf|Rar!\x1a"),
    _LFS,
    Format(read_excel, zip_member="xl/workbook.xml"),
    Format(read_parquet, rb"PAR1[\x00-\x1f]"),
    Format(read_arrow, rb"ARROW1\0\0|\xff{4}..\0\0"),
]
