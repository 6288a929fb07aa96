"""The main text of a saved web page, without the menus around it."""

import email
import logging
import re
import warnings
from collections.abc import Iterator
from typing import Any

from snuglm.data.read.files import CODE_SUFFIXES
from snuglm.data.read.formats.base import Unwanted, document_library
from snuglm.data.read.formats.markup import decode_part, drop, parse_html, plain_text, text_blocks
from snuglm.data.read.open_file import OpenFile

# On less text than this trafilatura finds nothing, or gives every inline element a line of its own.
SHORT_PAGE_CHARS = 600
SENTENCE_LETTERS = 40
_LOOK_AHEAD = 10_000
_OPENING = re.compile(r"\s*(<\?xml[^>]*>\s*)?(<!--[^>]*>\s*)?<(!doctype\s+html|html[\s>])", re.IGNORECASE)
_SAVED_BY_BROWSER = re.compile(r"<!--\s*(saved from url=|Page saved with SingleFile)")
_MENU_NAMES = ("nav", "navbar", "navigation", "menu", "sidebar", "footer", "breadcrumb", "breadcrumbs")
_OUTSIDE_ARTICLE = "[not(ancestor::article | ancestor::main | .//article | .//main | .//h1)]"
_MENUS = " | ".join(
    [
        "//nav | //noscript | //button | //select | //a[@class='headerlink']",
        "//*[@role='navigation' or @role='contentinfo' or @role='search']",
        f"//*[self::header or self::footer or self::aside[not(contains(@class, 'note'))]]{_OUTSIDE_ARTICLE}",
        *(f"//body//*[@id='{name}' or @class='{name}']{_OUTSIDE_ARTICLE}" for name in _MENU_NAMES),
    ]
)
logging.getLogger("trafilatura").addHandler(logging.NullHandler())


def is_web_page(file: OpenFile) -> bool:
    """Among source code, HTML is code too, unless a browser has marked it as saved."""
    if file.source.in_program:
        return file.suffix in ("html", "htm") and bool(_SAVED_BY_BROWSER.search(file.start[:1024]))
    if file.suffix in ("html", "htm", "xhtml"):
        return True
    return file.suffix not in CODE_SUFFIXES and bool(_OPENING.match(file.start))


def read_html(file: OpenFile) -> Iterator[str]:
    yield _main_text(file.whole_text(), file)


def read_mhtml(file: OpenFile) -> Iterator[str]:
    """A page and what it loads, packed as an email. The page comes first."""
    message = email.message_from_bytes(file.whole_bytes())
    parts: list[Any] = [part for part in message.walk() if not part.is_multipart()]
    pages = [part for part in parts if part.get_content_type() == "text/html"]
    if not pages or any(
        isinstance(flaw, email.errors.CloseBoundaryNotFoundDefect) for flaw in message.defects
    ):
        raise ValueError("it ends early or holds no page")
    if len(parts) > 1:
        file.leave_out("attachments", "the images, styles and frames saved with a page")
    content, encoding = pages[0].get_payload(decode=True), pages[0].get_content_charset()
    # Word and Internet Explorer call UTF-16 "unicode", and mark it.
    encoding = file.reading.encoding or (None if encoding == "unicode" else encoding)
    yield _main_text(decode_part(content, file.name, encoding, file), file)


def _main_text(markup: str, file: OpenFile) -> str:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They concern its downloader, which is not used.
        trafilatura = document_library("trafilatura", file.name)
    tree = parse_html(markup, "in part", file)
    everything = plain_text(tree)
    drop(tree, _MENUS)
    text = plain_text(tree)
    if len(text) >= SHORT_PAGE_CHARS:
        text = _main_blocks(tree, trafilatura) or text
    if not text:
        raise Unwanted("a web page with no main text; if a script draws it, save it as .mhtml", warn=True)
    kept, whole = len(_letters(text)), len(_letters(everything))
    if kept < whole / 2 and whole - kept > SHORT_PAGE_CHARS:
        file.leave_out(
            "in part", "over half of a page, taken for menus (--no-records reads the HTML)", warn=True
        )
    elif kept < whole:
        file.leave_out("in part", "menus and other text around a page's main text")
    return text


def _main_blocks(tree: Any, trafilatura: Any) -> str:
    """The blocks that trafilatura chooses, and the headings, sentences and code that it drops among them."""
    blocks = text_blocks(tree)
    letters = list(map(_letters, blocks))
    titles, headings, code = (
        {_letters(element.text_content()) for element in tree.xpath(xpath)}
        for xpath in ("//h1", "//h1 | //h2 | //h3 | //h4 | //h5 | //h6", "//pre")
    )
    # It takes a sentence with long links for a menu.
    for link in tree.xpath("//p[text()[normalize-space(translate(., '|·•»/', ''))]]//a"):
        link.drop_tag()
    extracted = trafilatura.extract(tree, favor_recall=True) or ""
    chosen = _found_in(extracted, letters)
    first, last = min(chosen, default=0), max(chosen, default=0)
    kept = []
    for at, block in enumerate(letters):
        is_title = at < last and len(titles) == 1 and block in titles
        heads_text = block in headings and bool(chosen & {at + 1, at + 2})
        is_content = not 0 < len(block) < SENTENCE_LETTERS or block in code or block in headings
        if at in chosen or is_title or heads_text or (first < at < last and is_content):
            kept.append(blocks[at])
    text = "\n".join(kept)
    # Where the two disagree on what a block is, its own text is the more complete.
    return text if chosen and len(_letters(text)) >= 0.95 * len(_letters(extracted)) else extracted


def _found_in(extracted: str, blocks: list[str]) -> set[int]:
    """A short block, such as "Home", counts only as a line of its own or right after the last one found."""
    lines, everything = set(map(_letters, extracted.split("\n"))), _letters(extracted)
    found, end = set(), 0
    for at, block in enumerate(blocks):
        stands_alone = block in lines or len(block) >= SENTENCE_LETTERS
        reach = _LOOK_AHEAD if stands_alone else 0
        if block and (start := everything.find(block, end, end + reach + len(block))) >= 0:
            found.add(at)
            end = start + len(block)
        elif block and block in lines:
            found.add(at)
    return found


def _letters(text: str) -> str:
    return re.sub(r"\W", "", text)
