"""Sides that take turns step by step, so that a machine's changes of speed hit all alike."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence

MARK = "step: "


@contextlib.contextmanager
def side(command: Sequence[object], environment: Mapping[str, str] = {}) -> Iterator[Callable[[], list]]:
    """A function that has the process take one step, and returns what it says of it."""
    # snuglm asks PyTorch for huge pages, which make a peer's step up to 1.4 times as fast too.
    environment = {**os.environ, "THP_MEM_ALLOC_ENABLE": "1", **environment}
    pipe, words = subprocess.PIPE, [*map(str, command)]
    with subprocess.Popen(words, 1, stdin=pipe, stdout=pipe, env=environment, text=True) as child:

        def step() -> list:
            child.stdin.write("\n")
            line = next((line for line in child.stdout if line.startswith(MARK)), None)
            return json.loads((line or sys.exit(f"Failed: {' '.join(words)}")).removeprefix(MARK))

        yield step


def wait_for_turn() -> None:
    """In a side's process, which ends when the comparison does."""
    if not sys.stdin.readline():
        os._exit(0)


def end_turn(*figures: float) -> None:
    print(MARK + json.dumps(figures), flush=True)
