"""Turns bytes into text with `\\n` line ends, a chunk at a time."""

import codecs
import io
import itertools
import re
from collections.abc import Iterator

from snuglm.config.errors import UserError
from snuglm.data.formats.base import Unreadable, Unwanted
from snuglm.data.formats.guessing import declared_encoding, guess_code_page, is_binary, wide_encoding
from snuglm.data.tally import Tally

# UTF-32's mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


def _as_latin_1(error: UnicodeError) -> tuple[str, int]:
    """Windows reads the five bytes that its code page leaves out as Latin-1 does."""
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("latin-1"), error.end


codecs.register_error("snuglm-latin-1", _as_latin_1)


def check_encoding(encoding: str | None) -> None:
    try:
        if encoding is not None:
            "a".encode(encoding)
    except (LookupError, ValueError) as error:
        raise UserError(
            f"--encoding {encoding} is not known. Give a name such as utf-8, utf-16, cp1252, cp1251 or gbk."
        ) from error


def decode(chunks: Iterator[bytes], name: str, encoding: str | None, tally: Tally) -> Iterator[str]:
    """A byte-order mark settles the encoding, then `encoding`. Else it is UTF-8 until it proves not to be."""
    head = next(chunks, b"")
    mark = next((mark for mark in _MARKS if head.startswith(mark)), b"")
    encoding = _MARKS.get(mark, encoding)
    if encoding is None and (encoding := wide_encoding(head)):
        _report_guess(name, encoding, tally)
    if encoding is not None and codecs.lookup(encoding).name in ("utf-16", "utf-32"):
        encoding = wide_encoding(head) or f"{codecs.lookup(encoding).name}-le"
    if len(" ".encode(encoding or "utf-8").removeprefix(codecs.BOM_UTF8)) == 1 and is_binary(head[:8192]):
        raise Unwanted("binary")

    decoder, newlines = _decoder(encoding or "utf-8"), io.IncrementalNewlineDecoder(None, translate=True)
    line, plain = 1, True
    # Empty bytes mark the end.
    for chunk in itertools.chain(filter(None, [head[len(mark) :]]), chunks, [b""]):
        waiting = decoder.getstate()[0]
        try:
            text = decoder.decode(chunk, final=not chunk)
        except ValueError as error:
            if not chunk and (encoding or not plain):
                tally.notice("end within a character", f"{name} ends within a character.", warning=True)
                text = ""
            elif encoding is None and plain:
                rest = b"".join([waiting, chunk, *itertools.islice(chunks, 1)])
                encoding = _legacy_encoding(head, rest, name, line, error, tally)
                decoder = _decoder(encoding)
                try:
                    text = decoder.decode(rest, final=not chunk)
                except ValueError as second:
                    raise _undecodable(name, encoding, line, second) from second
            else:
                raise _undecodable(name, encoding or "utf-8", line, error) from error
        plain = plain and text.isascii()
        if text := newlines.decode(text, final=not chunk):
            line += text.count("\n")
            yield text


def _decoder(encoding: str) -> codecs.IncrementalDecoder:
    errors = "snuglm-latin-1" if codecs.lookup(encoding).name == "cp1252" else "strict"
    return codecs.getincrementaldecoder(encoding)(errors)


def _legacy_encoding(
    head: bytes, sample: bytes, name: str, line: int, error: ValueError, tally: Tally
) -> str:
    if declared := declared_encoding(head, sample):
        return declared
    as_utf8 = sample.decode(errors="replace")
    invalid = as_utf8.count("\ufffd")
    # A code page seldom spells UTF-8 by chance. Guessing one here would garble all that is sound.
    if len(re.findall(r"[^\x00-\x7f]", as_utf8)) >= 2 * invalid:
        raise _undecodable(name, "utf-8", line, error)
    encoding = guess_code_page(sample)
    _report_guess(name, encoding, tally)
    return encoding


def _report_guess(name: str, encoding: str, tally: Tally) -> None:
    shown = re.sub(r"^cp(125\d)$", r"Windows-\1 (cp\1)", encoding)
    tally.notice(
        "were read in a guessed encoding",
        f"{name} is not UTF-8; guessed the encoding {shown}. If that is wrong, give --encoding.",
    )


def _undecodable(name: str, encoding: str, line: int, error: ValueError) -> Unreadable:
    found = ""
    if isinstance(error, UnicodeDecodeError):
        line += error.object[: error.start].count(b"\n")
        found = f" (byte 0x{error.object[error.start]:02X})"
    return Unreadable(
        f"{name} line {line} is not valid {encoding.upper()}{found}. Give the right --encoding; "
        "if the file mixes encodings or is damaged, save it again as UTF-8.",
        f"not valid {encoding.upper()} (see --encoding)",
    )
