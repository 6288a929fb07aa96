"""How the next token is chosen."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from snuglm.config.settings import setting, settings_of
from snuglm.core.errors import UserError
from snuglm.core.seeds import derive

# For what neither the user nor the model's generation_config.json says.
DEFAULTS = {"temperature": 0.8, "top_k": 50, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}


def _inherited(name: str, help: str, **limits: Any) -> Any:
    return setting(None, f"{help} Default: the model's own, or {DEFAULTS[name]}.", **limits)


@dataclass(frozen=True)
class Sampling:
    """Sampling."""

    max_tokens: int = setting(256, "Most tokens to generate.", minimum=1)
    temperature: float | None = _inherited(
        "temperature", "0 always takes the likeliest token.", metavar="T", minimum=0
    )
    top_k: int | None = _inherited("top_k", "Choose among this many likeliest tokens; 0 for all.", minimum=0)
    top_p: float | None = _inherited(
        "top_p", "Choose among the likeliest tokens that make up this share.", metavar="P", above=0, maximum=1
    )
    seed: int | None = setting(None, "Makes sampling repeatable.", minimum=0, maximum=2**62)
    min_p: float | None = _inherited(
        "min_p", "Leave out tokens under this share of the likeliest.", metavar="P", minimum=0, maximum=1
    )
    repetition_penalty: float | None = _inherited(
        "repetition_penalty",
        "Above 1, tokens of the prompt and the reply become less likely.",
        minimum=0.01,
        maximum=100,
    )
    presence_penalty: float = setting(
        0.0, "Taken from the logit of each token that the reply has used.", minimum=-2, maximum=2
    )
    frequency_penalty: float = setting(0.0, "Likewise, once for each use.", minimum=-2, maximum=2)
    stop: tuple[str, ...] = setting((), "End the reply before this text. Can be repeated.", metavar="TEXT")

    def __post_init__(self) -> None:
        if "" in self.stop:
            raise UserError("--stop is empty, which would end every reply at once. Give some text.")

    def with_defaults(self, model: Mapping[str, float]) -> "Sampling":
        """What was not given becomes the model's own value, unless no flag could have that value."""
        taken = {}
        for item in settings_of(Sampling):
            if item.name in model and getattr(self, item.name) is None:
                with contextlib.suppress(UserError):
                    taken[item.name] = item.convert(model[item.name])
        return replace(self, **taken)

    def numbered(self, number: int) -> "Sampling":
        """For one of several replies, which must not all draw the same numbers."""
        return replace(self, seed=derive(self.seed, number)) if number and self.seed is not None else self

    def value(self, name: str) -> float:
        given = getattr(self, name)
        return DEFAULTS[name] if given is None else given
