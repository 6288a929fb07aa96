"""The text of a Word file in reading order, with its tables, text boxes and footnotes."""

from collections.abc import Iterator
from typing import Any

from snuglm.data.read.formats.base import Unreadable, Unwanted, document_library
from snuglm.data.read.open_file import OpenFile

_CHARACTERS = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
_LEFT_OUT = {
    "blip": "an image in a document",
    "imagedata": "an image in a document",
    "chart": "a chart or embedded file in a Word file",
    "relIds": "a chart or embedded file in a Word file",
    "object": "a chart or embedded file in a Word file",
    "altChunk": "a chart or embedded file in a Word file",
    "sym": "a character of a symbol font",
    "del": "text deleted in tracked changes",
    "rt": "a pronunciation guide",
}
# Formatting, the old place of moved text, and the copy of a text box that is kept for older programs.
_NOT_TEXT = {"pPr", "rPr", "moveFrom", "Fallback"}
_PARTS_LEFT_OUT = {"comments": "comments", "header": "page headers", "footer": "page footers"}


def read_word(file: OpenFile) -> Iterator[str]:
    if file.head.startswith(b"\xd0\xcf\x11\xe0"):
        reason = "needs a password, or is an older Word file"
        raise Unreadable(f"{file.name} {reason}. Save it as .docx without a password.", reason)
    # `docx.Document` refuses templates and files with macros, and its `text` misses tracked insertions.
    package = document_library("docx.opc.package", file.name).OpcPackage.open(file.buffered())
    parse = document_library("docx.oxml", file.name).parse_xml
    [body] = _related(package, "officeDocument")
    parts = [body, *_related(body, "footnotes"), *_related(body, "endnotes")]
    text = "".join(_text_of(parse(part.blob), file) for part in parts).strip("\n")
    if not text.strip() and _related(body, "image"):
        raise Unwanted("a Word file with images and no text, such as a scan; run OCR on it", warn=True)
    for kind, name in _PARTS_LEFT_OUT.items():
        if any(_text_of(parse(part.blob), file).strip() for part in _related(body, kind)):
            file.leave_out(name, f"the {name} of a Word file")
    yield text


def _related(part: Any, kind: str) -> list[Any]:
    links = part.rels.values()
    return [link.target_part for link in links if link.reltype.endswith(f"/{kind}") and not link.is_external]


def _text_of(element: Any, file: OpenFile) -> str:
    """A line for each paragraph and for each row of a table."""
    tag = str(element.tag).rpartition("}")[2]
    if tag == "t":
        return element.text or ""
    if tag == "symEx":  # An emoji.
        return "".join(chr(int(code, 16)) for name, code in element.attrib.items() if name.endswith("}char"))
    if tag in _CHARACTERS:
        return _CHARACTERS[tag]
    if tag in _LEFT_OUT:
        file.leave_out("in part", _LEFT_OUT[tag])
    if tag in _LEFT_OUT or tag in _NOT_TEXT:
        return ""
    inner = "".join(_text_of(child, file) for child in element)
    if tag == "tc":
        return inner.strip().replace("\n", " ") + " | "
    if tag == "tr":
        return f"| {inner.rstrip()}\n" if inner.strip(" |") else ""
    if tag == "p":
        return inner.strip("\n") + "\n" if inner.strip() else ""
    if tag in ("footnote", "endnote"):
        return inner.lstrip()
    return "\n" + inner if tag == "txbxContent" else inner
