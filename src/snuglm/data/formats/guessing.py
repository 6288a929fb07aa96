"""Works out the encoding of text that is not UTF-8 and has no byte-order mark."""

import codecs
import contextlib
import re

SAMPLE_BYTES = 2**15
_CODE_PAGES = ["cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874"]
_CODE_PAGES += ["koi8_r", "cp866", "cp932", "euc_jp", "gb18030", "cp950", "cp949"]
_DECLARATION = re.compile(rb"""(?:coding[:=]|charset=)\s*["']?([-\w.]+)""")


def wide_encoding(head: bytes) -> str | None:
    """UTF-16 or UTF-32, which show as NUL bytes that vanish when decoded and leave printable text."""
    sample = head[:4096]
    if b"\0" not in sample or len(head) % 2:
        return None
    best, most = None, 0
    for encoding in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"):
        with contextlib.suppress(ValueError):
            text = codecs.getincrementaldecoder(encoding)().decode(sample)
            odd = sum(not (char.isprintable() or char.isspace() or char == "\u200d") for char in text)
            plain = len(text.encode("ascii", "ignore"))
            # UTF-8 with a stray NUL decodes too, as ideographs; real ideographs have bytes beyond ASCII.
            real = plain > len(text) / 2 or (plain > 1 and "\ufffd" in sample.decode(errors="replace")[:-1])
            real = real or (
                plain > 1 and " " in text and b"\0 \0" not in sample and sample.count(0) > len(text) / 20
            )
            if odd <= len(text) / 100 and real and plain > most:
                best, most = encoding, plain
    return best


def declared_encoding(head: bytes, sample: bytes) -> str | None:
    """What a Python, XML or HTML file says of itself, if that fits the sample."""
    if match := _DECLARATION.search(head[:1024]):
        with contextlib.suppress(LookupError, ValueError):
            encoding = codecs.lookup(match[1].decode()).name
            if "a".encode(encoding) == b"a":
                codecs.getincrementaldecoder(encoding)().decode(sample)
                # As in browsers: files that claim Latin-1 use Windows' quotes and dashes.
                return "cp1252" if encoding == "iso8859-1" else encoding
    return None


def guess_code_page(sample: bytes) -> str:
    from charset_normalizer import from_bytes

    telling = b"\n".join(line for line in sample.splitlines() if not line.isascii())[:SAMPLE_BYTES]
    best = from_bytes(telling, cp_isolation=_CODE_PAGES).best()
    return best.encoding if best else "cp1252"
