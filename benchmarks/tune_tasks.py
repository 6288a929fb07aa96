"""Does `snug tune` take SmolLM2-135M-Instruct from under 10% to over 80%, in under 15 minutes?

    python benchmarks/tune_tasks.py [TASK...] [--flags "--steps 100" "--lr 0.002"]

transformers judges the model and the export, on rows whose prompts the run never had. Each of --flags is
another run, to compare with the defaults.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import torch
from running import snug, verdict
from transformers import AutoModelForCausalLM, AutoTokenizer

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from tasks import TASKS, rows_of, write_task

MODEL, ROWS, FRESH, BATCH = "HuggingFaceTB/SmolLM2-135M-Instruct", 300, 100, 50


def share_right(name: str | Path, rows: list[tuple[str, str]]) -> float:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer, right = AutoTokenizer.from_pretrained(name, padding_side="left"), 0
    room = 2 + max(len(tokenizer.encode(reply)) for _, reply in rows)
    for first in range(0, len(rows), BATCH):
        prompts, expected = zip(*rows[first : first + BATCH], strict=True)
        turns = [[{"role": "user", "content": prompt}] for prompt in prompts]
        ids = tokenizer.apply_chat_template(
            turns, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        written = model.generate(**ids, max_new_tokens=room, do_sample=False)[:, ids["input_ids"].shape[1] :]
        replies = tokenizer.batch_decode(written, skip_special_tokens=True)
        right += sum(reply.strip() == wanted for reply, wanted in zip(replies, expected, strict=True))
    return right / len(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), metavar="TASK")
    parser.add_argument("--flags", nargs="+", default=[""])
    options = parser.parse_args()
    for task in options.tasks:
        seen = dict(rows_of(task, ROWS, 0))
        fresh = [row for row in rows_of(task, 3 * FRESH, 1) if row[0] not in seen][:FRESH]
        before = share_right(MODEL, fresh)
        for flags in options.flags:
            with tempfile.TemporaryDirectory() as scratch:
                data, started = write_task(task, Path(scratch, "rows.csv"), ROWS), time.monotonic()
                run = snug("tune", MODEL, data, "--out", Path(scratch, "run"), *flags.split())
                minutes, after = (time.monotonic() - started) / 60, share_right(run["export"], fresh)
            (own,) = run["after"]["metrics"].values()
            print(
                f"{task} {flags}: {before:.0%} to {after:.0%} in {minutes:.1f} min and {run['step']} steps: "
                f"{verdict(before < 0.1 and after > 0.8 and minutes < 15)}. It says {run['verdict']}, "
                f"{own:.0%}, loss {run['after']['loss']:.3f}; text {run['ordinary_text']['before']:.2f} "
                f"to {run['ordinary_text']['after']:.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
