"""Importing a large library without the collector walking it ever after."""

import gc
import importlib
import sys


def import_for_good(name: str) -> None:
    """Only in a process that has begun to keep objects from the collector, by `gc.freeze`."""
    if name in sys.modules or not (gc.isenabled() and gc.get_freeze_count()):
        return
    gc.disable()
    try:
        importlib.import_module(name)
        gc.freeze()
    finally:
        gc.enable()
