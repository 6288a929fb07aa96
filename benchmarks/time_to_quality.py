"""Does transformers, given several times as long, reach the held-out bits per byte of `snug train`?

    python benchmarks/time_to_quality.py [SOURCE...] [--minutes 2] [--times 8] [--same-shape]

snuglm gets no flag but the budget, and its start-up counts. The baseline gets the shape and rate that suit
its own budget, or with --same-shape, snuglm's shape. Both are scored on all the held-out text.
"""

import argparse
import json
import math
import sys
import tempfile
from pathlib import Path

import torch
from baseline import bits_per_byte
from running import measured, snug, verdict
from transformers import AutoModelForCausalLM

from snuglm.data.batches import TextBatches
from snuglm.data.shards import Dataset

# Up to so many seconds on two cores: layers, width and rate.
BASELINES = {240: (2, 64, 2.5e-3), 720: (2, 128, 2e-3), math.inf: (3, 128, 2e-3)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sources", nargs="*", help="Default: Python's standard library.")
    parser.add_argument("--minutes", type=float, default=2)
    parser.add_argument("--times", type=float, default=8, help="0 leaves the baseline out.")
    parser.add_argument("--vocab-size", type=int, default=4096)
    parser.add_argument("--same-shape", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        data, run, export = (Path(scratch, name) for name in ("data", "run", "export"))
        snug("prepare", *options.sources, "--out", data, "--vocab-size", options.vocab_size)
        ours = snug("train", "--data", data, "--out", run, "--minutes", options.minutes)
        snug("export", run, "--out", export)
        # Through transformers too, so that one scorer serves both sides.
        held_out = TextBatches(Dataset.open(data), 1, 256, 0)
        score = bits_per_byte(AutoModelForCausalLM.from_pretrained(export), held_out, torch.device("cpu"))
        spec = json.loads((run / "run.json").read_text())["spec"]
        show("snuglm", score, ours["seconds"], spec["layers"], spec["width"], ours)
        if not options.times:
            return
        seconds = 60 * options.minutes * options.times
        layers, width, rate = next(shape for limit, shape in BASELINES.items() if seconds <= limit)
        if options.same_shape:
            layers, width = spec["layers"], spec["width"]
        flags = ["--seconds", seconds, "--layers", layers, "--width", width, "--lr", rate]
        theirs = measured(sys.executable, Path(__file__).with_name("baseline.py"), data, *flags)
    show("transformers", theirs["val_bpb"], seconds, layers, width, theirs)
    print(f"Ahead of transformers at {options.times:g} times the time: {verdict(score <= theirs['val_bpb'])}")


def show(name: str, score: float, seconds: float, layers: int, width: int, run: dict) -> None:
    print(
        f"{name:13}{score:.3f} bits per byte in {seconds:.0f} s: {layers} x {width}, {run['step']:,} steps, "
        f"{run['tokens_per_second']:,.0f} tokens/s, {run['peak_memory_bytes'] / 2**20:.0f} MiB",
        flush=True,
    )


if __name__ == "__main__":
    main()
