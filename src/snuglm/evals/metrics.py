"""A `Metric` gives a number for a reply and its row; higher is better."""

import contextlib
import copy
import functools
import hashlib
import itertools
import json
import math
import numbers
import re
import runpy
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from snuglm.core.errors import UserError, first_line

NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?")
# Scripts that are written without spaces count by the character.
WORD = re.compile(r"[^\W\u0e00-\u0eff\u2e80-\u9fff]+|\S")
REASONING = re.compile(r"\A.*</think>", re.DOTALL)
# The end of a worked answer. Any other last number, such as a postcode or a query's limit, is not the point.
RESULT = re.compile(
    r"(?:[\d)]\s*=|####|boxed\{|\b(?:answer|result|total)\b(?: is)?)[\s:*$]*-?\d[\d,]*(?:\.\d+)?[}$*%.]*\Z",
    re.IGNORECASE,
)
SHORT_CHARACTERS, FEW_WORDS, NEARLY_ALL = 60, 4, 0.9


@dataclass(frozen=True)
class Reference:
    """What a reply is judged by."""

    expected: str
    row: dict[str, Any]
    place: str


def exact(reply: str, expected: str) -> float:
    return float(reply.strip() == expected.strip())


def contains(reply: str, expected: str) -> float:
    return float(expected.strip() in reply)


def number(reply: str, expected: str) -> float:
    wanted = _last_number(expected)
    return float(wanted is not None and _last_number(reply) == wanted)


def same_json(reply: str, expected: str) -> float:
    wanted = _canonical(expected)
    return float(wanted is not None and _canonical(reply) == wanted)


def overlap(reply: str, expected: str) -> float:
    """The F1 score of the words and the pairs of neighbouring words."""
    ours, theirs = _grams(reply), _grams(expected)
    return 2 * (ours & theirs).total() / max(1, ours.total() + theirs.total())


BUILT_IN: dict[str, tuple[Callable[[str, str], float], str]] = {
    "exact": (exact, "replies equal to the expected one"),
    "contains": (contains, "replies that contain the expected one"),
    "number": (number, "replies whose last number is right"),
    "json": (same_json, "replies equal to the expected one as JSON"),
    "overlap": (overlap, "wording shared with the expected reply"),
}


@dataclass(frozen=True)
class Metric:
    name: str
    score: Callable[[str, Reference], float]
    meaning: str
    built_in: bool
    checksum: str = ""  # Of the file that it is from.


class MetricFailed(UserError):
    def __init__(self, name: str, message: str) -> None:
        super().__init__(message)
        self.name = name


def metrics_named(names: Sequence[str], noun: str = "metric") -> list[Metric]:
    found: dict[str, Metric] = {}
    for given in dict.fromkeys(names):
        metric = _built_in(given.lower()) if given.lower() in BUILT_IN else _from_file(given, noun)
        if metric.name in found:
            raise UserError(f"Two {noun}s are called {metric.name}. Rename one.")
        found[metric.name] = metric
    return list(found.values())


def suitable_metric(replies: Sequence[str]) -> Metric:
    """The strictest that a good model could meet."""
    texts = [reply.strip() for reply in replies]

    def nearly_all(holds: Callable[[str], object]) -> bool:
        return sum(bool(holds(text)) for text in texts) >= NEARLY_ALL * len(texts)

    if nearly_all(lambda text: text.startswith(("{", "[")) and _canonical(text)):
        return _built_in("json")
    if nearly_all(NUMBER.fullmatch):
        return _built_in("number")
    if nearly_all(_is_a_few_words) or 3 * len(set(texts)) <= len(texts):
        return _built_in("exact")
    if nearly_all(RESULT.search) and len(set(map(_last_number, texts))) > 1:
        return _built_in("number")
    return _built_in("overlap")


def _is_a_few_words(text: str) -> bool:
    return len(text) <= SHORT_CHARACTERS and sum(map(str.isalpha, WORD.findall(text))) <= FEW_WORDS


def _built_in(name: str) -> Metric:
    compare, meaning = BUILT_IN[name]

    def score(reply: str, reference: Reference) -> float:
        return compare(_answer(reply), _answer(reference.expected))

    return Metric(name, score, meaning, built_in=True)


def _from_file(given: str, noun: str) -> Metric:
    path, _, name = given.rpartition(":")
    if not (path.endswith(".py") and name.isidentifier()):
        raise UserError(f"{given!r} is no {noun}. Choose from {', '.join(BUILT_IN)}, or give FILE.py:NAME.")
    file = Path(path).expanduser()
    if not file.is_file():
        raise UserError(f"The {noun} {given} names {file}, which does not exist.")
    if (folder := str(file.resolve().parent)) not in sys.path:  # Last, so that it hides no library.
        sys.path.append(folder)
    try:
        with contextlib.redirect_stdout(sys.stderr):  # Standard output is for the result.
            function = runpy.run_path(str(file)).get(name)
    except Exception as error:
        raise UserError(f"{file} failed: {type(error).__name__}: {first_line(error)}. Mend it.") from error
    if not callable(function):
        raise UserError(
            f"{file} has no function {name}. Write `def {name}(reply, row):`, returning a number."
        )

    def score(reply: str, reference: Reference) -> float:
        try:
            with contextlib.redirect_stdout(sys.stderr):
                value = function(reply, copy.deepcopy(reference.row))
            if not isinstance(value, numbers.Real) and hasattr(value, "item"):  # numpy's and torch's.
                value = value.item()
        except (Exception, SystemExit) as error:
            cause = f"raised {type(error).__name__}: {first_line(error)}"
            raise MetricFailed(
                name, f"The {noun} {given} {cause}, for {reference.place}. Mend the function."
            ) from error
        if not isinstance(value, numbers.Real) or not math.isfinite(value):
            raise MetricFailed(
                name, f"The {noun} {given} gave {value!r} for {reference.place}. Return a finite number."
            )
        return float(value)

    checksum = hashlib.sha256(file.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
    return Metric(name, score, f"the mean of {given}", built_in=False, checksum=checksum)


# The verdict compares each reply with many rows.
_remembered = functools.lru_cache(maxsize=4096)


@_remembered
def _answer(text: str) -> str:
    return REASONING.sub("", text)


@_remembered
def _last_number(text: str) -> Decimal | None:
    found = NUMBER.findall(text.replace("\u2212", "-"))
    return Decimal(found[-1].replace(",", "")) if found else None


@_remembered
def _canonical(text: str) -> str | None:
    """As text, since in Python True equals 1. None if it is not JSON."""

    def whole_if_it_can(digits: str) -> float:
        return int(value) if (value := float(digits)).is_integer() else value

    try:
        return json.dumps(json.loads(text, parse_float=whole_if_it_can), sort_keys=True)
    except (ValueError, RecursionError):
        return None


@_remembered
def _grams(text: str) -> Counter[object]:
    words = WORD.findall(text.casefold())
    return Counter([*words, *itertools.pairwise(words)])
