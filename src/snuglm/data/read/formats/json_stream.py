"""Feeds `json` one value at a time from text that arrives in chunks.

Streaming parsers such as ijson refuse NaN, garble half a surrogate pair and give no line with an error.
"""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from snuglm.data.read.formats.base import JSON_DEPTH, RECORD_CHARS, Malformed, too_long

# Put after the text so far. No string may hold it, so one that is cut off fails there and not at its start.
END = "\0"
TOO_BIG: Any = object()
# An error or a number this near the end of the text may only be cut off, as in `-Infinit` or `1e`.
_MARGIN = 16
_BLANK = re.compile(r"[\s\ufeff]*")  # Joined files leave byte-order marks between values.
_DECODE = json.JSONDecoder().raw_decode


def is_cut_off(error: Exception, text: str) -> bool:
    return isinstance(error, json.JSONDecodeError) and error.pos >= len(text) - _MARGIN


class JsonStream:
    def __init__(self, chunks: Iterator[str], name: str) -> None:
        self.name, self.line = name, 1
        self._chunks, self._ended = chunks, False
        self._text, self._at = END, 0

    @property
    def place(self) -> str:
        return f"{self.name} line {self.line}"

    def peek(self) -> str:
        """The next character that is not blank, or nothing at the end."""
        while True:
            self._advance(_BLANK.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) - len(END):
                return self._text[self._at]
            if self._ended:
                return ""
            self._read_more()

    def take(self, char: str) -> bool:
        if found := self.peek() == char:
            self._at += 1
        return found

    def value(self, within: int | None = None) -> Any:
        """The next value. If it is longer than `within`, TOO_BIG comes back and nothing is taken."""
        self.peek()
        while True:
            try:
                value, end = _DECODE(self._text, self._at)
                if self._ended or end < len(self._text) - _MARGIN:
                    break
            except RecursionError as error:
                raise self.too_deep() from error
            except ValueError as error:
                if self._ended or not is_cut_off(error, self._text):
                    raise self._explained(error) from error
            waiting = len(self._text) - self._at
            if within is not None and waiting > within:
                return TOO_BIG
            if waiting > RECORD_CHARS:
                raise too_long(self.place)
            self._read_more()
        if end - self._at > RECORD_CHARS:
            raise too_long(self.place)
        brackets = self._text.count("{", self._at, end) + self._text.count("[", self._at, end)
        if brackets > JSON_DEPTH and _nests_deeper(value, JSON_DEPTH):
            raise self.too_deep()
        self._advance(end)
        return value

    def skip_line(self) -> None:
        while (end := self._text.find("\n", self._at)) < 0 and not self._ended:
            self._at = len(self._text) - len(END)
            self._read_more()
        self._advance(end if end >= 0 else len(self._text) - len(END))

    def array_items(self) -> Iterator[tuple[Any, str]]:
        """The items of the array that comes next, each with its place."""
        for number in self.members("[", "]"):
            place = f"{self.name} record {number} (line {self.line})"
            yield self.value(), place

    def object_keys(self) -> Iterator[str]:
        """The keys of the object that comes next. After each, the caller takes its value."""
        for _ in self.members("{", "}"):
            if not isinstance(key := self.value(), str) or not self.take(":"):
                raise self._invalid("expecting a key in double quotes and a colon")
            yield key

    def too_deep(self) -> Malformed:
        fault = f"{self.place} nests JSON more than {JSON_DEPTH} levels deep, which is the limit"
        return Malformed(fault, "Flatten it")

    def members(self, opening: str, closing: str) -> Iterator[int]:
        self.take(opening)
        for number in itertools.count(1):
            if self.take(closing):
                return
            yield number
            if not self.take(",") and self.peek() != closing:
                raise self._invalid(f"expecting a comma or {closing}")

    def _invalid(self, cause: str, at: int | None = None, lines: int = 0) -> Malformed:
        at = self._at if at is None else at
        if at >= len(self._text) - len(END):
            cause = "the file ends early"
        return Malformed(f"{self.name} line {self.line + lines} is not valid JSON: {cause}", "Correct it")

    def _explained(self, error: ValueError) -> Malformed:
        if not isinstance(error, json.JSONDecodeError):
            return self._invalid("a number has thousands of digits")
        # A line that lacks its end is noticed only on the next one, so name the last that had any text.
        before = self._text[self._at : error.pos]
        lines = (before.rstrip() if self._text[error.pos] in ("{", END) else before).count("\n")
        return self._invalid(error.msg[0].lower() + error.msg[1:].removesuffix(" at"), error.pos, lines)

    def _advance(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> None:
        """Double what is waiting, so that a long value is parsed only a few times."""
        parts = [self._text[self._at : -len(END)]]
        wanted = min(len(parts[0]), RECORD_CHARS - len(parts[0]))
        for chunk in self._chunks:
            parts.append(chunk)
            if (wanted := wanted - len(chunk)) < 0:
                break
        else:
            self._ended = True
        self._text, self._at = "".join([*parts, END]), 0


def _nests_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, (dict, list)):
        return False
    children = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_nests_deeper(child, levels - 1) for child in children)
