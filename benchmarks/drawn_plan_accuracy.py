"""Does `plan` hold on a CPU for settings drawn at random, which its allowances were not fitted on?

    python benchmarks/drawn_plan_accuracy.py [--count 40] [--seed 1] [--folder KEPT]

Half are pretraining, and half are tuning. A draw that is predicted to take over 4 GiB or 4 s a step is
drawn again, which changes no other.
Targets: memory within 10% and speed within 25%, in every setting.
"""

import argparse
import json
import random
import statistics
import tempfile
from collections import Counter
from pathlib import Path

from random_models import write_conversations, write_model
from running import GIB, snug, verdict
from tuning_plan_accuracy import GPT2, PYTHIA, RANDOM, SMALL, SMOL

LARGEST, LONGEST_STEP, RUN_SECONDS, FEWEST_STEPS = 4 * GIB, 4.0, 6.0, 5
MODELS = {name: config for name, config in RANDOM.items() if name != "wide-llama"}
MODELS["llama"] = SMALL | {"model_type": "llama", "num_hidden_layers": 8}
MODELS["qwen2"] = SMALL | {"model_type": "qwen2", "hidden_size": 896, "num_attention_heads": 14}
MODELS["qwen3"] = SMALL | {"model_type": "qwen3", "hidden_size": 1024, "vocab_size": 65536, "head_dim": 128}
# An empty choice leaves it to the planner.
PRETRAINING = [
    [f"--layers {layers}" for layers in (2, 3, 4, 6, 8, 12)],
    [f"--width {width}" for width in (128, 192, 256, 384, 512, 768)],
    [f"--context {context}" for context in (128, 256, 256, 320, 512, 1024, 2048)],
    [f"--batch-size {rows}" for rows in (1, 2, 4, 8, 16)],
    ["", "", "--optimizer adamw", "--optimizer lion"],
    ["", "", "--precision fp32"],
    ["", "", "", "--negatives 1024"],
    ["", "", "", "--tie", "--dropout 0.1", "--window-pattern SSSL", "--weights-dtype bf16"],
    ["", "", "", "--micro-batch 1", "--grad-checkpoint"],
]
TUNING = [
    [f"--context {context}" for context in (128, 256, 384, 512, 1024)],
    [f"--batch-size {rows}" for rows in (1, 2, 4, 8)],
    ["", "--lora-rank 8", "--lora-rank 16", "--lora-rank 16", "--lora-rank 64"],
    ["", "", "--precision fp32"],
    ["", "", "", "--micro-batch 1", "--grad-checkpoint"],
]
UNDER_AN_ADAPTER = ["", "", "", "--base-dtype nf4", "--offload disk"]


def draw_pretraining(draw: random.Random, folder: Path) -> tuple[str, list, list]:
    """What to call it, the flags that `plan` gets too, and the run's command."""
    vocabulary = draw.choice((1024, 4096, 4096, 8192, 32768))
    if not (data := folder / f"data-{vocabulary}").exists():
        snug("prepare", "--out", data, "--vocab-size", vocabulary)
    flags = " ".join(map(draw.choice, PRETRAINING)).split()
    return f"vocabulary {vocabulary} {' '.join(flags)}", ["--data", data, "--no-compile", *flags], ["train"]


def draw_tuning(draw: random.Random, folder: Path) -> tuple[str, list, list]:
    name = draw.choice([SMOL, SMOL, GPT2, PYTHIA, *MODELS])
    model = write_model(folder / name, MODELS[name]) if name in MODELS else name
    flags = " ".join(map(draw.choice, TUNING)).split()
    flags += draw.choice(UNDER_AN_ADAPTER).split() if "--lora-rank" in flags else []
    data = write_conversations(folder / "data.jsonl", 32, int(flags[1]))
    val = write_conversations(folder / "val.jsonl", 1, 16)
    return f"{name} {' '.join(flags)}", ["--init", model, *flags], ["sft", "--data", data, "--val", val]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--count", type=int, default=40)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--folder", type=Path, help="Keep the data, the models and each result here.")
    options = parser.parse_args()
    errors, attempts = {"Memory": [], "Speed": []}, Counter()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        while (done := len(errors["Memory"])) < options.count:
            attempts[done] += 1
            draw = random.Random(f"{options.seed} {done} {attempts[done]}")
            name, flags, command = (draw_pretraining, draw_tuning)[done % 2](draw, folder)
            plan = snug("plan", *flags, "--device", "cpu", "--steps", FEWEST_STEPS)
            step = plan["recipe"]["batch_size"] * plan["recipe"]["context"] / plan["tokens_per_second"]
            if plan["peak_memory_bytes"] > LARGEST or step > LONGEST_STEP:
                continue
            flags += ["--device", "cpu", "--steps", max(FEWEST_STEPS, round(RUN_SECONDS / step))]
            plan = snug("plan", *flags)
            with tempfile.TemporaryDirectory() as out:
                run = snug(*command, *flags, "--eval-every", 0, "--out", out)
            memory = plan["peak_memory_bytes"] / run["rss"] - 1
            speed = plan["tokens_per_second"] / run["tokens_per_second"] - 1
            errors["Memory"].append(memory), errors["Speed"].append(speed)
            print(
                f"{run['rss'] / GIB:5.2f} GiB  memory {memory:+6.1%}  speed {speed:+6.1%}  {name}", flush=True
            )
            with (folder / f"results-{options.seed}.jsonl").open("a", encoding="utf-8") as results:
                print(json.dumps({"setting": name, "plan": plan, "run": run}), file=results)
    for (what, found), aim in zip(errors.items(), (0.1, 0.25), strict=True):
        outside = sum(abs(error) > aim for error in found)
        print(
            f"{what}: median error {statistics.median(map(abs, found)):.1%}, from {min(found):+.1%} to "
            f"{max(found):+.1%}, {outside} of {len(found)} outside {aim:.0%}: {verdict(not outside)}"
        )


if __name__ == "__main__":
    main()
