"""Patterns as in .gitignore, for a walk that asks about each folder before it enters."""

import re
from collections.abc import Iterable

from pathspec import GitIgnoreSpec

# pathspec also matches a path by the folders above it, and then ranks the patterns otherwise than git:
# `!*/` would not undo `*`. With this after each pattern and path, only the last name can match.
_END = "\x01"
_PATTERN = re.compile(r"(.*?(?:\\ )?)(/?)\s*", re.DOTALL)


class IgnoreRules:
    """A folder's path ends in `/`."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._spec = GitIgnoreSpec.from_lines([_ended(pattern) for pattern in patterns if pattern.strip()])

    def verdict(self, path: str) -> bool | None:
        """Whether the last pattern that matches it leaves it out. None if none does."""
        if not self._spec:
            return None
        return self._spec.check_file(path.rstrip("/") + _END + "/" * path.endswith("/")).include


def upwards(path: str) -> list[str]:
    """The path, and then each folder above it that has a name."""
    folders = re.finditer("([^/]+)/(?=.)", path)
    return [path, *reversed([path[: each.end()] for each in folders if each[1] not in (".", "..")])]


def _ended(pattern: str) -> str:
    name, slash = _PATTERN.fullmatch(pattern).groups()  # type: ignore[union-attr]
    return name + "/*" * (name.removeprefix("!").rpartition("/")[2] == "**") + _END + slash
