"""An error's remedy as the line to paste: the command that failed, with other flags."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from snuglm.config.command_line import Command
from snuglm.core.errors import ELSEWHERE, SnugError
from snuglm.store.protected import is_protected
from snuglm.store.run import RunFolder


@contextlib.contextmanager
def with_remedies(command: Command, run: Path | None = None) -> Iterator[None]:
    """`run` is the folder of a command that trains."""
    try:
        yield
    except SnugError as error:
        lines = [str(error)]
        for purpose, changes in error.remedies:
            settled = _settled(changes, command, run)
            if "hub" in command.values.keys() & settled.keys() - changes.keys():
                purpose += " (add a --hub of its own)"
            lines += [f"To {purpose}, run:", f"  {command.line(settled)}"]
        error.args, error.remedies = ("\n".join(lines),), []
        raise


def _settled(changes: dict[str, Any], command: Command, run: Path | None) -> dict[str, Any]:
    changes = dict(changes)
    for name in [name for name, value in changes.items() if value == ELSEWHERE]:
        changes[name] = _unused(run if name == "out" and run else Path(command.values.get(name, name)))
        if name == "out" and run:  # These belong to the run that is there.
            changes = dict.fromkeys(("hub", "publish", "resume", "until_step", "reward_changed")) | changes
    return changes


def _unused(path: Path) -> Path:
    if not path.suffix and not is_protected(path / "x") and not is_protected(path):
        return RunFolder(path).unused_sibling()
    folder = Path() if is_protected(path) or is_protected(path / "x") else path.parent
    names = (folder / f"{path.stem}-{number}{path.suffix}" for number in itertools.count(2))
    return next(name for name in names if not name.exists())
