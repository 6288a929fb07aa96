"""Does any of many random kills lose a run, and what does safety cost?

    python benchmarks/kills.py [--kills 200] [--cost-minutes 2]

`snug auto` saves and uploads at every step, and is killed with its workers over and over until it finishes.
One kill in ten also empties the working folder. Each export must equal an unbroken run's, bit for bit.
"""

import argparse
import collections
import itertools
import os
import random
import shutil
import signal
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

from running import SNUG, metrics, snug, verdict

SOURCE = Path(sysconfig.get_path("stdlib"), "email")
FLAGS = "--preset tiny --batch-size 2 --steps 100 --save-every 1 --vocab-size 512 --device cpu"


def state(run: Path) -> str:
    """What the job was doing, from what it has left on disk."""
    if not (run / "data/manifest.json").exists():
        return "preparing or restoring"
    if any(run.glob("checkpoints/.*partial*")):
        return "saving"
    if any(run.glob(".export*partial*")) or (run / "export").exists():
        return "exporting"
    return "uploading" if any(run.glob(".upload*")) else "training or starting"


def kill_at_random(command: list[str], run: Path, draw: random.Random) -> bool:
    """False if the job finished first. Most kills wait for training, since start-up would take them all."""
    log, prepared = run / "metrics.jsonl", (run / "data/manifest.json").exists()
    before = log.stat().st_mtime_ns if log.exists() else 0
    with tempfile.TemporaryFile("w+") as output:
        job = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
        if draw.random() < (0.85 if prepared else 0.4):
            while job.poll() is None and not (log.exists() and log.stat().st_mtime_ns != before):
                if (run / "checkpoints/step-00000100").exists():
                    time.sleep(draw.uniform(0, 9))
                    break
                time.sleep(0.005)
        time.sleep(draw.uniform(0, 0.8))
        if job.poll() is None:
            os.killpg(job.pid, signal.SIGKILL)
        if job.wait() not in (0, -signal.SIGKILL):
            output.seek(0)
            sys.exit(f"A run was lost:\n{output.read()}")
    return job.returncode != 0


def survive(kills: int, seed: int, scratch: Path) -> None:
    draw, seen, runs = random.Random(seed), collections.Counter(), 0
    unbroken, run, hub = scratch / "unbroken", scratch / "run", scratch / "hub"
    snug("auto", SOURCE, *FLAGS.split(), "--out", unbroken)
    arguments = ["auto", str(SOURCE), *FLAGS.split(), "--out", str(run), "--hub", str(hub)]
    while seen.total() < kills:
        while seen.total() < kills and kill_at_random([*SNUG, *arguments], run, draw):
            seen[state(run)] += 1
            if draw.random() < 0.1:
                shutil.rmtree(run, ignore_errors=True)
        snug(*arguments)
        weights = [(each / "export/model.safetensors").read_bytes() for each in (run, unbroken)]
        losses = [[(row["step"], row["loss"]) for row in metrics(each)] for each in (run, unbroken)]
        if weights[0] != weights[1] or losses[0] != losses[1]:
            sys.exit("A run that was killed ended differently from the unbroken one.")
        runs += 1
        print(f"Run {runs} is identical, after {seen.total()} kills in all.", flush=True)
        shutil.rmtree(run), shutil.rmtree(hub)
    print(f"No run lost in {seen.total()} kills: {dict(seen)}")


def cost(minutes: float, scratch: Path) -> None:
    """The time between steps, in a run at default settings."""
    snug("prepare", "--out", scratch / "data")
    snug(
        "train",
        "--data",
        scratch / "data",
        "--out",
        scratch / "timed",
        "--minutes",
        minutes,
        "--hub",
        scratch / "h",
    )
    rows = metrics(scratch / "timed")
    whole = rows[-1]["elapsed_seconds"] - rows[0]["elapsed_seconds"]
    gaps = [
        (after["elapsed_seconds"] - before["elapsed_seconds"] - after["step_ms"] / 1000, "val_loss" in before)
        for before, after in itertools.pairwise(rows)
    ]
    usual = statistics.median(gap for gap, _ in gaps)
    saving = sum(gap for gap, validated in gaps if not validated) + usual * sum(v for _, v in gaps)
    everything = sum(gap for gap, _ in gaps)
    print(f"Saving, syncing and logging: {saving / whole:.2%} of the time: {verdict(saving < 0.03 * whole)}")
    print(f"With validation too: {everything / whole:.2%}: {verdict(everything < 0.05 * whole)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cost-minutes", type=float, default=2)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.kills:
            survive(options.kills, options.seed, Path(scratch))
        if options.cost_minutes:
            cost(options.cost_minutes, Path(scratch))


if __name__ == "__main__":
    main()
