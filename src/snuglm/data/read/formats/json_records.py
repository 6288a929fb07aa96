"""Records from JSON in any layout: one a line, an array, under a wrapping key, or as pandas writes them."""

import functools
import itertools
import json
import re
from collections.abc import Generator, Iterable, Iterator
from typing import Any

from snuglm.config.reading import Reading
from snuglm.data.read.files import JSON_LINES_SUFFIXES, suffix_of
from snuglm.data.read.formats.base import (
    JSON_DEPTH,
    RECORD_CHARS,
    Malformed,
    Record,
    normalize_key,
    too_long,
    unique_names,
)
from snuglm.data.read.formats.columns import KNOWN_NAMES, PROMPT_NAMES, REPLY_NAMES, TEXT_NAMES, asked_names
from snuglm.data.read.formats.json_stream import END, TOO_BIG, JsonStream, is_cut_off

# An array or a wrapper longer than this is streamed.
WHOLE_CHARS = 2**22
_WRAPPERS = {"data", "records", "rows", "items", "examples", "results", "documents", "docs", "entries"}
_SPEAKERS = {"system", "developer", "user", "human", "assistant", "gpt", "bot", "model"}
_OPENING = re.compile(r'\s*(\{\s*"|\[\s*(\[\s*)?(\{\s*)?")')
_cached_names = functools.lru_cache(64)(unique_names)  # Most records have the keys of the one before.


def looks_like_json(head: str, whole: bool) -> bool:
    """Whether text that no extension vouches for is JSON, and not a note that starts with a bracket."""
    if not _OPENING.match(head):
        return False
    head = head.lstrip()
    try:
        end = json.JSONDecoder().raw_decode(head + END)[1]
    except (ValueError, RecursionError) as error:
        return not whole and is_cut_off(error, head)
    rest = head[end:].lstrip(", \t\n\ufeff")
    return not rest or bool(_OPENING.match(rest))


def json_records(chunks: Iterator[str], name: str, reading: Reading) -> Iterator[Record]:
    stream = JsonStream(chunks, name)
    by_lines, first = suffix_of(name) in JSON_LINES_SUFFIXES, True
    while opening := stream.peek():
        place, line, given = stream.place, stream.line, False
        try:
            for record in _next_value(stream, reading, first):
                given = True
                yield record
        except Malformed as error:
            # Within an array or a wrapper there is no telling where the next record begins.
            if given or not (by_lines or (opening == "{" and not first)):
                raise
            yield from _broken_lines(stream, place, line, error)
        first = False
        stream.take(",")


def _next_value(stream: JsonStream, reading: Reading, first: bool) -> Iterator[Record]:
    opening, place = stream.peek(), stream.place
    if opening == "[":
        return _array(stream, place)
    return _first_object(stream, reading) if first and opening == "{" else _records(stream.value(), place)


def _broken_lines(stream: JsonStream, place: str, line: int, error: Malformed) -> Iterator[Record]:
    """A fault for each line from `line` up to the next that opens a record."""
    yield Record({}, place, fault=error)
    if stream.line == line:
        stream.skip_line()
    while stream.peek() not in ("", "{", "["):
        yield Record({}, stream.place, fault=error)
        stream.skip_line()


def _array(stream: JsonStream, place: str) -> Iterator[Record]:
    """A list of records, or the turns of one conversation."""
    items = stream.array_items()
    for first, first_place in itertools.islice(items, 1):
        if _is_turn(first):
            first, first_place = [first, *(turn for turn, _ in itertools.islice(items, 10_000))], place
            if next(items, None):
                raise Malformed(
                    f"{place} lists more than 10,000 turns", "Give each conversation its own list"
                )
        yield from _records(first, first_place)
    for item, item_place in items:
        yield from _records(item, item_place)


def _first_object(stream: JsonStream, reading: Reading) -> Iterator[Record]:
    """An object that is alone in its file may be a table or a wrapper. One that others follow is a record."""
    place = stream.place
    streamed: list[str] = []
    value = yield from _stream_long_lists(stream, reading.json_key, streamed, ())
    stream.take(",")
    alone = not stream.peek()
    lists = dict(_lists(value, ""))
    undecided = not streamed and reading.json_key is None
    if undecided and alone and (rows := _table(value)):
        yield from _numbered(rows, stream.name)
    elif not (streamed or lists) or (undecided and (not alone or _is_record(value, lists, reading))):
        yield from _records(value, place)
    else:
        key = _wrapping_key(streamed, list(lists), reading.json_key, stream.name)
        yield from _numbered(lists.get(key, []), stream.name)


def _stream_long_lists(
    stream: JsonStream, asked: str | None, streamed: list[str], path: tuple[str, ...]
) -> Generator[Record, None, Any]:
    """Return the next value without its long lists. Their records are yielded and their keys noted."""
    value = stream.value(WHOLE_CHARS if stream.peek() in "[{" else None)
    if value is not TOO_BIG:
        return value
    if len(path) > JSON_DEPTH:
        raise stream.too_deep()
    if stream.peek() == "[":
        streamed.append(".".join(path))
        wanted = streamed[-1] == normalize_key(asked) if asked else len(streamed) == 1
        for item, place in stream.array_items():
            if wanted:
                yield from _records(item, place)
        return None
    value, size, place = {}, 0, stream.place
    for key in stream.object_keys():
        value[key] = yield from _stream_long_lists(stream, asked, streamed, (*path, normalize_key(key)))
        if (size := size + len(key) + len(str(value[key]))) > RECORD_CHARS:
            raise too_long(place)
    return value


def _lists(value: dict[str, Any], prefix: str) -> Iterator[tuple[str, list[Any]]]:
    """The lists of records or of texts within an object, by their keys."""
    for key, item in value.items():
        if isinstance(item, dict):
            yield from _lists(item, f"{prefix}{normalize_key(key)}.")
        elif isinstance(item, list) and item and isinstance(item[0], dict | list | str):
            texts = isinstance(item[0], str)
            if not _is_turn(item[0]) and (not texts or len(value) == 1 or " " in item[0]):
                yield prefix + normalize_key(key), item


def _is_record(value: dict[str, Any], lists: dict[str, list[Any]], reading: Reading) -> bool:
    """Whether an object's lists are details of it, such as its authors, and not what the file is for."""
    own = {normalize_key(key) for key, item in value.items() if isinstance(item, str | int | float)}
    talks = any(isinstance(item, list) and any(map(_is_turn, item)) for item in value.values())
    answered = own & REPLY_NAMES or lists.keys() & {"instances", "answers", "answers.text", "completions"}
    if talks or (own & PROMPT_NAMES and answered) or len(str(lists)) < len(str(value)) / 2:
        return True
    return bool(own & (TEXT_NAMES | asked_names(reading.text_field))) and not _WRAPPERS & lists.keys()


def _wrapping_key(streamed: list[str], others: list[str], asked: str | None, name: str) -> str:
    keys = streamed + others
    if asked is not None:
        fitting = [key for key in keys if key == normalize_key(asked)]
    else:
        fitting = [key for key in keys if len(keys) == 1 or key.rpartition(".")[2] in _WRAPPERS]
    # Unasked, the first long list has been given out already.
    if len(fitting) == 1 and (asked is not None or streamed[:1] in ([], fitting)):
        return fitting[0]
    fault = f"{name} holds lists under these keys: {', '.join(keys[:20])}"
    raise Malformed(fault, "Name the one to read with --json-key")


def _table(value: dict[str, Any]) -> list[dict[str, Any]] | None:
    """The rows of an object that is a table by columns, by row ids, or with its column names apart."""
    names, rows = value.get("columns"), value.get("data")
    if isinstance(names, list) and isinstance(rows, list) and all(isinstance(row, list) for row in rows):
        return [dict(zip(map(str, names), row, strict=False)) for row in rows]
    parts = list(value.values())
    if parts and all(isinstance(part, dict) and part and part.keys() == parts[0].keys() for part in parts):
        if all(key.isdigit() for key in parts[0]):
            return [{name: value[name][row] for name in value} for row in parts[0]]
        nested = any(isinstance(item, list) and not any(map(_is_turn, item)) for item in parts[0].values())
        return parts if len(parts) > 1 and (not nested or KNOWN_NAMES & parts[0].keys()) else None
    flat = all(isinstance(part, list) and part and not isinstance(part[0], dict) for part in parts)
    if flat and len({len(part) for part in parts}) == 1 and (len(parts) > 1 or KNOWN_NAMES & value.keys()):
        return [dict(zip(value, row, strict=True)) for row in zip(*parts, strict=True)]
    return None


def _numbered(items: Iterable[Any], name: str) -> Iterator[Record]:
    for number, item in enumerate(items, start=1):
        yield from _records(item, f"{name} record {number}")


def _records(value: Any, place: str) -> Iterator[Record]:
    if isinstance(value, dict):
        names = tuple(value)
        yield Record(dict(zip(_cached_names(names), value.values(), strict=True)), place, names=names)
    elif isinstance(value, str):
        yield Record({"text": value}, place)
    elif isinstance(value, list) and any(map(_is_turn, value)):
        yield Record({"messages": value}, place)
    elif isinstance(value, list):
        yield Record({str(number): item for number, item in enumerate(value, start=1)}, place)
    elif value is not None:
        fault = f"{place} holds {json.dumps(value)[:40]} where an object or a string belongs"
        raise Malformed(fault, "Correct it")


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and any(
        normalize_key(key) in ("role", "from") and isinstance(item, str) and normalize_key(item) in _SPEAKERS
        for key, item in value.items()
    )
