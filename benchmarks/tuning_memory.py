"""Do large models tune in little memory on a CPU, with no flag for it but --memory-limit?

    python benchmarks/tuning_memory.py 1.7b --data CONVERSATIONS   # downloads 3.4 GB
    python benchmarks/tuning_memory.py 8b [--folder KEPT]          # writes 16 GB
    python benchmarks/tuning_memory.py 70b                         # on paper

Each figure is the operating system's peak resident size.
"""

import argparse
import tempfile
from pathlib import Path

from random_models import LLAMA_8B, LLAMA_70B, write_config, write_conversations, write_model
from running import GIB, metrics, snug, verdict

SMOL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def described(run: dict) -> str:
    execution = run["execution"]
    return (
        f"{run['rss'] / GIB:.2f} GiB ({run['predicted_memory_bytes'] / GIB:.2f} predicted), "
        f"{run['tokens_per_second']:.1f} tokens/s; {execution['base_dtype']}, "
        f"offload {execution['offload']}, "
        f"micro-batch {execution['micro_batch']}, {execution['recompute_layers']} blocks recomputed"
    )


def real_model(scratch: Path, data: Path, steps: int) -> None:
    """The resident run gets the rank that the planner chose for the other."""
    rows = data.read_text("utf-8").splitlines(keepends=True)
    (scratch / "val.jsonl").write_text("".join(rows[:4]), encoding="utf-8")
    (scratch / "data.jsonl").write_text("".join(rows[4:]), encoding="utf-8")
    shared = ["sft", "--init", SMOL, "--data", scratch / "data.jsonl", "--val", scratch / "val.jsonl"]
    shared += ["--steps", steps, "--batch-size", 2, "--eval-every", 0, "--device", "cpu"]
    small = snug(*shared, "--out", scratch / "small", "--memory-limit", "1GiB")
    print(f"In 1 GiB: {described(small)}: {verdict(small['rss'] <= GIB)}", flush=True)
    rank = snug("info", scratch / "small")["stages"][0]["recipe"]["lora_rank"]
    resident = snug(*shared, "--out", scratch / "resident", "--lora-rank", rank, "--offload", "none")
    print(f"Resident: {described(resident)}")
    losses = [[row["loss"] for row in metrics(scratch / name)] for name in ("small", "resident")]
    apart = max(abs(one - other) for one, other in zip(*losses, strict=True))
    same = apart < 1e-3 and abs(small["val_loss"] - resident["val_loss"]) < 1e-3
    print(
        f"Rank {rank}; validation loss {small['val_loss']:.5f} and {resident['val_loss']:.5f}; training loss "
        f"from {losses[0][0]:.3f} to {losses[0][-1]:.3f}, at most {apart:.1e} apart: {verdict(same)}"
    )


def random_model(scratch: Path, folder: Path) -> None:
    model = write_model(folder / "llama-8b", LLAMA_8B)
    data = write_conversations(scratch / "data.jsonl", 2, 512)
    val = write_conversations(scratch / "val.jsonl", 1, 4)
    run = snug(
        *("sft", "--init", model, "--data", data, "--val", val, "--out", scratch / "run", "--device", "cpu"),
        *("--context", 512, "--batch-size", 1, "--steps", 1, "--memory-limit", "2GiB"),
    )
    print(f"A step of {run['tokens']} tokens: {described(run)}: {verdict(run['rss'] <= 2 * GIB)}")


def on_paper(scratch: Path) -> None:
    for name, config in (("8B", LLAMA_8B), ("70B", LLAMA_70B)):
        model = write_config(scratch / name, config)
        for device in (
            "--memory-limit 2GiB",
            "--memory-limit 6GiB",
            "--gpu RTX4060",
            "--gpu T4",
            "--gpu RTX4090",
        ):
            plan = snug("plan", "--init", model, "--context", 512, "--batch-size", 8, *device.split())
            print(
                f"{name} {device}: {'fits' if plan['fits'] else 'needs'} "
                f"{plan['peak_memory_bytes'] / GIB:.1f} "
                f"GiB, {plan['tokens_per_second']:.2g} tokens/s, rank {plan['recipe']['lora_rank']} on "
                f"{plan['execution']['base_dtype']}; {plan['summary']}",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("size", choices=("1.7b", "8b", "70b"))
    parser.add_argument("--data", type=Path, help="Conversations in JSONL.")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--folder", type=Path, help="Keep the random model here for the next time.")
    options = parser.parse_args()
    if options.size == "1.7b" and not options.data:
        parser.error("1.7b needs --data")
    with tempfile.TemporaryDirectory() as scratch:
        if options.size == "1.7b":
            real_model(Path(scratch), options.data, options.steps)
        elif options.size == "8b":
            random_model(Path(scratch), options.folder or Path(scratch))
        else:
            on_paper(Path(scratch))


if __name__ == "__main__":
    main()
