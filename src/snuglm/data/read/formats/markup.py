"""HTML as a tree and as plain text, for web pages and the chapters of books."""

import re
from typing import Any

from snuglm.data.read.formats.base import document_library
from snuglm.data.read.formats.decoding import decode
from snuglm.data.read.open_file import OpenFile

_BLOCKS = frozenset(
    re.findall(
        r"\w+",
        "address article aside blockquote br caption dd details div dl dt figcaption figure footer form "
        "h1 h2 h3 h4 h5 h6 header hr li main nav ol p pre section summary table tr ul",
    )
)
_SPACES = re.compile(r"[ \t\n\r\f]+")
# XHTML may close any element at once, where HTML would take the rest of the file for a title or a script.
_SELF_CLOSED = re.compile(r"<(title|script|style|textarea|iframe)\b([^<>]*)/>", re.IGNORECASE)


def decode_part(content: bytes, name: str, encoding: str | None, file: OpenFile) -> str:
    return "".join(decode(iter([content]), name, encoding, file.log))


def parse_html(markup: str, where: str, file: OpenFile) -> Any:
    """A tree of what a browser would show, spaced as it would show it."""
    html = document_library("lxml.html", file.name)
    parser = html.HTMLParser(encoding="utf-8", remove_comments=True, remove_pis=True, huge_tree=True)
    markup = _SELF_CLOSED.sub(r"<\1\2></\1>", markup)
    # The parser drops what follows the end tags, which browsers show, and refuses a file with no element.
    markup = re.sub(r"(?i)</(body|html)\s*>|[\x00-\x08\x0b\x0e-\x1f]", "", markup) + "<br>"
    tree = html.document_fromstring(markup.encode(), parser)
    if fatal := parser.error_log.filter_from_fatals():
        raise ValueError(fatal[0].message)
    if tree.xpath("//img | //svg | //video | //audio | //iframe | //object | //embed"):
        file.leave_out(where, "images or other media in a page")
    if tree.xpath("//rt"):
        file.leave_out(where, "a pronunciation guide")
    drop(tree, "//title | //script | //style | //template | //svg | //iframe | //rt | //rp | //annotation")
    for text in tree.xpath("//text()[not(ancestor::pre)]"):
        spaced = _SPACES.sub(" ", text)
        if spaced != text and text.is_tail:
            text.getparent().tail = spaced
        elif spaced != text:
            text.getparent().text = spaced
    return tree


def drop(tree: Any, xpath: str) -> None:
    for element in tree.xpath(xpath):
        if element.getparent() is not None:
            element.drop_tree()


def plain_text(tree: Any) -> str:
    return "\n".join(text_blocks(tree))


def text_blocks(tree: Any) -> list[str]:
    """All of the text, as paragraphs, rows of tables and the like."""
    return [block.replace("\0", "\n") for block in _text_of(tree).split("\n") if block.strip()]


def _text_of(root: Any) -> str:
    """NUL stands for a line break within preformatted text, where empty lines count."""
    parts = ["\n"]
    pending: list[Any] = [root]  # Unclosed tags nest deeper than Python recurses.
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            if item.startswith("\n"):
                parts[-1] = parts[-1].rstrip(" ")
            if text := item.lstrip(" ") if parts[-1].endswith(("\n", " ")) else item:
                parts.append(text)
        elif item.tag == "pre":
            for line_break in item.iter("br"):
                line_break.text = "\n"
            parts.append("\n" + item.text_content().strip("\n").replace("\n", "\0") + "\n")
        elif item.tag == "tr" and not item.xpath(".//table | .//pre"):
            cells = [_text_of(cell).strip().replace("\n", " ") for cell in item]
            parts.append(f"\n| {' | '.join(cells)} |\n" if any(cells) else "\n")
        else:
            edge = "\n" if item.tag in _BLOCKS or item.tag == "td" else ""
            pending.append(edge)
            for child in reversed(item):
                pending += [child.tail or "", child]
            pending += [item.text or "", edge]
    return "".join(parts)
