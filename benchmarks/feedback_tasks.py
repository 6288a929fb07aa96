"""Does a model take on a preference, or raise a reward, with no flag but the data, the reward and a budget?

    python benchmarks/feedback_tasks.py [apologies concise sums topics] [--minutes M]

transformers judges the export and the first model, on fresh rows that were not among those given.
"""

import argparse
import runpy
import statistics
import tempfile
from pathlib import Path

import torch
from running import snug, verdict
from transformers import AutoModelForCausalLM, AutoTokenizer

EXAMPLES = Path(__file__).parents[1] / "examples/feedback.py"
TASKS = runpy.run_path(str(EXAMPLES))
ROWS, MAX_TOKENS = 48, 64


def is_the_sum(reply: str, row: dict) -> float:
    numbers = "".join(letter if letter.isdigit() else " " for letter in reply).split()
    return float(numbers[-1:] == [row["answer"]])


# Each task's reward if it has one, and what a reply should show.
MEASURES = {
    "apologies": (
        None,
        "says sorry and offers a remedy",
        lambda reply, _: (
            "sorry" in reply.lower() and any(word in reply for word in ("refund", "another", "order number"))
        ),
    ),
    "concise": (
        None,
        "is one sentence",
        lambda reply, _: reply.strip().endswith(".") and reply.count(".") == 1,
    ),
    "sums": ("number", "is right", is_the_sum),
    "topics": (f"{EXAMPLES}:brevity", "earns", TASKS["brevity"]),
}


@torch.inference_mode()
def judged(model_name: str, rows: list[dict]) -> tuple[list[str], list[float]]:
    """The greedy replies, and by how much each chosen reply is likelier than the rejected one."""
    tokenizer = AutoTokenizer.from_pretrained(model_name, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    asked = [[{"role": "user", "content": row["prompt"]}] for row in rows]
    inputs = tokenizer.apply_chat_template(
        asked, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    written = model.generate(**inputs, max_new_tokens=MAX_TOKENS, do_sample=False)
    replies = tokenizer.batch_decode(written[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    def log_prob(at: int, reply: str) -> float:
        start = int(inputs["attention_mask"][at].sum())
        whole = [*asked[at], {"role": "assistant", "content": reply}]
        ids = tokenizer.apply_chat_template(whole, return_tensors="pt")["input_ids"][0]
        logits = model(ids[None, :-1], logits_to_keep=len(ids) - start).logits[0]
        return float(logits.log_softmax(-1).gather(1, ids[start:, None]).sum())

    pairs = [(at, row) for at, row in enumerate(rows) if "chosen" in row]
    return replies, [log_prob(at, row["chosen"]) - log_prob(at, row["rejected"]) for at, row in pairs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", nargs="*", default=list(MEASURES))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--minutes", type=float, help="Default: 2 for pairs and 5 for a reward.")
    parser.add_argument("--keep", type=Path, help="Leave the runs in this folder.")
    options = parser.parse_args()
    for task in options.tasks:
        reward, meaning, measure = MEASURES[task]
        given = {row["prompt"] for row in TASKS["rows_of"](task, 300, 0)}
        rows = [row for row in TASKS["rows_of"](task, 10 * ROWS, 1) if row["prompt"] not in given][:ROWS]
        with tempfile.TemporaryDirectory() as scratch:
            file = TASKS["write_task"](task, Path(scratch, f"{task}.jsonl"))
            flags = [
                "--minutes",
                options.minutes or (5 if reward else 2),
                *(["--reward", reward] if reward else []),
            ]
            found = snug("tune", options.model, file, *flags, "--out", Path(options.keep or scratch, task))
            (old, old_leads), (new, new_leads) = (
                judged(each, rows) for each in (options.model, found["export"])
            )
        before, after = (statistics.fmean(map(measure, replies, rows)) for replies in (old, new))
        memory = f"{found['peak_memory_bytes'] >> 20} MiB (predicted {found['predicted_memory_bytes'] >> 20})"
        print(
            f"{task}: {found['step']} steps, {found['seconds'] / 60:.1f} minutes, {memory}, "
            f"{found['verdict']}"
        )
        print(f"  a reply {meaning}: {before:.2f}, then {after:.2f}")
        if new_leads:
            share = statistics.fmean(now > was for was, now in zip(old_leads, new_leads, strict=True))
            print(f"  pairs whose chosen reply gained: {share:.0%}, {verdict(share > 0.8)}")
        print(f"  {rows[0]['prompt']!r}\n  {old[0][:100]!r}\n  {new[0][:100]!r}", flush=True)


if __name__ == "__main__":
    main()
