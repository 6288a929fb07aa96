"""Records from JSON in any layout: one a line, an array, under a wrapping key, or as pandas writes them."""

import functools
import itertools
import json
import re
from collections.abc import Generator, Iterable, Iterator
from typing import Any

from snuglm.config.reading import Reading
from snuglm.data.formats.base import JSON_DEPTH, RECORD_CHARS, Malformed, Record, fold, too_long, unique_names
from snuglm.data.formats.columns import KNOWN_NAMES, PROMPT_NAMES, REPLY_NAMES, TEXT_NAMES, asked_names
from snuglm.data.formats.json_scanner import TOO_BIG, Scanner

# An array or a wrapper longer than this is streamed.
WHOLE_CHARS = 2**22
_WRAPPERS = {"data", "records", "rows", "items", "examples", "results", "documents", "docs", "entries"}
_SPEAKERS = {"system", "developer", "user", "human", "assistant", "gpt", "bot", "model"}
_OPENING = re.compile(r'\s*(\{\s*"|\[\s*(\[\s*)?(\{\s*)?")')
_names = functools.lru_cache(64)(unique_names)  # Most records have the keys of the one before.


def looks_like_json(head: str, whole: bool) -> bool:
    """Whether text that no extension vouches for is JSON, and not a note that starts with a bracket."""
    if not _OPENING.match(head):
        return False
    try:
        end = json.JSONDecoder().raw_decode(head := head.lstrip())[1]
    except json.JSONDecodeError as error:
        return not whole and (error.pos > len(head) - 16 or error.msg.startswith("Unterminated"))
    except (ValueError, RecursionError):
        return False
    rest = head[end:].lstrip(", \t\n\ufeff")
    return not rest or bool(_OPENING.match(rest))


def json_records(chunks: Iterator[str], name: str, reading: Reading) -> Iterator[Record]:
    scanner = Scanner(chunks, name)
    first = True
    while opening := scanner.peek():
        place = f"{name} line {scanner.line}"
        if opening == "[":
            yield from _array(scanner)
        elif first and opening == "{":
            yield from _first_object(scanner, reading, place)
        else:
            yield from _records(scanner.value(), place)
        scanner.take(",")
        first = False


def _array(scanner: Scanner) -> Iterator[Record]:
    place = f"{scanner.name} line {scanner.line}"
    items = _items(scanner)
    for line, number, item in items:
        if number == 1 and _is_turn(item):
            turns = [item, *(turn for _, _, turn in itertools.islice(items, 10_000))]
            if next(items, None) is not None:
                raise Malformed(f"{place} lists more than 10,000 turns. Give each conversation its own list.")
            yield Record({"messages": turns}, place)
        else:
            yield from _records(item, f"{scanner.name} record {number} (line {line})")


def _items(scanner: Scanner) -> Iterator[tuple[int, int, Any]]:
    scanner.expect("[", "an array")
    for number in itertools.count(1):
        if scanner.take("]"):
            return
        yield scanner.line, number, scanner.value()
        if scanner.peek() != "]":
            scanner.expect(",", "a comma or ]")


def _first_object(scanner: Scanner, reading: Reading, place: str) -> Iterator[Record]:
    """An object that is alone in its file may be a wrapper. One that others follow is a record."""
    streamed: list[str] = []
    value = yield from _streaming_long_lists(scanner, reading, streamed, "")
    scanner.take(",")
    if scanner.peek() and not streamed and reading.json_key is None:
        yield from _records(value, place)
        return
    lists = dict(_lists(value, ""))
    if not streamed and reading.json_key is None:
        if rows := _table(value):
            yield from _numbered(rows, scanner.name)
            return
        if _is_record(value, lists, reading):
            lists = {}
    if not streamed and not lists:
        yield from _records(value, place)
    elif (key := _wrapping_key(streamed, list(lists), reading.json_key, scanner.name)) in lists:
        yield from _numbered(lists[key], scanner.name)


def _streaming_long_lists(
    scanner: Scanner, reading: Reading, streamed: list[str], path: str, depth: int = 0
) -> Generator[Record, None, Any]:
    """Return the next value without its long lists. Their records are yielded and their keys noted."""
    value = scanner.value(WHOLE_CHARS if scanner.peek() in "[{" else None)
    if value is not TOO_BIG:
        return value
    if depth > JSON_DEPTH:
        raise scanner.too_deep()
    if scanner.peek() == "[":
        streamed.append(path)
        wanted = path == fold(reading.json_key) if reading.json_key else len(streamed) == 1
        for line, number, item in _items(scanner):
            if wanted:
                yield from _records(item, f"{scanner.name} record {number} (line {line})")
        return None
    value, size, place = {}, 0, f"{scanner.name} line {scanner.line}"
    scanner.expect("{", "an object")
    while not scanner.take("}"):
        if scanner.peek() != '"':
            raise scanner.invalid("expecting a key in double quotes")
        key = scanner.value()
        scanner.expect(":", "a colon")
        inner = f"{path}.{fold(key)}" if path else fold(key)
        value[key] = yield from _streaming_long_lists(scanner, reading, streamed, inner, depth + 1)
        if (size := size + len(key) + len(str(value[key]))) > RECORD_CHARS:
            raise too_long(place)
        if scanner.peek() != "}":
            scanner.expect(",", "a comma or }")
    return value


def _lists(value: dict[str, Any], prefix: str) -> Iterator[tuple[str, list[Any]]]:
    """The lists of records or of texts within an object, by their keys."""
    for key, item in value.items():
        if isinstance(item, dict):
            yield from _lists(item, f"{prefix}{fold(key)}.")
        elif isinstance(item, list) and item and isinstance(item[0], dict | list | str):
            texts = isinstance(item[0], str)
            if not _is_turn(item[0]) and (not texts or len(value) == 1 or " " in item[0]):
                yield prefix + fold(key), item


def _is_record(value: dict[str, Any], lists: dict[str, list[Any]], reading: Reading) -> bool:
    """Whether an object's lists are details of it, such as its authors, and not what the file is for."""
    own = {fold(key) for key, item in value.items() if isinstance(item, str | int | float)}
    talks = any(isinstance(item, list) and any(map(_is_turn, item)) for item in value.values())
    if talks or (own & PROMPT_NAMES and own & REPLY_NAMES) or len(str(lists)) < len(str(value)) / 2:
        return True
    return bool(own & (TEXT_NAMES | asked_names(reading.text_field))) and not _WRAPPERS & lists.keys()


def _wrapping_key(streamed: list[str], others: list[str], asked: str | None, name: str) -> str:
    keys = streamed + others
    if asked is not None:
        fitting = [key for key in keys if key == fold(asked)]
    else:
        fitting = [key for key in keys if len(keys) == 1 or key.rpartition(".")[2] in _WRAPPERS]
    # Unasked, the first long list has been given out already.
    if len(fitting) == 1 and (asked is not None or streamed[:1] in ([], fitting)):
        return fitting[0]
    raise Malformed(
        f"{name} holds lists under these keys: {', '.join(keys[:20])}. Name the one to read with --json-key, "
        "or read the file as plain text with --no-records."
    )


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
        yield Record(dict(zip(_names(tuple(value)), value.values(), strict=True)), place)
    elif isinstance(value, str):
        yield Record({"text": value}, place)
    elif isinstance(value, list) and any(map(_is_turn, value)):
        yield Record({"messages": value}, place)
    elif isinstance(value, list):
        yield Record({str(number): item for number, item in enumerate(value, start=1)}, place)
    elif value is not None:
        raise Malformed(
            f"{place} holds {json.dumps(value)[:40]} where an object or a string belongs. "
            "Correct it, or read the file as plain text with --no-records."
        )


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and any(
        fold(key) in ("role", "from") and isinstance(item, str) and fold(item) in _SPEAKERS
        for key, item in value.items()
    )
