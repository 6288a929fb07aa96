"""Settings are declared once, as dataclass fields; flags, TOML keys and keyword arguments follow from them.

A field whose type is itself a dataclass is a group. Names are flat: `--micro-batch`, `micro_batch = 4`.
"""

import dataclasses
import difflib
import math
import os
import types
import typing
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from snuglm.core.errors import UserError
from snuglm.core.units import parse_size

T = TypeVar("T")
REQUIRED: Any = MISSING
# For a setting with no maximum of its own: a cap or a rate, which costs nothing for being large.
LARGEST: dict[type, float] = {int: 2**63 - 1, float: 1e30}


def setting(
    default: Any,
    help: str,
    *,
    metavar: str | None = None,
    positional: bool = False,
    minimum: float | None = None,
    above: float | None = None,
    maximum: float | None = None,
) -> Any:
    """Declare a setting. With the metavar SIZE it accepts `8GiB` and holds bytes."""
    metadata = {"help": help, "metavar": metavar, "positional": positional}
    return dataclasses.field(
        default=default, metadata=metadata | {"minimum": minimum, "above": above, "maximum": maximum}
    )


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Setting:
    """One declared setting, with its annotation taken apart."""

    name: str
    group: type
    kind: type
    many: bool
    choices: tuple[str, ...]
    default: Any
    help: str
    metavar: str | None = None
    positional: bool = False
    minimum: float | None = None
    above: float | None = None
    maximum: float | None = None

    @property
    def label(self) -> str:
        return (self.metavar or self.name.upper()) if self.positional else flag(self.name)

    def convert(self, value: Any) -> Any:
        if not self.many:
            return self._convert_one(value)
        return tuple(map(self._convert_one, value if isinstance(value, list | tuple) else [value]))

    def _convert_one(self, value: Any) -> Any:
        if self.choices and value not in self.choices:
            raise UserError(f"{self.label} cannot be {value!r}. Choose from: {', '.join(self.choices)}.")
        if self.kind in (int, float):
            return self._convert_number(value)
        if self.kind is bool:
            if not isinstance(value, bool):
                raise UserError(f"{self.label} must be true or false, not {value!r}.")
            return value
        if not isinstance(value, str | os.PathLike):
            raise UserError(f"{self.label} must be text, not {value!r}.")
        return Path(os.path.expanduser(value)) if self.kind is Path else os.fspath(value)

    def _convert_number(self, value: Any) -> float:
        if self.metavar == "SIZE" and isinstance(value, str):
            value = parse_size(value)
        try:
            number = self.kind(value)
            exact = math.isfinite(number) and (isinstance(value, str) or number == value)
        except (TypeError, ValueError, OverflowError):
            exact = False
        if not exact or isinstance(value, bool):
            wanted = "a whole number" if self.kind is int else "a number"
            raise UserError(f"{self.label} must be {wanted}, not {value!r}.")
        if self.minimum is not None and number < self.minimum:
            raise UserError(f"{self.label} must be at least {self.minimum}, not {value}.")
        if self.above is not None and number <= self.above:
            raise UserError(f"{self.label} must be more than {self.above}, not {value}.")
        if number > (most := LARGEST[self.kind] if self.maximum is None else self.maximum):
            raise UserError(f"{self.label} must be at most {most}, not {value}.")
        return number


def settings_of(cls: Any) -> Iterator[Setting]:
    """Every setting of a dataclass and of its groups, in the order declared."""
    for field in dataclasses.fields(cls):
        hint: Any = field.type
        if dataclasses.is_dataclass(hint):
            yield from settings_of(hint)
            continue
        if typing.get_origin(hint) in (typing.Union, types.UnionType):
            hint = typing.get_args(hint)[0]
        many = typing.get_origin(hint) is tuple
        if many:
            hint = typing.get_args(hint)[0]
        choices = typing.get_args(hint) if typing.get_origin(hint) is Literal else ()
        yield Setting(
            field.name, cls, str if choices else hint, many, choices, field.default, **field.metadata
        )


def build(cls: type[T], values: Mapping[str, Any]) -> T:
    """Check flat values and fill a dataclass with them. None means not given."""
    known = {item.name: item for item in settings_of(cls)}
    for name in values:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"The settings are: {', '.join(known)}."
            raise UserError(f"Unknown setting {name!r}. {hint}")
    given = {name: known[name].convert(value) for name, value in values.items() if value is not None}
    for name, item in known.items():
        if item.default is REQUIRED and given.get(name, ()) == ():
            raise UserError(f"{item.label} is required: {item.help}")
    return _fill(cls, given)


def _fill(cls: Any, given: Mapping[str, Any]) -> Any:
    arguments = {}
    for field in dataclasses.fields(cls):
        if dataclasses.is_dataclass(field.type):
            arguments[field.name] = _fill(field.type, given)
        elif field.name in given:
            arguments[field.name] = given[field.name]
    return cls(**arguments)


def given_values(settings: Any) -> dict[str, Any]:
    """The inverse of `build`: the flat values that differ from their defaults."""
    values: dict[str, Any] = {}
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if dataclasses.is_dataclass(value):
            values |= given_values(value)
        elif value != field.default:
            values[field.name] = value
    return values
