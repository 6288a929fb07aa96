"""Does the real 1.5B preset train, save, resume and generate in little memory on a CPU?

    python benchmarks/large_model.py

Needs 11 GiB of memory and 30 GB of disk. Each figure is the operating system's peak resident size.
"""

import tempfile
from pathlib import Path

from running import GIB, snug, verdict

FLAGS = (
    "--preset 1.5b --context 128 --batch-size 1 --optimizer lion --in-backward --grad-checkpoint --steps 3"
)
TARGET_GIB = {"fp32": 10.5, "bf16": 8.0}


def main() -> None:
    with tempfile.TemporaryDirectory() as data:
        snug("prepare", "--out", data, "--vocab-size", 8192)
        for dtype, target in TARGET_GIB.items():
            shared = ["--data", data, *FLAGS.split(), "--weights-dtype", dtype, "--device", "cpu"]
            planned = snug("plan", *shared)["peak_memory_bytes"]
            with tempfile.TemporaryDirectory() as scratch:
                run, export = Path(scratch, "run"), Path(scratch, "export")
                fresh = snug("train", *shared, "--out", run, "--until-step", 2)
                resumed = snug("train", *shared, "--out", run, "--resume")
                peak = max(fresh["rss"], resumed["rss"])
                print(
                    f"{dtype} weights: {fresh['rss'] / GIB:.2f} GiB fresh, "
                    f"{resumed['rss'] / GIB:.2f} resumed, {fresh['tokens_per_second']:.1f} tokens/s; "
                    f"plan {planned / peak - 1:+.1%}: "
                    f"{verdict(peak <= target * GIB and abs(planned / peak - 1) < 0.1)}",
                    flush=True,
                )
                if dtype == "bf16":
                    snug("export", run, "--out", export, "--dtype", "bf16")
                    rss = snug("generate", export, "--prompt", "def ", "--max-tokens", 4, "--device", "cpu")[
                        "rss"
                    ]
                    print(f"Generating from the bf16 export: {rss / GIB:.2f} GiB: {verdict(rss <= 4 * GIB)}")


if __name__ == "__main__":
    main()
