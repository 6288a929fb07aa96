"""A sandbox in which a chat template also cannot take unbounded time or memory."""

import contextlib
import functools
import re
import string
import threading
from collections.abc import Callable, Iterable, Sized
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

# Each is allowed beyond what the conversation's own size explains.
MOST_STEPS, MOST_CHARACTERS = 1_000_000, 10_000_000
MOST_SOURCE_CHARACTERS = 1_000_000
CHARACTERS_PER_STEP = 100
# Filters and methods that make a text or a list of a size that they are given.
SIZED_BY_ARGUMENT = (
    "center",
    "indent",
    "batch",
    "slice",
    "round",
    "tojson",
    "ljust",
    "rjust",
    "zfill",
    "expandtabs",
)
# Those that put one text into another, many times over.
MULTIPLYING = ("join", "replace", "wordwrap")
WIDE_PERCENT, WIDE_FIELD = re.compile(r"%(\(\w*\))?[-+ #\d.]*(\d{7}|\*)"), re.compile(r"\d{7}|\{")
_budget = threading.local()


def begin_render(size: Callable[[], tuple[int, int]]) -> None:
    """`size` gives the conversation's turns and characters. It is asked only if a limit comes near."""
    _budget.steps, _budget.printed, _budget.size = 0, 0, functools.cache(size)


def _spend(steps: int) -> None:
    _budget.steps += steps
    if _budget.steps > MOST_STEPS:
        turns, characters = _budget.size()
        if _budget.steps > MOST_STEPS + 10 * (turns**2 + characters):
            raise jinja2.TemplateError(f"it takes over {MOST_STEPS:,} steps, which is the limit")


def _check_size(size: float) -> None:
    if size > MOST_CHARACTERS and size > MOST_CHARACTERS + 10 * _budget.size()[1]:
        raise jinja2.TemplateError(
            f"it makes a value of over {MOST_CHARACTERS:,} characters, which is the limit"
        )


def _size(value: Any) -> int:
    return len(value) if isinstance(value, Sized) else value.bit_length() if isinstance(value, int) else 1


@jinja2.pass_context  # So that it is not worked out while compiling.
def _counted(context: Any, items: Iterable[Any], cost: int) -> Iterable[Any]:
    items = items if isinstance(items, Sized) else list(items)
    _spend(cost * _size(items))
    return items


@jinja2.pass_context
def _bounded(context: Any, value: Any) -> Any:
    if (size := _size(value)) > CHARACTERS_PER_STEP:
        _check_size(size)
        _spend(size // CHARACTERS_PER_STEP**2)
    return value


def _has_wide_field(pattern: str) -> bool:
    with contextlib.suppress(ValueError):  # Its braces are no fields.
        if any(
            WIDE_FIELD.search(spec or "")
            for _, name, spec, _ in string.Formatter().parse(pattern)
            if '"' not in (name or "")
        ):
            return True
    return bool(WIDE_PERCENT.search(pattern))


@jinja2.pass_context
def _printed(context: Any, value: Any) -> Any:
    _budget.printed += _size(value)
    _check_size(_budget.printed)
    return value


def _check_arguments(name: str, subject: Any, arguments: Iterable[Any]) -> None:
    if name == "format" and isinstance(subject, str) and _has_wide_field(subject):
        _check_size(float("inf"))
    for argument in arguments:
        if name in SIZED_BY_ARGUMENT and isinstance(argument, int):
            _check_size(argument * (1 + str(subject).count("\n")))
        elif name in MULTIPLYING and isinstance(argument, Sized):
            _check_size(len(argument) * _size(subject) / CHARACTERS_PER_STEP)


class _Metered(NodeTransformer):
    def generic_visit(self, node: Any, *others: Any, **options: Any) -> Any:
        node = super().generic_visit(node, *others, **options)
        if isinstance(node, nodes.For | nodes.Macro):
            text = sum(len(each.data) for each in node.find_all(nodes.TemplateData))
            cost = nodes.Const(1 + text // CHARACTERS_PER_STEP)
            if isinstance(node, nodes.For):
                node.iter = nodes.Filter(node.iter, "_counted", [cost], [], None, None)
            else:
                node.body.insert(
                    0, nodes.ExprStmt(nodes.Filter(nodes.Const(" "), "_counted", [cost], [], None, None))
                )
        elif isinstance(node, nodes.Assign):
            node.node = nodes.Filter(node.node, "_bounded", [], [], None, None)
        return node


class LimitedEnvironment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "%"})

    def limited(self, source: str) -> jinja2.Template:
        if len(source) > MOST_SOURCE_CHARACTERS:
            raise jinja2.TemplateError(
                f"it has over {MOST_SOURCE_CHARACTERS:,} characters, which is the limit"
            )
        self.optimized, self.finalize = False, _printed
        self.globals.pop("lipsum", None)
        for name in self.filters.keys() & {*SIZED_BY_ARGUMENT, *MULTIPLYING, "format"}:
            self.filters[name] = _checking(name, self.filters[name])
        self.filters |= {"_counted": _counted, "_bounded": _bounded}
        tree = _Metered().visit(self.parse(source))
        return self.from_string(tree.set_environment(self).set_lineno(1))

    def call(self, context: Any, function: Any, /, *arguments: Any, **options: Any) -> Any:
        _spend(1)
        method = getattr(function, "__wrapped__", function)
        if isinstance(subject := getattr(method, "__self__", None), str):
            _check_arguments(method.__name__, subject, arguments)
        return _bounded(context, super().call(context, function, *arguments, **options))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "%":
            _check_arguments("format", left, ())
        elif isinstance(left, int) and isinstance(right, int):
            _check_size(1000 * (_size(left) * right if operator == "**" else _size(left) + _size(right)))
        elif isinstance(left, int) or isinstance(right, int):
            _check_size(left * _size(right) if isinstance(left, int) else _size(left) * right)
        return super().call_binop(context, operator, left, right)


def _checking(name: str, function: Any) -> Any:
    skipped = int(hasattr(function, "jinja_pass_arg"))  # Its first argument is then Jinja's own.

    @functools.wraps(function)
    def checked(*arguments: Any, **options: Any) -> Any:
        _check_arguments(name, arguments[skipped], (*arguments[skipped + 1 :], *options.values()))
        return function(*arguments, **options)

    return checked
