"""The text of an EPUB book, with its chapters in the order of the spine."""

import posixpath
import urllib.parse
import zipfile
from collections.abc import Iterator
from xml.etree import ElementTree

from snuglm.data.read.formats.base import RECORD_CHARS, Unreadable, Unwanted, too_large
from snuglm.data.read.formats.markup import decode_part, parse_html, plain_text
from snuglm.data.read.open_file import OpenFile

_CONTAINER = "META-INF/container.xml"
_ENCRYPTION = "META-INF/encryption.xml"


def is_epub(file: OpenFile) -> bool:
    """Other formats have the same container, but no package file."""
    if file.suffix == "epub":
        return True
    names = file.zip.namelist() if file.zip else []
    return _CONTAINER in names and any(name.endswith(".opf") for name in names)


def read_epub(file: OpenFile) -> Iterator[str]:
    if (book := file.zip) is None:
        raise zipfile.BadZipFile("it is not a zip file")
    package_path = _xml(book, _CONTAINER).findall(".//{*}rootfile")[0].attrib["full-path"]
    package, folder = _xml(book, package_path), posixpath.dirname(package_path)
    items = {item.get("id"): item for item in package.findall("{*}manifest/{*}item")}
    spine = dict.fromkeys(entry.get("idref") for entry in package.findall("{*}spine/{*}itemref"))
    locked, chapters = _encrypted_paths(book), []
    for key in [*spine, *(key for key in items if key not in spine)]:
        item = items[key]
        path = _path(folder, item.attrib["href"])
        is_page = "html" in item.get("media-type", "html")
        if key not in spine:
            if is_page:
                file.leave_out(path, "a page outside a book's reading order")
        elif path in locked:
            reason = "locked by DRM"
            raise Unreadable(f"{file.name} is {reason}. Use a copy that is sold without it.", reason)
        elif not is_page:
            file.leave_out(path, "an image in a document")
        elif "nav" in item.get("properties", "").split():
            file.leave_out(path, "a book's table of contents")
        else:
            chapters.append(_chapter(book, path, file))
    if not any(chapters):
        raise Unwanted("a book with no text, such as a scan or a comic; run OCR on it", warn=True)
    yield "\n\n".join(filter(None, chapters))


def _chapter(book: zipfile.ZipFile, path: str, file: OpenFile) -> str:
    if book.getinfo(path).file_size > RECORD_CHARS:
        raise too_large(f"{file.name}/{path}")
    markup = decode_part(book.read(path), f"{file.name}/{path}", None, file)
    return plain_text(parse_html(markup, path, file))


def _encrypted_paths(book: zipfile.ZipFile) -> set[str]:
    """Books without DRM list their fonts here."""
    if _ENCRYPTION not in book.namelist():
        return set()
    return {
        _path("", entry.get("URI", "")) for entry in _xml(book, _ENCRYPTION).findall(".//{*}CipherReference")
    }


def _path(folder: str, link: str) -> str:
    return posixpath.normpath(posixpath.join(folder, urllib.parse.unquote(link.partition("#")[0])))


def _xml(book: zipfile.ZipFile, path: str) -> ElementTree.Element:
    return ElementTree.fromstring(book.read(path).lstrip())
