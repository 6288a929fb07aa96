"""Finds things in JSON by their paths, such as `chats.list[].name`, without holding the whole file."""

import itertools
import re
from collections.abc import Collection, Iterator
from typing import Any

from snuglm.data.read.formats.base import JSON_DEPTH
from snuglm.data.read.formats.json_stream import JsonStream

# Enough to get past the members of a large group, who are listed before its messages.
_SAMPLE_TOKENS = 4000
_TOKEN = re.compile(r'"((?:[^"\\]|\\.)*+)(?:"(\s*:)?)?|[][{}]')


def key_paths(start: str) -> frozenset[str]:
    """The paths of the keys early in the first value of a text, which may be cut off anywhere."""
    if not re.match(r"\s*[{[]", start):
        return frozenset()
    found, path = set(), ""
    enclosing: list[str] = []
    for token in itertools.islice(_TOKEN.finditer(start), _SAMPLE_TOKENS):
        if token[2]:
            path = f"{enclosing[-1]}.{token[1][:100]}".removeprefix(".")
            found.add(path)
        elif token[0] in ("{", "["):
            enclosing.append(path)
            path += "[]" if token[0] == "[" else ""
        elif token[0] in ("}", "]"):
            path = enclosing.pop()
        if not 0 < len(enclosing) <= JSON_DEPTH:
            break
    return frozenset(found)


def values_at(chunks: Iterator[str], name: str, paths: Collection[str]) -> Iterator[tuple[Any, str]]:
    """The values at some paths, each with the line that it starts on."""
    stream = JsonStream(chunks, name)
    while stream.peek():
        yield from _walk(stream, "", paths)


def _walk(stream: JsonStream, path: str, paths: Collection[str]) -> Iterator[tuple[Any, str]]:
    opening = stream.peek()
    leads_on = any(wanted.startswith(path) and wanted != path for wanted in paths)
    if leads_on and opening == "[":
        for _ in stream.members("[", "]"):
            yield from _walk(stream, path + "[]", paths)
    elif path in paths:
        where = f"line {stream.line}"
        yield stream.value(), where
    elif leads_on and opening == "{":
        for key in stream.object_keys():
            yield from _walk(stream, f"{path}.{key}".removeprefix(".") or "?", paths)
    else:
        stream.value()
