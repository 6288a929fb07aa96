"""The errors a user is meant to read. Each message gives the cause and the remedy."""

import importlib
from types import ModuleType


class SnugError(Exception):
    """A failure that is not the input's fault, such as a full disk."""

    exit_code = 1


class UserError(SnugError):
    """Bad flags or bad input."""

    exit_code = 2


class OutOfMemory(SnugError):
    """The device ran out of memory; smaller execution settings may still work."""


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
