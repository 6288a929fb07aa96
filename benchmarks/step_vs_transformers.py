"""The same model, batch and optimizer (AdamW) in snuglm and in transformers, on any device.

    python benchmarks/step_vs_transformers.py [--presets 5m 15m 30m 135m] [--compile] [--seconds 40]

Each side is a process of its own. They and the matmul ceiling take turns step by step, so that a machine's
changes of speed hit all alike, and each figure is the median over the turns. Activation memory is what the
forward pass leaves allocated for backward, as PyTorch's profiler counts it on the CPU.
"""

import argparse
import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

import torch
from baseline import build
from running import GIB, verdict
from stepper import VOCABULARY
from turns import side

from snuglm.config.shape import Shape
from snuglm.model.weights import empty_model, materialise
from snuglm.runtime import policy
from snuglm.runtime.ceiling import fastest_matmul, matmul_rates
from snuglm.runtime.detect import detect
from snuglm.runtime.device import DTYPES, activate

SPEED_TARGETS = {"5m": 1.35, "15m": 1.35, "30m": 1.35, "135m": 1.15}
FEWEST_TURNS = 3


def activation_share(preset: str) -> float:
    spec = Shape(preset=preset).resolve(VOCABULARY)
    tokens = torch.zeros(1, spec.context, dtype=torch.long)
    ours = empty_model(spec, policy.kernels(detect("cpu"), "fp32", VOCABULARY), torch.float32)
    materialise(ours, torch.device("cpu"))
    for parameter in ours.parameters():
        parameter.detach().fill_(0.01)
    theirs, held = build(spec), []
    for forward in (
        lambda: ours.cross_entropy(ours.hidden(tokens), tokens[0]),
        lambda: theirs(tokens, labels=tokens).loss,
    ):
        with torch.profiler.profile(profile_memory=True) as profiled:
            loss = forward()
        held.append(sum(event.self_cpu_memory_usage for event in profiled.events()))
        del loss
    # snuglm takes the head's gradient during forward, and that is no activation.
    return (held[0] - 4 * VOCABULARY * spec.width) / held[1]


@contextlib.contextmanager
def stepper(name: str, flags: list[str]) -> Iterator[Callable[[], list[float]]]:
    """A function that takes one warmed-up step, and returns its seconds and the peak memory so far."""
    command = [sys.executable, Path(__file__).with_name("stepper.py"), name, *flags]
    with side(command) as step:
        step()
        yield step


def compare(preset: str, compiled: bool, options: argparse.Namespace, ceiling: Callable[[], float]) -> float:
    """Prints each side's figures, and returns snuglm's speed against transformers'."""
    spec = Shape(preset=preset).resolve(VOCABULARY)
    rows = max(1, options.tokens // spec.context)
    flags = [
        "--preset",
        preset,
        "--batch-size",
        str(rows),
        "--device",
        options.device,
        "--precision",
        options.precision,
        *["--compile"] * compiled,
    ]
    names = ["transformers", "snuglm"]
    with contextlib.ExitStack() as stack:
        sides = {name: stack.enter_context(stepper(name, flags)) for name in names}
        turns, end = [], time.perf_counter() + options.seconds
        while len(turns) < FEWEST_TURNS or time.perf_counter() < end:
            turns.append({name: (*step(), ceiling()) for name, step in sides.items()})
    tokens, ratios = rows * spec.context, {}
    flops = median(rate for turn in turns for _, _, rate in turn.values())
    mode = "compiled" if compiled else "eager"
    print(f"{preset}, {mode}: {len(turns)} turns, ceiling {flops / 1e9:,.0f} GFLOP/s")
    for name in names:
        ratios[name] = median(turn["transformers"][0] / turn[name][0] for turn in turns)
        speed = tokens / median(turn[name][0] for turn in turns)
        print(
            f"  {name:13}{speed:10,.0f} tokens/s  {ratios[name]:.2f} times  "
            f"{speed * spec.flops_per_token(spec.context) / flops:4.0%} of the ceiling  "
            f"{turns[-1][name][1] / GIB:.2f} GiB"
        )
    return ratios["snuglm"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--presets", nargs="+", default=list(SPEED_TARGETS))
    parser.add_argument("--tokens", type=int, help="Per step. Default: 2048 on a CPU, 8192 on a GPU.")
    parser.add_argument("--seconds", type=float, default=40, help="For each comparison.")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--compile", action="store_true", help="Also compare the two compiled.")
    options = parser.parse_args()
    hardware = detect(options.device)
    options.tokens = options.tokens or (2048 if hardware.is_cpu else 8192)
    device, dtype = activate(hardware), DTYPES[policy.precision(hardware, options.precision)[0]]
    size = fastest_matmul(device, dtype, hardware.memory // 8, 2)[0]

    def ceiling() -> float:
        return median(matmul_rates(device, dtype, size, 0.2))

    for preset in options.presets:
        target = SPEED_TARGETS.get(preset, 1.0)
        print(f"  {target} times as fast: {verdict(compare(preset, False, options, ceiling) >= target)}")
        activations = activation_share(preset)
        print(f"  {activations:.0%} of the activation memory: {verdict(activations <= 0.6)}", flush=True)
        if options.compile:
            print(f"  Ahead: {verdict(compare(preset, True, options, ceiling) >= 1)}", flush=True)


if __name__ == "__main__":
    main()
