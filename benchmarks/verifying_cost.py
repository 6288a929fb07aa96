"""Does verifying take under 2% of a run?

    python benchmarks/verifying_cost.py [--minutes 1]

A pretraining run at default settings, with a folder hub, is paused and goes on. All the processor time that
any thread spends on checksums, on reading tokens and on the run's record counts, against the wall clock.
"""

import argparse
import collections
import functools
import hashlib
import tempfile
import threading
import time
from pathlib import Path

from running import verdict

import snuglm
from snuglm.data.text.checked_shard import CheckedShard
from snuglm.store.run import RunFolder

TIMED = (
    (CheckedShard, "read"),
    (CheckedShard, "verify"),
    (RunFolder, "make_whole"),
    (RunFolder, "record"),
    (hashlib, "file_digest"),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--minutes", type=float, default=1)
    minutes, spent, lock = parser.parse_args().minutes, collections.Counter(), threading.Lock()

    def timed(name: str, function: object) -> object:
        @functools.wraps(function)
        def call(*arguments: object, **options: object) -> object:
            began = time.thread_time()
            try:
                return function(*arguments, **options)
            finally:
                with lock:
                    spent[name] += time.thread_time() - began

        return call

    with tempfile.TemporaryDirectory() as scratch:
        data = snuglm.prepare(out=Path(scratch, "data"), vocab_size=4096).path
        for owner, name in TIMED:
            setattr(owner, name, timed(name, getattr(owner, name)))
        began, flags = (
            time.perf_counter(),
            {"out": Path(scratch, "run"), "hub": f"{scratch}/hub", "minutes": minutes},
        )
        for pause in (100, None):
            snuglm.train(data, until_step=pause, report=lambda event: None, **flags)
        share = spent.total() / (time.perf_counter() - began)
    print({name: round(seconds, 3) for name, seconds in spent.items()})
    print(f"Verifying: {share:.2%} of the run: {verdict(share < 0.02)}")


if __name__ == "__main__":
    main()
