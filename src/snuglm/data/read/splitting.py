"""Cuts long documents into pieces, so that nothing downstream holds a whole one."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

PIECE_CHARS = 2**15

# Places where the split pattern ends a token whatever follows, so a cut there changes no id. Best first:
# the first two hold for GPT-2's pattern too.
_SEAMS = [
    re.compile(pattern)
    for pattern in (r"\n(?<=\S\n)(?=\S)", r"\S(?= )", r"\n(?=\S)", r"[^\W_](?=[\s!-/:-@。、，])", r"[0-9]")
]


class Document(NamedTuple):
    """A document, or a piece of a long one."""

    text: str
    continues: bool = False


def split_document(chunks: Iterable[str], size: int = PIECE_CHARS) -> Iterator[Document]:
    """One document as pieces of `size` to twice `size` characters, and a last one that may be shorter.

    The cuts depend on the text alone, not on the chunks it arrives in. A blank document gives nothing.
    """
    text, continues = "", False
    for chunk in chunks:
        text, start = text + chunk, 0
        while len(text) - start > 2 * size:
            end = _seam(text, start + size - 1, start + 2 * size)
            yield Document(text[start:end], continues)
            start, continues = end, True
        text = text[start:]
    if text and (continues or not text.isspace()):
        yield Document(text, continues)


def _seam(text: str, earliest: int, latest: int) -> int:
    for seam in _SEAMS:
        if match := seam.search(text, earliest, latest):
            return match.end()
    return latest
