"""Short runs on one NVIDIA card: their speed with CUDA graphs and without, and how far the plan is off.

    python benchmarks/gpu_runs.py [--small MODEL] [--large MODEL] [--only WORD]

Conversations fill their context, unless uneven. Targets: memory within 10%, and speed within 25%.
"""

import argparse
import contextlib
import gc
import io
import json
import os
import statistics
import tempfile
from pathlib import Path

import torch
from random_models import write_conversations
from running import GIB, verdict

from snuglm.cli.main import run
from snuglm.runtime.host import prepare_environment

SMOL = "HuggingFaceTB/SmolLM2-{}-Instruct"
PRETRAINING = [
    "--preset 15m --batch-size 24",
    "--preset 60m --batch-size 6",
    "--preset 60m --batch-size 48",
    "--preset 60m --batch-size 48 --compile",
    "--preset 30m --context 2048 --batch-size 8 --grad-checkpoint",
    "--preset 135m --batch-size 16 --micro-batch 8 --optimizer adamw",
]
# The model, the tokens of a conversation, and the flags.
TUNING = [
    ("small", 128, "--batch-size 4 --lora-rank 16"),
    ("small", 768, "--batch-size 16 --lora-rank 32"),
    ("small", 256, "--batch-size 4"),
    ("large", 512, "--batch-size 2 --lora-rank 16"),
    ("large", 512, "--batch-size 2 --lora-rank 16 --base-dtype nf4"),
    ("large", 512, "--batch-size 2 --lora-rank 16 --base-dtype nf4 --offload host"),
    ("large", 512, "--batch-size 2 --lora-rank 16 --base-dtype bf16 --offload host"),
    ("large", 512, "--batch-size 2 --lora-rank 16 --base-dtype bf16 --offload disk"),
    ("large", 2048, "--batch-size 8 --lora-rank 16"),
    ("large", 2048, "--batch-size 8 --lora-rank 16 --base-dtype bf16 --offload host"),
    ("large", 2048, "--batch-size 4 --lora-rank 16 --grad-checkpoint"),
    ("large", 512, "--batch-size 4 --memory-limit 5GiB"),
]
# On short rows, of which one is forty times as long. The second is planned as if all were.
UNEVEN = [f"--batch-size 8 --lora-rank 16 --memory-limit 12GiB{more}" for more in ("", " --micro-batch 8")]


def snug(*arguments: object) -> dict:
    """In this process, since starting one would take longer than the run."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        if run([*map(str, arguments), "--json"]):
            raise RuntimeError(err.getvalue())
    return json.loads(out.getvalue())


def compared(label: str, *command: object) -> list[tuple[float, float]]:
    """Each run's errors in memory and in speed."""
    from snuglm.model.graphs import Graph

    errors, record, recorded = [], Graph._record, []
    Graph._record = lambda *given: recorded.append(True) or record(*given)
    for setting in "10":
        os.environ["SNUG_CUDA_GRAPHS"] = setting
        recorded.clear()
        with tempfile.TemporaryDirectory() as out:
            flags = ["--steps", 6 if "--offload" in command else 16, "--eval-every", 0, "--out", out]
            found = snug(*command, "--device", "cuda", "--nproc", 1, *flags)
        speed, peak = found["tokens_per_second"], found["peak_memory_bytes"]
        # A run that had to lower its settings has no predicted speed.
        predicted = found["predicted_tokens_per_second"] or 0
        errors.append((found["predicted_memory_bytes"] / peak - 1, predicted / speed - 1))
        figures = f"{speed:9,.0f} tokens/s {errors[-1][1]:+4.0%} {peak / GIB:6.2f} GiB {errors[-1][0]:+4.0%}"
        print(f"{figures}  {'graphs' if recorded else '':6}  {label}", flush=True)
        if not recorded:
            break
    Graph._record = record
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--small", default=SMOL.format("135M"))
    parser.add_argument("--large", default=SMOL.format("1.7B"))
    parser.add_argument("--only", default="")
    options, errors = parser.parse_args(), []
    prepare_environment()
    with tempfile.TemporaryDirectory() as scratch:
        snug("prepare", "--out", data := Path(scratch, "data"), "--max-mb", 8, "--vocab-size", 16384)
        for flags in filter(lambda flags: options.only in flags, PRETRAINING):
            errors += compared(flags, "train", "--data", data, "--negatives", 0, *flags.split())
        val = write_conversations(Path(scratch, "val.jsonl"), 1, 16)
        for size, context, flags in TUNING:
            if options.only in (label := f"{size} --context {context} {flags}"):
                rows = write_conversations(Path(scratch, f"{context}.jsonl"), 32, context)
                given = ["--init", getattr(options, size), "--data", rows, "--val", val, "--context", context]
                errors += compared(label, "sft", *given, *flags.split())
        parts = [write_conversations(Path(scratch, f"uneven-{n}.jsonl"), 42, n) for n in (10, 20, 30)]
        parts.append(write_conversations(Path(scratch, "long.jsonl"), 1, 2000))
        for flags in UNEVEN:
            if options.only in (label := f"small, uneven, {flags}"):
                given = ["--init", options.small, "--val", val, *(f"--data={each}" for each in parts)]
                errors += compared(label, "sft", *given, *flags.split())
    for name, each, target in zip(("Memory", "Speed"), zip(*errors, strict=True), (0.1, 0.25), strict=True):
        median, most = statistics.median(map(abs, each)), max(each, key=abs)
        print(f"{name}: median error {median:.0%}, worst {most:+.0%}: {verdict(abs(most) <= target)}")


if __name__ == "__main__":
    main()
