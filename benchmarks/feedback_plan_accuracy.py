"""Is the peak resident size of DPO and GRPO predicted within 10%?

python benchmarks/feedback_plan_accuracy.py
"""

import runpy
import tempfile
from pathlib import Path

from running import GIB, snug, verdict

TASKS = runpy.run_path(str(Path(__file__).parents[1] / "examples/feedback.py"))
SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
METHODS = {
    "dpo": ("concise", "--max-tokens 4"),
    "grpo": ("topics", f"--reward {TASKS['__file__']}:brevity --batch-size 16 --max-tokens 12"),
}
CASES = [(SMOL, ""), (SMOL, "--base-dtype nf4"), (SMOL, "--offload disk"), (GPT2, "")]


def main() -> None:
    errors = []
    with tempfile.TemporaryDirectory() as scratch:
        for method, (task, own) in METHODS.items():
            rows = TASKS["write_task"](task, Path(scratch, "rows.jsonl"), 60)
            val = TASKS["write_task"](task, Path(scratch, "val.jsonl"), 4, seed=1)
            for model, flags in CASES:
                out = ["--out", Path(scratch, str(len(errors))), "--steps", 9, "--until-step", 3]
                run = snug(
                    "tune", model, rows, "--val", val, *out, "--device", "cpu", *own.split(), *flags.split()
                )
                errors.append(run["predicted_memory_bytes"] / run["rss"] - 1)
                print(
                    f"{run['rss'] / GIB:5.2f} GiB  {errors[-1]:+6.1%}  {method} {model} {flags}", flush=True
                )
    print(f"Worst: {max(map(abs, errors)):.1%}: {verdict(max(map(abs, errors)) < 0.1)}")


if __name__ == "__main__":
    main()
