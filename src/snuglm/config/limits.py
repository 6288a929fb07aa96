"""The most that a model's own settings may ask for. Each is well above any real model's."""

import re
from typing import Any

from snuglm.core.errors import UserError

MOST_NESTING = 32
# By the name of a setting. The first that matches counts, and other settings are no sizes.
MOST = {
    r"(.*_)?(layers?|blocks|depth)": 1024,
    r"(.*_)?experts": 2**14,
    r"(.*_)?(heads?|groups)": 2**12,
    r".*vocab_size.*": 2**24,
    r".*(position|window|context|seq_len|length).*": 2**31,
    r".*_(size|dim|rank|width|inner|embd|model|state|conv|kernel)": 2**24,
}


def check_limits(values: Any, place: object, name: str = "", depth: int = 0) -> None:
    """Of config.json, before anything is built from it."""
    if depth > MOST_NESTING:
        raise UserError(
            f"{place} is nested over {MOST_NESTING} deep, which is the limit. Choose another model."
        )
    if isinstance(values, dict | list):
        for key, value in values.items() if isinstance(values, dict) else ((name, each) for each in values):
            check_limits(value, place, str(key), depth + 1)
    elif isinstance(values, int | float):
        most = next((most for pattern, most in MOST.items() if re.fullmatch(pattern, name)), None)
        if most and values > most:
            raise UserError(
                f"{place}: {name} is {values:,}, and the limit is {most:,}. Mend it, or choose another model."
            )
