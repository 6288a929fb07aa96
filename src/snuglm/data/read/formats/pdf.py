"""The text of a PDF file, page by page."""

import logging
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from snuglm.data.read.formats.base import Excludable, Unreadable, Unwanted, document_library
from snuglm.data.read.open_file import OpenFile

# In thousandths of an em, for fonts without a space. With pypdf's own figure, XeTeX's words run together.
SPACE_WIDTH = 130
SCAN_ADVICE = "run OCR on it, as with `ocrmypdf`"
# What a font with no map to Unicode gives: control codes, private characters or the names of glyphs.
_UNMAPPED = re.compile(r"[\x00-\x08\x0e-\x1f\ue000-\uf8ff\ufffd]|(?:/(?:g|G|C|cid|uni|a)?\d+){4,}")
_CONTROL_CODES = re.compile(r"[\x00-\x08\x0e-\x1f]")
_LIGATURE = re.compile("[\ufb00-\ufb06]")
_BROKEN_WORD = re.compile(r"\b(\w+)-\n(\w+)")
# pypdf logs each flaw that it gets past, and Python would print those that nothing handles.
logging.getLogger("pypdf").addHandler(logging.NullHandler())


def read_pdf(file: OpenFile) -> Iterator[str]:
    pypdf = document_library("pypdf", file.name)
    try:
        pdf = pypdf.PdfReader(file.buffered())
        if pdf.is_encrypted and not pdf.decrypt(""):
            raise Unreadable(f"{file.name} needs a password. Save a copy without one.", "needs a password")
        pages = list(_page_texts(pdf, file))
    except pypdf.errors.DependencyError as error:
        reason = "encrypted; to open it, run: pip install cryptography"
        raise Unreadable(f"{file.name} is {reason}", reason) from error
    except pypdf.errors.LimitReachedError as error:
        raise Excludable(f"{file.name} is past a limit of the PDF reader ({error}). Split it.") from error
    if not any(pages):
        raise Unwanted(f"a PDF file with no readable text, such as a scan; {SCAN_ADVICE}", warn=True)
    for number, (page, text) in enumerate(zip(pdf.pages, pages, strict=True), start=1):
        _name_omissions(page, text, f"page {number}", file)
    if "/Names" in pdf.root_object and "/EmbeddedFiles" in pdf.root_object["/Names"]:
        file.leave_out("attachments", "files attached to a document")
    yield _mend_words("\n".join(filter(None, pages)))


def _page_texts(pdf: Any, file: OpenFile) -> Iterator[str | None]:
    """None stands for a page whose text would be garbled."""
    expanded = 0
    for page in pdf.pages:
        if (content := page.get_contents()) is not None:
            expanded += len(content.get_data())  # Any number of pages may draw one packed stream.
            file.check_expansion(expanded)
        text = page.extract_text(space_width=SPACE_WIDTH).strip()
        garbled = sum(map(len, _UNMAPPED.findall(text))) > len(text) / 4
        yield None if garbled else _CONTROL_CODES.sub("", text)


def _name_omissions(page: Any, text: str | None, where: str, file: OpenFile) -> None:
    has_images = _has_images(page, set())
    if text is None:
        file.leave_out(where, f"a page whose font does not name its letters; {SCAN_ADVICE}", warn=True)
    elif not text and has_images:
        file.leave_out(where, f"a page that is only an image, such as a scan; {SCAN_ADVICE}", warn=True)
    elif not text:
        file.leave_out(where, "a page with no text")
    elif has_images:
        file.leave_out(where, "an image in a document")
    for annotation in _entry(page, "/Annots") or ():
        if _entry(annotation.get_object(), "/Subtype") not in (None, "/Link", "/Popup"):
            file.leave_out(where, "a comment or form field in a PDF file")


def _has_images(drawing: Any, seen: set[int]) -> bool:
    """Whether a page or a form within it lists an image. `page.images` would parse the page again."""
    seen.add(id(drawing))
    for reference in (_entry(_entry(drawing, "/Resources"), "/XObject") or {}).values():
        item = reference.get_object()
        if _entry(item, "/Subtype") == "/Image" or (id(item) not in seen and _has_images(item, seen)):
            return True
    return False


def _entry(dictionary: Any, key: str) -> Any:
    """An entry with its reference followed. Any of them may be absent or null."""
    value = dictionary[key] if isinstance(dictionary, dict) and key in dictionary else None
    return value if isinstance(value, dict | list | str) else None


def _mend_words(text: str) -> str:
    """Undo typesetting. A hyphen that ends a line goes only if the text has the word whole elsewhere."""
    text = _LIGATURE.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text)
    words = set(re.findall(r"\w+", text.lower()))

    def mend(match: re.Match[str]) -> str:
        whole = match[1] + match[2]
        return whole if whole.isalpha() and whole.lower() in words else match[0]

    return _BROKEN_WORD.sub(mend, text)
