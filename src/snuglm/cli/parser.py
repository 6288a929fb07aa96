"""Turns a command's settings dataclass into flags, help and a TOML reader."""

import argparse
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from snuglm.config.settings import REQUIRED, Setting, build, flag, settings_of
from snuglm.core.errors import UserError


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


@dataclass(frozen=True)
class Invocation:
    settings: Any
    json: bool


def parse(command: str, summary: str, cls: type, arguments: list[str]) -> Invocation:
    parser = Parser(prog=f"snug {command}", description=summary, allow_abbrev=False)
    groups: dict[type, Any] = {cls: parser}
    for item in settings_of(cls):
        if item.group not in groups:
            groups[item.group] = parser.add_argument_group(
                (item.group.__doc__ or "").splitlines()[0].rstrip(".")
            )
        _add(groups[item.group], item)
    parser.add_argument(
        "--config", type=Path, metavar="FILE.toml", help="Read settings from a file; flags win."
    )
    parser.add_argument("--json", action="store_true", help="Print the result as one JSON object.")
    parser.add_argument("--debug", action="store_true", help="Show the traceback of an error.")
    values = vars(parser.parse_intermixed_args(arguments))
    config, as_json, _ = values.pop("config"), values.pop("json"), values.pop("debug")
    given = {name: value for name, value in values.items() if value not in (None, [])}
    return Invocation(build(cls, (_read_config(config, cls) if config else {}) | given), as_json)


def _add(group: Any, item: Setting) -> None:
    shown = item.default not in (None, (), REQUIRED, "") and item.kind is not bool
    text = (item.help + (f" Default: {item.default}." if shown else "")).replace("%", "%%")
    metavar = (
        item.metavar or "|".join(item.choices) or {int: "N", float: "X"}.get(item.kind, item.name.upper())
    )
    if item.positional:
        group.add_argument(item.name, nargs="*" if item.many else "?", metavar=metavar, help=text)
    elif item.kind is bool:
        group.add_argument(flag(item.name), action=argparse.BooleanOptionalAction, help=text)
    elif item.many:
        # `--data A B` takes a list; an optional list repeats its flag, so that it cannot swallow a SOURCE.
        count = "+" if item.default is REQUIRED or metavar.endswith("...") else 1
        one = metavar.removesuffix("...")
        group.add_argument(flag(item.name), action="extend", nargs=count, metavar=one, help=text)
    else:
        group.add_argument(flag(item.name), metavar=metavar, help=text)


def _read_config(path: Path, cls: type) -> dict[str, Any]:
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read the settings in {path}: {error}") from error
    values = {key.replace("-", "_"): value for key, value in table.items()}
    known = {item.name: item for item in settings_of(cls)}
    for name, value in values.items():
        if name not in known:
            raise UserError(f"{path}: unknown key {name!r}. Keys are flag names: {', '.join(known)}.")
        try:
            known[name].convert(value)
        except UserError as error:
            raise UserError(f"{path}: {error}") from error
    return values
