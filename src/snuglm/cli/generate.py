"""snug generate"""

import sys
from typing import TYPE_CHECKING

from snuglm.config.model_jobs import GenerateJob
from snuglm.core.units import counted

if TYPE_CHECKING:
    from snuglm.infer.generate import Generated
    from snuglm.infer.prompts import Replies

Settings = GenerateJob


def show(result: "Generated | Replies") -> None:
    from snuglm.infer.prompts import Replies

    if isinstance(result, Replies):
        rate = f", at {result.tokens_per_second:,.0f} tokens a second" if result.tokens else ""
        print(f"{result.out} has the replies to {counted(result.rows, 'row')}{rate}.")
        if cut := round(result.rows * (1 - result.stopped)):
            print(f"--max-tokens or the context cut off {cut:,} of them.")
        return
    print(flush=True)  # The text has been streamed already.
    ending = "" if result.stopped else ", cut off by --max-tokens or the context"
    print(f"[{result.tokens:,} tokens at {result.tokens_per_second:,.0f} a second{ending}]", file=sys.stderr)
