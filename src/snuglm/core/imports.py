"""Importing a large library without the collector walking it ever after."""

import gc
import importlib
import sys

_owns_process = False


def own_the_process() -> None:
    """Never in a user's program: its cycles that are alive at an import would never be freed."""
    global _owns_process
    _owns_process = True


def import_for_good(name: str) -> None:
    """Does nothing unless the process is snuglm's own."""
    if name in sys.modules or not _owns_process:
        return
    gc.disable()
    try:
        importlib.import_module(name)
        gc.freeze()
    finally:
        gc.enable()
