"""Commands for the user to paste."""

import re
import shlex
import sys
from collections.abc import Mapping
from typing import Any

from snuglm.config.settings import flag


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
        elif value is not None:
            for item in value if isinstance(value, tuple) else [value]:
                # After a space, a value that begins with a dash would be taken for a flag.
                separator = "=" if str(item).startswith("-") else " "
                words.append(f"{flag(name)}{separator}{quoted(item)}")
    return " ".join(words)
