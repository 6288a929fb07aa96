"""Works out the encoding of text that is not UTF-8 and has no byte-order mark."""

import codecs
import contextlib
import re
from collections import Counter

SAMPLE_BYTES = 2**15
# The letters beyond ASCII, a language to a word.
_WESTERN = "àâçèéêëîïôùûüœ äöüßé áéíñóúü àáâãçéêíóôõú àèéìòù åäöéšž åæøé àçèéíïòóúü áðéíóúýþæö áèéëïóöü"
_ALPHABETS = {
    "cp1252": _WESTERN,
    "cp1250": "ąćęłńóśźż áčďéěíňóřšťúůýž áäčďéíĺľňóôŕšťúýž áéíóöőúüű ăâîşţ čćđšž",
    "cp1254": "âçğıîöşûü\u0307",
    "cp1257": "ąčęėįšųūž āčēģīķļņšūž äõöüšž",
    "mac_roman": _WESTERN,
    "cp850": _WESTERN,
}
_OTHER_SCRIPTS = ["cp1251", "cp1253", "cp1255", "cp1256", "cp874", "koi8_r", "cp866"]
_OTHER_SCRIPTS += ["cp932", "euc_jp", "gb18030", "cp950", "cp949"]
# Punctuation fits anywhere, quotes and signs only at the edge of a word.
_EDGE = "“”‘„«»•€£¥©®™°±§¢×÷·½¼¾²³ºª"
_SIGNS = re.compile(rf"[’´–—…\xa0\xad]|(?<![^\W\d_])[{_EDGE}¿¡µ]|[{_EDGE}](?![^\W\d_])")
_UNLIKE_LATIN = re.compile(r"[^\x00-\x7f]{4}|^[^\x00-\x7f]{2,}$")
_NOT_CONTROL = bytes([*range(7, 14), 26, 27, *range(32, 256)])
_DECLARATION = re.compile(rb"""(?:coding[:=]|charset=)\s*["']?([-\w.]+)""")


def is_binary(sample: bytes) -> bool:
    """Text may hold a stray NUL. Anything else with control characters is seldom valid UTF-8 as well."""
    controls = len(sample.translate(None, _NOT_CONTROL))
    if not controls:
        return False
    invalid = "\ufffd" in sample.decode(errors="replace")[:-1]
    return controls > len(sample) * (0.005 if invalid else 0.05)


def wide_encoding(head: bytes) -> str | None:
    """UTF-16 or UTF-32, which show as NUL bytes that vanish when decoded and leave printable text."""
    sample = head[:4096]
    if b"\0" not in sample or len(head) % 2 or not is_binary(sample):
        return None
    best, most = None, 1
    for encoding in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"):
        with contextlib.suppress(ValueError):
            text = codecs.getincrementaldecoder(encoding)().decode(sample)
            odd = sum(not (char.isprintable() or char.isspace() or char == "\u200d") for char in text)
            plain = len(text.encode("ascii", "ignore"))
            if odd <= len(text) / 100 and plain > most:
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
    """Latin code pages are told apart by their alphabets, and other scripts by charset-normalizer.

    Left to itself, that library takes most Spanish and Portuguese in Windows-1252 for Windows-1250.
    """
    from charset_normalizer import from_bytes

    start = max(0, re.search(rb"[\x80-\xff]|$", sample).start() - 80)  # type: ignore[union-attr]
    lines = [line for line in sample[start:].splitlines() if not line.isascii()]
    telling = b"\n".join(lines)
    if len(telling) > SAMPLE_BYTES:  # Cut after a byte that cannot be the first of a pair.
        telling = telling[:SAMPLE_BYTES].rstrip(bytes(range(64, 256))) or telling[:SAMPLE_BYTES]
    fits = {page: _fit(telling.decode(page, "replace"), _ALPHABETS[page]) for page in _ALPHABETS}
    fits["cp1252"] += 0.02
    latin = max(fits, key=fits.__getitem__)
    # Accented letters stand among plain ones. In other scripts, bytes beyond ASCII come in runs.
    runs = [len(run) for run in re.findall(rb"[\x80-\xff]+", telling)]
    foreign = sum(run for run in runs if run > 2) > sum(runs) / 2
    doubtful = (foreign and fits["cp1252"] < 0.95) or (fits[latin] < 0.7 and max(runs, default=0) > 1)
    if doubtful and (other := from_bytes(telling, cp_isolation=_OTHER_SCRIPTS).best()):
        return other.encoding
    return latin if fits[latin] >= 0.5 else "cp1252"


def _fit(text: str, alphabets: str) -> float:
    """The share of the characters beyond ASCII that are in place in the likeliest language."""
    total = len(text) - len(text.encode("ascii", "ignore"))
    signs = len(_SIGNS.findall(text))
    letters = Counter(
        "".join(
            word.lower()
            for word in re.findall(r"[^\W\d_]+", text)
            if not word.isascii()
            and not _UNLIKE_LATIN.search(word)
            and (word[1:].islower() or word.isupper() or len(word) == 1)
        )
    )
    counts = [sum(letters[letter] for letter in alphabet) for alphabet in alphabets.split()]
    # Names and borrowed words bring in letters from the neighbours, which count for a little less.
    borrowed = sum(letters[letter] for letter in set(alphabets)) - max(counts)
    return (signs + max(counts) + 0.6 * borrowed) / max(total, 1)
