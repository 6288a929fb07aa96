"""Takes JSON values one at a time from text that arrives in chunks."""

import json
import re
from collections.abc import Iterator
from typing import Any

from snuglm.data.formats.base import JSON_DEPTH, RECORD_CHARS, Malformed, too_long

# Joined files leave byte-order marks between values.
_BLANK = re.compile(r"[\s\ufeff]*")
_DECODE = json.JSONDecoder().raw_decode
# An error or a number this near the end of the buffer may only be cut off, as in `-Infinit` or `1e`.
_MARGIN = 16
TOO_BIG: Any = object()


class Scanner:
    def __init__(self, chunks: Iterator[str], name: str) -> None:
        self.name = name
        self._chunks, self._ended = chunks, False
        self._text, self._at = "", 0
        self._line, self._counted = 1, 0

    @property
    def line(self) -> int:
        self._line += self._text.count("\n", self._counted, self._at)
        self._counted = self._at
        return self._line

    def peek(self) -> str:
        """The next character that is not blank, or nothing at the end."""
        while True:
            self._at = _BLANK.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or self._ended:
                return self._text[self._at : self._at + 1]
            self._read_more()

    def take(self, char: str) -> bool:
        found = self.peek() == char
        self._at += found
        return found

    def expect(self, char: str, wanted: str) -> None:
        if not self.take(char):
            raise self.invalid(f"expecting {wanted}" if self.peek() else "the file ends early")

    def value(self, within: int | None = None) -> Any:
        """The next value. If it is longer than `within`, TOO_BIG comes back and nothing is taken."""
        self.peek()
        while True:
            try:
                value, end = _DECODE(self._text, self._at)
                if self._ended or end < len(self._text) - _MARGIN:
                    break
            except json.JSONDecodeError as error:
                cut_off = error.pos >= len(self._text) - _MARGIN or error.msg.startswith("Unterminated")
                if self._ended or not cut_off:
                    raise self._explained(error) from error
            except RecursionError as error:
                raise self.too_deep() from error
            except ValueError as error:
                raise self.invalid("a number has thousands of digits") from error
            waiting = len(self._text) - self._at
            if within is not None and waiting > within:
                return TOO_BIG
            if waiting > RECORD_CHARS + _MARGIN:
                raise too_long(f"{self.name} line {self.line}")
            self._read_more()
        if end - self._at > RECORD_CHARS:
            raise too_long(f"{self.name} line {self.line}")
        if _too_deep(value):
            raise self.too_deep()
        self._at = end
        return value

    def invalid(self, cause: str, line: int | None = None) -> Malformed:
        return Malformed(
            f"{self.name} line {line or self.line} is not valid JSON: {cause}. "
            "Correct it, or read the file as plain text with --no-records."
        )

    def too_deep(self) -> Malformed:
        return Malformed(
            f"{self.name} line {self.line} nests JSON more than {JSON_DEPTH} levels deep, which is the "
            "limit. Flatten it, or read the file as plain text with --no-records."
        )

    def _explained(self, error: json.JSONDecodeError) -> Malformed:
        # A line that lacks its end is noticed only on the next one, so name the last that had any text.
        before = self._text[self._at : error.pos]
        if self._text[error.pos : error.pos + 1] in ("{", ""):
            before = before.rstrip()
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        return self.invalid(cause[0].lower() + cause[1:], self.line + before.count("\n"))

    def _read_more(self) -> None:
        """Double what is waiting, so that a long value is parsed only a few times."""
        self._line = self.line
        parts = [self._text[self._at :]]
        wanted = min(len(parts[0]), RECORD_CHARS - len(parts[0]))
        for chunk in self._chunks:
            parts.append(chunk)
            wanted -= len(chunk)
            if wanted < 0:
                break
        else:
            self._ended = True
        self._text, self._at, self._counted = "".join(parts), 0, 0


def _too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(JSON_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
        if not level:
            return False
    return True
