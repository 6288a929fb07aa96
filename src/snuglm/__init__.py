"""Train a language model on the machine you actually have.

The names in `__all__` are the public API, and load when first used. Everything else may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from snuglm.api import auto, chat, evaluate, export, generate, load, prepare, serve, sft, train, tune
    from snuglm.core.errors import SnugError, UserError
    from snuglm.runtime.meter import StepMeter
    from snuglm.store.checkpoint_store import CheckpointStore

__all__ = [
    "CheckpointStore",
    "SnugError",
    "StepMeter",
    "UserError",
    "auto",
    "chat",
    "evaluate",
    "export",
    "generate",
    "load",
    "prepare",
    "serve",
    "sft",
    "train",
    "tune",
]

_HOMES = {
    "CheckpointStore": "store.checkpoint_store",
    "SnugError": "core.errors",
    "StepMeter": "runtime.meter",
    "UserError": "core.errors",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'snuglm' has no attribute {name!r}")
    return getattr(importlib.import_module(f"snuglm.{_HOMES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return __all__
