"""The errors a user is meant to read. Each message gives the cause and the remedy."""

import importlib
from types import ModuleType
from typing import Any, Self

# In a remedy, a place beside the one that was given, which is not in use.
ELSEWHERE = "<elsewhere>"


class SnugError(Exception):
    """A failure that is not the input's fault, such as a full disk."""

    exit_code = 1

    def __init__(self, *arguments: object) -> None:
        super().__init__(*arguments)
        self.remedies: list[tuple[str, dict[str, Any]]] = []

    def advising(self, purpose: str, /, **changes: Any) -> Self:
        """Offer the same command with other flags, which the front spells out. None drops a flag."""
        self.remedies.append((purpose, changes))
        return self


class UserError(SnugError):
    """Bad flags or bad input."""

    exit_code = 2


class OutOfMemory(SnugError):
    """The device ran out of memory; smaller execution settings may still work."""


def described(error: SnugError) -> dict[str, Any]:
    """For another process, which makes it again with `revived`."""
    kind = "memory" if isinstance(error, OutOfMemory) else "user" if isinstance(error, UserError) else "known"
    return {"error": str(error), "kind": kind, "remedies": error.remedies}


def revived(description: dict[str, Any]) -> SnugError:
    error = {"memory": OutOfMemory, "user": UserError, "known": SnugError}[description["kind"]](
        description["error"]
    )
    error.remedies = description.get("remedies", [])
    return error


class Stopped(BaseException):
    """A signal asked the process to end, at a point where there is nothing to save."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = signal


def first_line(error: BaseException) -> str:
    """Libraries' messages can run to pages."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else ""


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional library, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"{purpose} needs the {module.partition('.')[0]} package. "
            f"In the snuglm checkout, run: pip install '.[{extra}]'"
        ) from error
