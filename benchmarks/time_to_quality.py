"""Does transformers, given several times as long, reach the held-out bits per byte of `snug train`?

    python benchmarks/time_to_quality.py [SOURCE...] [--minutes 2] [--times 8] [--sizes]

snuglm gets no flag but the budget, and its start-up counts. The baseline gets the shape and rate that suit
its own budget. --sizes also trains models of half and double the automatic size. transformers scores every
model, on all the held-out text.
"""

import argparse
import math
import sys
import tempfile
from pathlib import Path

from baseline import bits_per_byte
from running import measured, metrics, snug, verdict
from transformers import AutoModelForCausalLM

from snuglm.config.jobs import Workload
from snuglm.config.recipe import RecipeFlags
from snuglm.config.shape import Shape
from snuglm.config.spec import ModelSpec
from snuglm.data.text.batches import TextBatches
from snuglm.data.text.shards import Dataset
from snuglm.plan import sizing
from snuglm.plan.fitting import Machine
from snuglm.plan.workload import plan_workload
from snuglm.runtime.detect import detect
from snuglm.runtime.device import activate
from snuglm.store.run import RunFolder

# Up to so many seconds on two cores: layers, width and rate.
BASELINES = {240: (2, 64, 2.5e-3), 720: (2, 128, 2e-3), math.inf: (3, 128, 1.5e-3)}


def ours(name: str, data: Path, minutes: float, *flags: object) -> tuple[float, ModelSpec]:
    with tempfile.TemporaryDirectory() as scratch:
        run, export = Path(scratch, "run"), Path(scratch, "export")
        result = snug("train", "--data", data, "--out", run, "--minutes", minutes, *flags)
        steps = metrics(run)
        snug("export", run, "--out", export)
        spec = RunFolder(run).record().spec
        device, held_out = activate(detect("auto")), TextBatches(Dataset.open(data), 1, spec.context, 0)
        score = bits_per_byte(AutoModelForCausalLM.from_pretrained(export).to(device), held_out, device)
    show(name, score, result["seconds"], spec.layers, spec.width, result)
    show_waiting(steps, result["seconds"])
    return score, spec


def theirs(data: Path, minutes: float, context: int) -> float:
    hardware, seconds, rows = detect("auto"), 60 * minutes, 1024 // context
    layers, width, rate = next(shape for limit, shape in BASELINES.items() if seconds <= limit)
    if not hardware.is_cpu:  # Nothing has been tuned there, so it gets snuglm's plan for AdamW.
        recipe = RecipeFlags(minutes=minutes, optimizer="adamw", negatives=0)
        plan = plan_workload(
            Workload(data=data, shape=Shape(context=context), recipe=recipe), Machine(hardware)
        )[1]
        layers, width, rate = plan.spec.layers, plan.spec.width, plan.recipe.lr
        rows = max(1, plan.execution.micro_batch // 2)  # It cannot accumulate, and needs twice the memory.
    flags = ["--seconds", seconds, "--layers", layers, "--width", width, "--lr", rate]
    flags += ["--context", context, "--batch-size", rows]
    result = measured(sys.executable, Path(__file__).with_name("baseline.py"), data, *flags)
    show("transformers", result["val_bpb"], seconds, layers, width, result)
    return result["val_bpb"]


def resized(spec: ModelSpec, factor: float) -> list[object]:
    """The flags of the automatic shape that comes nearest to so many times the parameters."""
    others = [each for each in sizing.candidates(Shape(), spec.vocab_size, None) if each.width != spec.width]
    near = min(others, key=lambda each: abs(math.log(each.parameters / spec.parameters / factor)))
    return ["--layers", near.layers, "--width", near.width, "--mlp", near.mlp, "--context", spec.context]


def show(name: str, score: float, seconds: float, layers: int, width: int, run: dict) -> None:
    print(
        f"{name:13}{score:.3f} bits per byte in {seconds:.0f} s: {layers} x {width}, "
        f"{run['parameters']:,} parameters, {run['step']:,} steps, {run['tokens_per_second']:,.0f} tokens/s, "
        f"{run['peak_memory_bytes'] / 2**20:.0f} MiB",
        flush=True,
    )
    if speed := run.get("predicted_tokens_per_second"):
        print(f"{'':13}predicted {speed:,.0f} tokens/s, {run['predicted_memory_bytes'] / 2**20:.0f} MiB")


def show_waiting(steps: list[dict], seconds: float) -> None:
    """Whatever follows the first step and is no step counts as overhead, to the process's exit."""
    first = steps[0]["elapsed_seconds"]
    overhead = (seconds - first - sum(step["step_ms"] for step in steps[1:]) / 1000) / seconds
    print(f"{'':13}first step within 8 s: {first:.1f} s, {verdict(first <= 8)}", end="; ")
    print(f"overhead under 5%: {overhead:.1%}, {verdict(overhead < 0.05)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sources", nargs="*", help="Default: Python's standard library.")
    parser.add_argument("--minutes", type=float, default=2)
    parser.add_argument("--times", type=float, default=8, help="0 leaves the baseline out.")
    parser.add_argument("--vocab-size", type=int, default=4096)
    parser.add_argument("--sizes", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        data, minutes = Path(scratch, "data"), options.minutes
        snug("prepare", *options.sources, "--out", data, "--vocab-size", options.vocab_size)
        score, spec = ours("snuglm", data, minutes)
        if options.sizes:
            factors = {"half": 0.5, "double": 2}
            others = [ours(name, data, minutes, *resized(spec, by))[0] for name, by in factors.items()]
            print(f"Ahead of half and double the size: {verdict(score <= min(others))}")
        if options.times:
            ahead = score <= theirs(data, minutes * options.times, spec.context)
            print(f"Ahead of transformers at {options.times:g} times the time: {verdict(ahead)}")


if __name__ == "__main__":
    main()
