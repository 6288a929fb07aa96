"""How replies are scored."""

from dataclasses import dataclass

from snuglm.config.settings import setting


@dataclass(frozen=True)
class Scoring:
    """Scoring replies."""

    metric: tuple[str, ...] = setting(
        (),
        "exact, contains, number, json, overlap, or FILE.py:NAME for a function of (reply, row). "
        "The first decides the verdict. Default: one that suits the expected replies.",
        metavar="METRIC...",
    )
    max_tokens: int | None = setting(
        None,
        "Most tokens in a reply. Default: half as many again as the longest expected.",
        minimum=1,
        maximum=2**22,
    )
