"""Does `plan` predict the operating system's peak resident size, and the speed, of `train` on a CPU?

    python benchmarks/plan_accuracy.py [--largest-gib 12.5]

Targets: memory within 5% at the median and 10% at worst; speed within 25%.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from running import GIB, snug, verdict

# The vocabulary, and the flags that both commands get.
CASES = [
    (2048, "--layers 4 --width 256 --context 256 --batch-size 8"),
    (32768, "--layers 2 --width 320 --context 512 --batch-size 4 --optimizer adamw"),
    (2048, "--layers 24 --width 128 --context 1024 --batch-size 2 --optimizer lion"),
    (8192, "--preset 15m --batch-size 4"),
    (8192, "--preset 30m --batch-size 4 --micro-batch 2 --optimizer adamw --dropout 0.1"),
    (8192, "--preset 30m --context 2048 --batch-size 1 --grad-checkpoint"),
    (32768, "--layers 3 --width 1024 --context 256 --batch-size 2 --tie --weights-dtype bf16"),
    (8192, "--preset 60m --batch-size 1 --window-pattern SSSL --optimizer lion"),
    (32768, "--preset 135m --context 512 --batch-size 1 --optimizer adamw"),
    (8192, "--preset 385m --context 128 --batch-size 1 --optimizer lion --in-backward --grad-checkpoint"),
    (8192, "--preset 385m --context 256 --batch-size 1 --optimizer adamw --grad-checkpoint"),
    (8192, "--preset 750m --context 128 --batch-size 1 --optimizer adamw"),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--largest-gib", type=float, default=12.5)
    largest = parser.parse_args().largest_gib * GIB
    memory_errors, speed_errors = [], []
    with tempfile.TemporaryDirectory() as scratch:
        for vocabulary, flags in CASES:
            data = Path(scratch, f"data-{vocabulary}")
            if not data.exists():
                snug("prepare", "--out", data, "--vocab-size", vocabulary)
            shared = ["--data", data, *flags.split(), "--device", "cpu", "--no-compile", "--steps", 4]
            plan = snug("plan", *shared)
            if plan["peak_memory_bytes"] > largest:
                continue
            with tempfile.TemporaryDirectory() as out:
                run = snug("train", *shared, "--out", out)
            memory_errors.append(plan["peak_memory_bytes"] / run["rss"] - 1)
            speed_errors.append(plan["tokens_per_second"] / run["tokens_per_second"] - 1)
            errors = f"memory {memory_errors[-1]:+6.1%}  speed {speed_errors[-1]:+6.1%}"
            print(f"{run['rss'] / GIB:5.2f} GiB  {errors}  vocabulary {vocabulary} {flags}", flush=True)
    for name, errors, typical, worst in (
        ("Memory", memory_errors, 0.05, 0.1),
        ("Speed", speed_errors, 0.25, 0.25),
    ):
        median, most = statistics.median(map(abs, errors)), max(map(abs, errors))
        met = verdict(median < typical and most < worst)
        print(f"{name}: median error {median:.1%}, worst {most:.1%}: {met}")
    large = snug("plan", "--preset", "1.5b", "--device", "cpu")
    met = verdict(large["seconds"] < 20 and large["rss"] < 1.5 * GIB)
    print(f"Planning the 1.5b preset: {large['seconds']:.1f} s, {large['rss'] / GIB:.2f} GiB: {met}")


if __name__ == "__main__":
    main()
