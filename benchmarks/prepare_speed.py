"""Is `snug prepare --tokenizer`, from start-up to synced shards, 2.5 times as fast as encoding alone?

    python benchmarks/prepare_speed.py [SOURCE...] [--rounds 3]

The other side is `tokenizers.encode_batch_fast` on text that is already in memory. They run in turns.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tokenizers

from snuglm.data.read.readers import read_documents
from snuglm.data.text.shards import Dataset


def prepare(*arguments: object) -> float:
    began = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "snuglm", "prepare", *map(str, arguments)], check=True, capture_output=True
    )
    return time.perf_counter() - began


def whole_documents(sources: list[str]) -> list[str]:
    documents: list[str] = []
    for text, continues in read_documents(sources):
        documents.append(documents.pop() + text if continues else text)
    return list(dict.fromkeys(documents))


def stored_documents(data: Dataset) -> list[list[int]]:
    ids = np.concatenate([split.read(0, split.tokens) for split in (data.train, data.val)])
    return [part[1:].tolist() for part in np.split(ids, np.flatnonzero(ids == data.tokenizer.start_id))[1:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="*", help="Many documents. Default: Python's standard library.")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    texts = whole_documents(options.sources)
    with tempfile.TemporaryDirectory() as scratch:
        first = Path(scratch, "first")
        seconds = prepare(*options.sources, "--out", first)
        print(
            f"{sum(len(text.encode()) for text in texts) / 1e6:.1f} MB; with a new tokenizer: {seconds:.2f} s"
        )
        library = tokenizers.Tokenizer.from_file(str(first / "tokenizer.json"))
        library.encode_special_tokens = True
        ratios = []
        for turn in range(options.rounds):
            out = Path(scratch, str(turn))
            ours = prepare(*options.sources, "--out", out, "--tokenizer", first)
            began = time.perf_counter()
            encoded = library.encode_batch_fast(texts, add_special_tokens=False)
            theirs = time.perf_counter() - began
            expected = [item.ids for item in encoded]
            del encoded  # Freeing these takes time, which the next round should not be charged.
            ratios.append(theirs / ours)
            print(f"prepare {ours:.2f} s, encode_batch_fast {theirs:.2f} s: x{ratios[-1]:.2f}", flush=True)
        identical = sorted(stored_documents(Dataset.open(out))) == sorted(expected)
    print(f"median x{statistics.median(ratios):.2f}; identical ids: {identical}")
    sys.exit(0 if identical and statistics.median(ratios) >= 2.5 else "A target was missed.")


if __name__ == "__main__":
    main()
