"""One side of step_vs_transformers.py: for each line of input, takes an AdamW step and prints its cost."""

import argparse
import itertools
import sys
from collections.abc import Iterator

from turns import end_turn, wait_for_turn

from snuglm.config.execution import ExecutionFlags
from snuglm.config.jobs import Workload
from snuglm.config.recipe import RecipeFlags
from snuglm.config.shape import Shape
from snuglm.core.events import silent
from snuglm.data.batches import SyntheticBatches
from snuglm.perf.synthetic_run import synthetic_run
from snuglm.runtime.detect import detect

VOCABULARY = 8192


def ours(options: argparse.Namespace) -> Iterator[tuple[float, int]]:
    recipe = RecipeFlags(optimizer="adamw", batch_size=options.batch_size)
    execution = ExecutionFlags(device=options.device, precision=options.precision, compile=options.compile)
    workload = Workload(VOCABULARY, shape=Shape(preset=options.preset), recipe=recipe, execution=execution)
    with synthetic_run(workload, silent) as ready:
        if ready.plan.execution.compile != options.compile:
            sys.exit("snuglm could not compile here.")
        while True:
            yield ready.step() / 1000, ready.meter.peak_memory_bytes


def theirs(options: argparse.Namespace) -> Iterator[tuple[float, int]]:
    from baseline import Baseline  # Here, so that transformers adds nothing to snuglm's memory.

    spec = Shape(preset=options.preset).resolve(VOCABULARY)
    peer = Baseline(spec, detect(options.device), options.compile, options.precision)
    batches = SyntheticBatches(VOCABULARY, options.batch_size, spec.context, 0)
    for step in itertools.count(1):
        yield peer.step(batches.batch(step), 1e-5), peer.meter.peak_memory_bytes


if __name__ == "__main__":
    sides = {"snuglm": ours, "transformers": theirs}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("side", choices=sides)
    parser.add_argument("--preset", required=True)
    parser.add_argument("--batch-size", type=int, required=True)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args()
    steps = sides[options.side](options)
    while True:
        wait_for_turn()
        end_turn(*next(steps))
