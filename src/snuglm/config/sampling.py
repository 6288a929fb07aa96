"""How the next token is chosen."""

from dataclasses import dataclass

from snuglm.config.settings import setting


@dataclass(frozen=True)
class Sampling:
    """Sampling."""

    max_tokens: int = setting(256, "Most tokens to generate.", minimum=1)
    temperature: float = setting(0.8, "0 always takes the likeliest token.", metavar="T", minimum=0)
    top_k: int = setting(50, "Choose among this many likeliest tokens; 0 for all.", minimum=0)
    top_p: float = setting(
        1.0, "Choose among the likeliest tokens that make up this share.", metavar="P", above=0, maximum=1
    )
    seed: int | None = setting(None, "Makes sampling repeatable.", minimum=0, maximum=2**62)
