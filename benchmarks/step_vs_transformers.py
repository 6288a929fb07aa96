"""The same model, batch and optimizer (AdamW) in snuglm and in transformers, on any device.

    python benchmarks/step_vs_transformers.py [--presets 5m 15m 30m 135m] [--compile] [--rounds 2]

The two take turns in fresh processes, and the better round of each counts. Activation memory is what the
forward pass leaves allocated for backward, as PyTorch's profiler counts it on the CPU.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch
from baseline import build
from running import GIB, measured, snug, verdict

from snuglm.config.shape import Shape
from snuglm.model.weights import empty_model, materialise
from snuglm.runtime import policy
from snuglm.runtime.detect import detect

VOCABULARY = 8192
SPEED_TARGETS = {"5m": 1.35, "15m": 1.35, "30m": 1.35, "135m": 1.15}


def activation_share(preset: str, context: int) -> float:
    spec, tokens = Shape(preset=preset).resolve(VOCABULARY), torch.zeros(1, context, dtype=torch.long)
    ours = empty_model(spec, policy.kernels(detect("cpu"), "fp32", VOCABULARY), torch.float32)
    materialise(ours, torch.device("cpu"))
    for parameter in ours.parameters():
        parameter.detach().fill_(0.01)
    theirs = build(argparse.Namespace(preset=preset, layers=None, width=None, context=context), VOCABULARY)
    held = []
    for forward in (lambda: ours(tokens, tokens), lambda: theirs(tokens, labels=tokens).loss):
        with torch.profiler.profile(profile_memory=True) as profiled:
            loss = forward()
        held.append(sum(event.self_cpu_memory_usage for event in profiled.events()))
        del loss
    # snuglm takes the head's gradient during forward, and that is no activation.
    return (held[0] - 4 * VOCABULARY * spec.width) / held[1]


def compare(preset: str, data: str, options: argparse.Namespace, ceiling: float) -> None:
    spec = Shape(preset=preset).resolve(VOCABULARY)
    shared = [
        "--preset",
        preset,
        "--context",
        spec.context,
        "--steps",
        options.steps,
        "--device",
        options.device,
    ]
    shared += ["--batch-size", max(1, options.tokens // spec.context)]
    baseline = [sys.executable, Path(__file__).with_name("baseline.py"), data, *shared]

    def ours(*flags: str) -> dict:
        with tempfile.TemporaryDirectory() as out:
            return snug("train", "--data", data, "--out", out, "--optimizer", "adamw", *shared, *flags)

    sides = {"transformers": lambda: measured(*baseline), "snuglm": lambda: ours("--no-compile")}
    if options.compile:
        sides["transformers, compiled"] = lambda: measured(*baseline, "--compile")
        sides["snuglm, compiled"] = lambda: ours("--compile")
    rounds = [{name: run() for name, run in sides.items()} for _ in range(options.rounds)]
    best = {
        name: max((each[name] for each in rounds), key=lambda r: r["tokens_per_second"]) for name in sides
    }
    ratios = {
        name: run["tokens_per_second"] / best["transformers"]["tokens_per_second"]
        for name, run in best.items()
    }
    for name, run in best.items():
        share = run["tokens_per_second"] * spec.flops_per_token(spec.context) / ceiling
        print(
            f"{preset:5}{name:23}{run['tokens_per_second']:10,.0f} tokens/s  {ratios[name]:.2f} times  "
            f"{share:4.0%} of the ceiling  {run['peak_memory_bytes'] / GIB:.2f} GiB"
        )
    activations, target = activation_share(preset, spec.context), SPEED_TARGETS.get(preset, 1.0)
    fastest = max(ratio for name, ratio in ratios.items() if "snuglm" in name)
    print(f"     {target} times as fast: {verdict(fastest >= target)}", end="; ")
    print(f"{activations:.0%} of the activation memory: {verdict(activations <= 0.6)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--presets", nargs="+", default=list(SPEED_TARGETS))
    parser.add_argument("--tokens", type=int, default=2048, help="Per step; a GPU wants 16384 or more.")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args()
    precision = policy.precision(detect(options.device))[0]
    product = snug("bench", "matmul", "--device", options.device, "--precision", precision)["results"][0]
    print(f"Ceiling: {product['flops_per_second'] / 1e9:,.0f} GFLOP/s in {precision}")
    with tempfile.TemporaryDirectory() as data:
        snug("prepare", "--out", data, "--vocab-size", VOCABULARY)
        for preset in options.presets:
            compare(preset, data, options, product["flops_per_second"])


if __name__ == "__main__":
    main()
