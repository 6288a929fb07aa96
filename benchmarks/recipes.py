"""What do the ways of saving memory cost in quality? The same small model, data and steps under each.

python benchmarks/recipes.py [SOURCE...] [--steps 1000]
"""

import argparse
import tempfile
from pathlib import Path

from running import snug, verdict

RECIPES = [
    "--optimizer muon",
    "--optimizer muon --weights-dtype bf16",
    "--optimizer adamw",
    "--optimizer lion",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sources", nargs="*", help="Default: Python's standard library.")
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        data, losses = Path(scratch, "data"), []
        snug("prepare", *options.sources, "--out", data, "--vocab-size", 2048)
        for number, recipe in enumerate(RECIPES):
            shared = ["--preset", "tiny", "--batch-size", 8, "--steps", options.steps, "--data", data]
            run = snug("train", *shared, *recipe.split(), "--out", Path(scratch, str(number)))
            losses.append(run["val_loss"])
            change = losses[-1] / losses[0] - 1
            print(
                f"{recipe:40}loss {losses[-1]:.3f} ({change:+.1%}), {run['val_bpb']:.3f} bits per byte",
                flush=True,
            )
    print(f"bf16 weights within 1% of fp32: {verdict(abs(losses[1] / losses[0] - 1) < 0.01)}")


if __name__ == "__main__":
    main()
