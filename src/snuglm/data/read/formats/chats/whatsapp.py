"""WhatsApp's text export, from Android and iOS, with dates as any region writes them."""

import re
from collections.abc import Iterator

from snuglm.data.read.formats.base import RECORD_CHARS, too_long
from snuglm.data.read.formats.chats.messages import ATTACHMENT, SERVICE_MESSAGE, Message, chat_reader
from snuglm.data.read.open_file import OpenFile

_MARK = "[\u200e\u200f]"  # iOS puts one before whatever it wrote itself.
_DATE = rf"\d{{1,4}}{_MARK}?[./-] ?\d{{1,2}}{_MARK}?[./-] ?\d{{1,4}}\.?"
_WORD = r"[^\d\n\]:-]{0,8}?"  # Such as "PM", "a. m." or "klo".
_TIME = rf"{_DATE}[,،]?\s{_WORD}\d{{1,2}}[:.]\d\d"
_STAMP = re.compile(rf"{_MARK}*(?:\[{_TIME}(?:[:.]\d\d)?{_WORD}\]\s|{_TIME}{_WORD}\s[-–]\s)")
_SIGNS = rf"{_MARK}|<Media omitted>|end-to-end encrypted"
_SPEAKER = re.compile(r"([^:\n\"“]{1,80}):(?:\s|$)")
_LOG_LEVEL = re.compile(r"(?i)\b(trace|debug|info|notice|warn|warning|error|critical|fatal)\b")
# Android's placeholders are in the phone's language, so they are known by their form.
_PLACEHOLDER = re.compile(
    rf"\A<[^<>\n/=]+ [^<>\n/=]+>$|\A<[^\x00-\x7f]+>$|\Anull\Z|\A{_MARK}?[^\n]+\.\w{{3,4}} \(file attached\)$"
    rf"|\A{_MARK}?[A-Z]{{3}}-\d{{8}}-WA\d+\S* \([^()\n]+\)$|{_MARK}<[^<>\n]+: [^<>\n]+>|{_MARK}\w+ omitted$",
    re.MULTILINE,
)
_EDITED = re.compile(rf" ?{_MARK}?<This message was edited>\Z| {_MARK}<[^<>\n:]+>\Z")
_DELETED = ("This message was deleted", "You deleted this message")


def is_whatsapp(file: OpenFile) -> bool:
    """A program's log can look much the same, but has levels for names or seconds after an ISO date."""
    start = file.start[:8192].lstrip()
    if file.suffix not in ("txt", "") or not _STAMP.match(start):
        return False
    if re.search(r"(?i)whatsapp[^/\\]*$|(^|[/\\])_chat\.txt", file.name) or re.search(_SIGNS, start):
        return True
    stamps = list(filter(None, map(_STAMP.match, start.splitlines())))
    names = [name[1] for stamp in stamps if (name := _SPEAKER.match(stamp.string, stamp.end()))]
    is_log = any(map(_LOG_LEVEL.search, names)) or re.match(r"\[\d{4}[-/]\S+\d ", start)
    return len(names) >= len(stamps) / 2 and not is_log


@chat_reader
def read_whatsapp(file: OpenFile) -> Iterator[Message]:
    lines: list[str] = []
    first = size = 0
    for number, line in enumerate(_lines(file), start=1):
        if stamp := _STAMP.match(line):
            if lines:
                yield _message(lines, first)
            lines, first, size = [line[stamp.end() :]], number, 0
        elif lines:
            lines.append(line)
            if (size := size + len(line) + 1) > RECORD_CHARS:
                raise too_long(f"{file.name} line {first}")
    if lines:
        yield _message(lines, first)


def _lines(file: OpenFile) -> Iterator[str]:
    rest = ""
    for chunk in file.text().chunks:
        *lines, rest = (rest + chunk).split("\n")
        if len(rest) > RECORD_CHARS:
            raise too_long(file.name)
        yield from lines
    yield rest


def _message(lines: list[str], number: int) -> Message:
    where, speaker = f"line {number}", _SPEAKER.match(lines[0])
    if speaker is None:
        return Message(where, left_out=(SERVICE_MESSAGE,))
    text = _EDITED.sub("", "\n".join(lines)[speaker.end() :].rstrip())
    text, attached = _PLACEHOLDER.subn("", text)
    if attached:
        return Message(where, text.strip(), (ATTACHMENT,))
    if text.startswith("\u200e") or text.rstrip(".") in _DELETED:
        return Message(where, left_out=(SERVICE_MESSAGE,))
    return Message(where, text)
