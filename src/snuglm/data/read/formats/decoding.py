"""Turns bytes into text with `\\n` line ends, a chunk at a time. chardet names the encoding."""

import codecs
import io
import itertools
from collections.abc import Iterator

from snuglm.core.errors import UserError
from snuglm.data.read.formats.base import Unreadable, Unwanted
from snuglm.data.read.log import ReadLog

# chardet's names for text that starts with a byte-order mark, which counts before --encoding.
_MARKED = ("utf-8-sig", "utf-16", "utf-32")


def check_encoding(encoding: str | None) -> None:
    try:
        "a".encode("utf-8" if encoding is None else encoding)
    except (LookupError, ValueError) as error:
        raise UserError(
            f"--encoding {encoding} is not known. Give a name such as utf-8, utf-16, cp1252, cp1251 or gbk."
        ) from error


def decode(chunks: Iterator[bytes], name: str, asked: str | None, log: ReadLog) -> Iterator[str]:
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    chunk, line = next(chunks, b""), 1
    # ASCII says nothing of the encoding, and the first accent may come gigabytes in. NULs may be UTF-16.
    if not asked and b"\0" not in chunk:
        while chunk and chunk.isascii():
            line += chunk.count(b"\n")
            yield newlines.decode(chunk.decode())
            chunk = next(chunks, b"")
    if chunk:
        sample = [chunk, *itertools.islice(chunks, 1)]
        encoding = _encoding_of(sample, name, asked, log)
        decoder = codecs.getincrementaldecoder(encoding)()
        for chunk in itertools.chain(sample, chunks):
            try:
                text = newlines.decode(decoder.decode(chunk))
            except UnicodeError as error:
                line += chunk[: getattr(error, "start", 0)].count(b"\n")
                raise Unreadable(
                    f"{name} line {line} is not valid {encoding.upper()}. Give the right --encoding; "
                    "if the file mixes encodings or is damaged, save it again as UTF-8.",
                    f"not valid {encoding.upper()} (see --encoding)",
                ) from error
            line += text.count("\n")
            yield text
        if decoder.getstate()[0]:
            log.notice("end within a character", f"{name} ends within a character.", warning=True)
    yield newlines.decode("", final=True)


def _encoding_of(chunks: list[bytes], name: str, asked: str | None, log: ReadLog) -> str:
    import chardet

    sample = b"".join(chunks)
    # A limit short of the sample tells chardet that the file goes on, perhaps within a character.
    limit = len(sample) - 1 if len(chunks) > 1 else len(sample)
    found = chardet.detect(sample, max_bytes=limit, prefer_superset=True, compat_names=False)["encoding"]
    if found is None and (not asked or b"\0" in sample):
        raise Unwanted("binary")
    if asked and found not in _MARKED:
        asked = codecs.lookup(asked).name
        if asked in ("utf-16", "utf-32"):  # These names leave the byte order open.
            return f"{asked}-be" if found == f"{asked}-be" else f"{asked}-le"
        return asked
    assert found is not None
    # chardet takes UTF-8 with one damaged byte for a code page, which would garble the rest.
    # As UTF-8 it is refused, with the line.
    if not found.startswith("utf") and _is_mostly_utf8(sample):
        return "utf-8"
    if found not in ("utf-8", *_MARKED):
        message = f"{name} is not UTF-8; guessed the encoding {found}. If that is wrong, give --encoding."
        log.notice("were read in a guessed encoding", message)
    return found


def _is_mostly_utf8(sample: bytes) -> bool:
    text = sample.decode(errors="replace")
    return len(text) - len(text.encode("ascii", "ignore")) >= 2 * text.count("\ufffd")
