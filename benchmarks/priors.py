"""Do the priors still pay in a run as long as those for which the planner chooses each width?

    python benchmarks/priors.py DATA [--widths 256 384 512] [--share 1] [--device cuda]

DATA is from `snug prepare`. The two runs of a width have the same shape, batch and steps, and otherwise
each the defaults of a run by time. They run at once, since only their scores are compared.
"""

import argparse
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from running import snug

from snuglm.config.shape import Shape
from snuglm.data.text.shards import Dataset
from snuglm.plan import sizing

USUAL = 1.4  # Times the fewest tokens for which a size is chosen.


def compare(width: int, options: argparse.Namespace, scratch: Path) -> None:
    data = Dataset.open(options.data)
    specs = sizing.candidates(Shape(), data.tokenizer.vocab_size, None)
    spec = next(each for each in specs if each.width == width)
    tokens = options.share * USUAL * sizing.tokens_wanted(spec, priors=True)
    batch = max(1, round(sizing.batch_tokens(tokens) / spec.context))
    if tokens > sizing.FRESH_EPOCHS * data.train.tokens:
        sys.exit(f"Width {width} takes {tokens / 1e6:.0f}M tokens. Prepare at least half as many.")
    flags = ["--data", options.data, "--device", options.device, "--nproc", 1, "--seed", options.seed]
    flags += ["--width", width, "--layers", spec.layers, "--mlp", spec.mlp, "--context", spec.context]
    flags += [
        "--heads",
        spec.heads,
        "--no-compile",
        "--batch-size",
        batch,
        "--steps",
        round(tokens / batch / spec.context),
    ]

    # A default that --steps with --batch-size would turn off.
    short_first = ["--context-warmup", sizing.CONTEXT_WARMUP if batch <= sizing.SMALL_BATCH else 0]

    def train(choice: list) -> dict:
        return snug("train", *flags, *choice, "--out", scratch / f"{width}{choice[0]}")

    with ThreadPoolExecutor() as pool:
        on, off = pool.map(train, (["--priors"], ["--no-priors", *short_first]))
    print(
        f"{spec.layers} x {width}, after {on['tokens'] / 1e6:.1f}M tokens: "
        f"{on['val_bpb']:.3f} bits per byte with priors, {off['val_bpb']:.3f} without",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--widths", type=int, nargs="+", default=[256, 384, 512], choices=sizing.WIDTHS)
    parser.add_argument("--share", type=float, default=1.0, help="Of the usual tokens.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--folder", type=Path, help="Keep the runs here, so that a rerun continues them.")
    options = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // 2)))
    with tempfile.TemporaryDirectory() as scratch:
        for width in options.widths:
            compare(width, options, options.folder or Path(scratch))


if __name__ == "__main__":
    main()
