"""Are DPO and GRPO 1.5 times as fast as TRL's, in less memory?

    python benchmarks/feedback_vs_trl.py [dpo grpo] [--precision bf16] [--their-micro-batches 2 4]

Both sides tune rank-16 adapters on every projection, on the same rows and batch size, in one precision, each
in its own process. TRL recomputes nothing, and is tried at several micro-batches; its fastest counts. Either
side computes each pair's reference once. For GRPO the rate is 0, so both draw replies of the same model. The
first step is left out.
"""

import argparse
import itertools
import json
import runpy
import statistics
import sys
import tempfile
import time
from pathlib import Path

from running import GIB, measured, metrics, snug, verdict

EXAMPLES = Path(__file__).parents[1] / "examples/feedback.py"
TASKS = runpy.run_path(str(EXAMPLES))
# The task, the steps, the batch, and TRL's micro-batches.
WORK = {"dpo": ("concise", 9, 8, (4, 8)), "grpo": ("topics", 3, 32, (8, 16))}
GROUP, MAX_TOKENS, TEMPERATURE = 8, 64, 0.7


def with_snuglm(method: str, options: argparse.Namespace, scratch: Path) -> dict:
    task, steps, batch, _ = WORK[method]
    flags = ["--steps", steps, "--batch-size", batch, "--precision", options.precision, "--device", "cpu"]
    flags += ["--base-dtype", options.precision, "--eval-every", 0, "--out", scratch / method]
    flags += ["--val", TASKS["write_task"](task, scratch / "val.jsonl", 2, seed=1)]
    if method == "grpo":
        flags += ["--reward", f"{EXAMPLES}:brevity", "--lr", 0, "--max-tokens", MAX_TOKENS]
    found = snug("tune", options.model, TASKS["write_task"](task, scratch / "rows.jsonl"), *flags)
    rows = metrics(scratch / method)[1:]
    length = statistics.fmean(row.get("reply_tokens", 0) for row in rows)
    return {
        "step": statistics.fmean(row["step_ms"] for row in rows) / 1000,
        "rss": found["rss"],
        "length": length,
    }


def with_trl(method: str, options: argparse.Namespace, scratch: Path) -> dict:
    import datasets
    import peft
    import torch
    import transformers
    import trl

    task, steps, batch, _ = WORK[method]
    rows, ends = TASKS["rows_of"](task, 300, 0), []
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    rows = [
        row | {key: [{"role": role, "content": row[key]}] for key, role in roles.items() if key in row}
        for row in rows
    ]

    class Timer(transformers.TrainerCallback):
        def on_step_end(self, *others: object, **more: object) -> None:
            ends.append(time.perf_counter())

    def brevity(completions: list, topic: list, **others: object) -> list[float]:
        return [
            TASKS["brevity"](each[0]["content"], {"topic": word})
            for each, word in zip(completions, topic, strict=True)
        ]

    narrow = options.precision == "bf16"
    settings = {"use_cpu": True, "bf16": narrow, "gradient_checkpointing": False, "report_to": "none"}
    settings |= {
        "max_steps": steps,
        "save_strategy": "no",
        "disable_tqdm": True,
        "optim": "adamw_torch_fused",
    }
    settings |= {
        "per_device_train_batch_size": options.their_side,
        "gradient_accumulation_steps": batch // options.their_side,
    }
    shared = {
        "model": transformers.AutoModelForCausalLM.from_pretrained(
            options.model, dtype=torch.bfloat16 if narrow else torch.float32
        ),
        "train_dataset": datasets.Dataset.from_list(rows),
        "peft_config": peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
        "callbacks": [Timer()],
    }
    if method == "dpo":
        losses = {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.2]}
        trainer = trl.DPOTrainer(
            args=trl.DPOConfig(scratch, learning_rate=1e-4, **losses, **settings), **shared
        )
    else:
        drawing = {"num_generations": GROUP, "max_completion_length": MAX_TOKENS, "temperature": TEMPERATURE}
        config = trl.GRPOConfig(scratch, learning_rate=0, logging_steps=1, **drawing, **settings)
        trainer = trl.GRPOTrainer(reward_funcs=brevity, args=config, **shared)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    lengths = [
        row["completions/mean_length"]
        for row in trainer.state.log_history[1:]
        if "completions/mean_length" in row
    ]
    return {
        "step": statistics.fmean(b - a for a, b in itertools.pairwise(ends)),
        "length": statistics.fmean(lengths or [0]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("methods", nargs="*", default=list(WORK))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32")
    parser.add_argument("--their-micro-batches", type=int, nargs="+")
    parser.add_argument("--their-side", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    for method in options.methods:
        with tempfile.TemporaryDirectory() as scratch:
            if options.their_side:
                print(json.dumps(with_trl(method, options, Path(scratch))))
                return
            sides = {"snuglm": with_snuglm(method, options, Path(scratch))}
        for rows in options.their_micro_batches or WORK[method][3]:
            flags = ["--model", options.model, "--precision", options.precision, "--their-side", rows]
            sides[f"TRL, micro-batch {rows}"] = measured(sys.executable, __file__, method, *flags)
        for name, side in sides.items():
            length = f", replies of {side['length']:.0f} tokens" if side["length"] else ""
            print(f"{method} {name:22}{side['step']:6.2f} s a step, {side['rss'] / GIB:.2f} GiB{length}")
        ours = sides.pop("snuglm")
        speed = min(side["step"] for side in sides.values()) / ours["step"]
        memory = ours["rss"] / min(side["rss"] for side in sides.values())
        print(
            f"{method}: {speed:.2f} times the speed, {verdict(speed >= 1.5)}; {memory:.0%} of the "
            f"memory, {verdict(memory < 1)}",
            flush=True,
        )


if __name__ == "__main__":
    main()
