"""Commands for the user to paste."""

import re
import shlex
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from snuglm.config.settings import flag, given_values, settings_of
from snuglm.core.files import to_plain
from snuglm.core.units import typed_size


def quoted(path: object) -> str:
    """A path as one word of a command to paste. cmd.exe knows no single quotes."""
    text = str(path)
    if sys.platform == "win32":
        return text if re.fullmatch(r"[\w.:/\\-]+", text) else f'"{text}"'
    return shlex.quote(text)


def as_flags(values: Mapping[str, Any]) -> str:
    """Flat settings, as `given_values` returns them, in the words that the parser reads back."""
    words = []
    for name, value in values.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        elif name == "memory_limit" and isinstance(value, int):
            words.append(f"{flag(name)} {typed_size(value)}")
        elif value is not None:
            for item in value if isinstance(value, tuple | list) else [value]:
                # After a space, a value that begins with a dash would be taken for a flag.
                separator = "=" if str(item).startswith("-") else " "
                words.append(f"{flag(name)}{separator}{quoted(item)}")
    return " ".join(words)


@dataclass(frozen=True)
class Command:
    """What the user asked for, as plain data."""

    name: str
    positional: list[str]
    values: dict[str, Any]

    @classmethod
    def of(cls, name: str, job: Any) -> "Command":
        positional = [item.name for item in settings_of(type(job)) if item.positional]
        return cls(name, positional, to_plain(given_values(job)))

    def line(self, changes: Mapping[str, Any]) -> str:
        """With other values. None drops a flag."""
        flags, words = self.values | dict(changes), list[str]()
        for name in self.positional:
            value = flags.pop(name, None) or []
            words += map(quoted, value if isinstance(value, tuple | list) else [value])
        return " ".join(filter(None, ["snug", self.name, *words, as_flags(flags)]))
