"""snug generate"""

import sys
from typing import TYPE_CHECKING

from snuglm.config.model_jobs import GenerateJob

if TYPE_CHECKING:
    from snuglm.infer.generate import Generated

Settings = GenerateJob


def show(result: "Generated") -> None:
    """The text has been streamed already."""
    print(flush=True)
    ending = "" if result.stopped else ", cut off by --max-tokens or the context"
    print(f"[{result.tokens:,} tokens at {result.tokens_per_second:,.0f} a second{ending}]", file=sys.stderr)
