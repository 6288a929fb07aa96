"""The ways of training, one file each. They import torch only inside functions, to keep help instant."""

from snuglm.core.errors import UserError
from snuglm.methods.dpo import Dpo
from snuglm.methods.grpo import Grpo
from snuglm.methods.pretrain import Pretraining
from snuglm.methods.sft import Sft
from snuglm.methods.tune import TuneSft
from snuglm.methods.tune_text import TuneText
from snuglm.training.method import Method

METHODS: list[type[Method]] = [
    Pretraining,
    Sft,
    TuneSft,
    TuneText,
    Dpo,
    Grpo,
]


def by_command() -> dict[str, type[Method]]:
    return {method.command: method for method in METHODS}


def method_named(name: str) -> type[Method]:
    """The method of a stored run."""
    for method in METHODS:
        if method.name == name:
            return method
    raise UserError(f"This run's method, {name!r}, is from a newer snuglm. Upgrade snuglm.")
