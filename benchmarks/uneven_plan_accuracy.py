"""Does `sft` predict its peak and its speed on rows of uneven length, as people's files have them?

    python benchmarks/uneven_plan_accuracy.py

Targets: memory within 10%, and speed within 25%.
"""

import json
import random
import statistics
import tempfile
from pathlib import Path

from running import GIB, snug, verdict

MODEL, ROWS = "HuggingFaceTB/SmolLM2-135M-Instruct", 48
WORDS = "the of and to in is that for it as with was on be by at this have from or one had not but"
# The words of the system message, and of a row by its number.
SHEETS = {
    "one long row": (0, lambda draw, at: 900 if at == 7 else draw.randint(20, 50)),
    "a long tail": (0, lambda draw, at: 10 + int(draw.lognormvariate(3.8, 0.8))),
    "a long system message": (300, lambda draw, at: draw.randint(10, 60)),
}
SETTINGS = (
    "--lora-rank 16",
    "--lora-rank 16 --micro-batch 8",
    "--lora-rank 16 --memory-limit 1400MiB",
    "--lora-layers 10 --micro-batch 8",
    "",
)


def write_sheet(path: Path, name: str, count: int) -> Path:
    draw, (shared, length) = random.Random(count), SHEETS[name]

    def message(role: str, words: int) -> dict[str, str]:
        return {"role": role, "content": " ".join(draw.choices(WORDS.split(), k=words))}

    system = [message("system", shared)] if shared else []
    sizes = [length(draw, at) for at in range(count)]
    rows = [[*system, message("user", size - size // 4), message("assistant", size // 4)] for size in sizes]
    path.write_text("".join(json.dumps({"messages": row}) + "\n" for row in rows), "utf-8")
    return path


def main() -> None:
    errors = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in SHEETS:
            data = write_sheet(Path(scratch, "data.jsonl"), name, ROWS)
            val = write_sheet(Path(scratch, "val.jsonl"), name, 2)
            for flags in SETTINGS:
                shared = ["--init", MODEL, "--data", data, "--val", val, "--batch-size", 8, "--epochs", 1]
                run = snug(
                    "sft",
                    *shared,
                    *flags.split(),
                    "--device",
                    "cpu",
                    "--out",
                    Path(scratch, str(len(errors))),
                )
                memory = run["predicted_memory_bytes"] / run["rss"] - 1
                speed = run["predicted_tokens_per_second"] / run["tokens_per_second"] - 1
                errors.append((abs(memory), abs(speed)))
                found = f"{run['rss'] / GIB:5.2f} GiB  memory {memory:+6.1%}  speed {speed:+6.1%}"
                print(f"{found}  {name} {flags}", flush=True)
    for what, each, aim in zip(("Memory", "Speed"), zip(*errors, strict=True), (0.1, 0.25), strict=True):
        print(
            f"{what}: median {statistics.median(each):.1%}, worst {max(each):.1%}: {verdict(max(each) < aim)}"
        )


if __name__ == "__main__":
    main()
