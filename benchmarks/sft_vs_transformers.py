"""Is a LoRA step 1.5 times as fast as peft's, and 3 times under a long system message?

    python benchmarks/sft_vs_transformers.py CONVERSATIONS [--precision bf16] [--their-micro-batches 1 4]
    python benchmarks/sft_vs_transformers.py --shared

Each side runs in its own process on the CPU, on the same batches, in one precision, with AdamW and adapters
on every projection. `snug sft` runs as a user would run it. transformers gets padded micro-batches of like
length, of each size in turn, and computes logits for the replies only; its fastest counts. The first step is
left out.
"""

import argparse
import json
import runpy
import sys
import tempfile
import time
from pathlib import Path

from running import GIB, measured, metrics, snug, verdict

from snuglm.data.chat.batches import ChatBatches, default_context, load_chat_data
from snuglm.data.chat.encoding import Encoding
from snuglm.weights.locate import open_model

RATE, SEED = 1e-3, 0
TASKS = runpy.run_path(str(Path(__file__).parents[1] / "examples/tasks.py"))


def write_shared(path: Path) -> str:
    """Short tickets, under a system message of about 300 tokens."""
    teams = [f"{team}: {about.replace('|', ', ')}." for team, (about, _) in TASKS["TEAMS"].items()]
    system = " ".join(
        ["Name the team that should get the ticket.", *(f"Choose {each} Say nothing else." for each in teams)]
    )
    rows = [
        {"system": system, "prompt": text, "reply": team}
        for text, team in TASKS["rows_of"]("tickets", 300, 0)
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def batches_of(options: argparse.Namespace) -> list[list]:
    stored = open_model(options.model)
    data = load_chat_data([options.data], [], stored.tokenizer, Encoding(default_context(stored.spec)))
    source = ChatBatches(data, options.batch_size, SEED)
    return [source.batch(step) for step in range(1, options.steps + 1)]


def with_snuglm(options: argparse.Namespace, out: Path) -> dict:
    flags = {"init": options.model, "data": options.data, "out": out, "lora-rank": options.rank}
    flags |= {"steps": options.steps, "batch-size": options.batch_size, "lr": RATE, "seed": SEED}
    flags |= {
        "device": "cpu",
        "precision": options.precision,
        "base-dtype": options.precision,
        "eval-every": 0,
    }
    result, rows = snug("sft", *(f"--{name}={value}" for name, value in flags.items())), metrics(out)
    return {
        "steps": [row["step_ms"] / 1000 for row in rows],
        "first_loss": rows[0]["loss"],
        "rss": result["rss"],
    }


def with_transformers(options: argparse.Namespace) -> dict:
    import peft
    import torch
    import torch.nn.functional as F
    from torch.nn.utils.rnn import pad_sequence
    from transformers import AutoModelForCausalLM

    narrow = options.precision == "bf16"
    base = AutoModelForCausalLM.from_pretrained(
        open_model(options.model).folder, dtype=torch.bfloat16 if narrow else torch.float32
    )
    adapters = peft.LoraConfig(r=options.rank, lora_alpha=2 * options.rank, target_modules="all-linear")
    model = peft.get_peft_model(base, adapters).train()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=RATE, fused=True)
    seconds, losses, size = [], [], options.their_side
    for batch in batches_of(options):
        began, targets, total = time.perf_counter(), sum(example.targets for example in batch), 0.0
        batch.sort(key=lambda example: len(example.tokens))
        for part in (batch[start : start + size] for start in range(0, len(batch), size)):
            ids = pad_sequence([torch.from_numpy(each.tokens).long() for each in part], True)
            trained = pad_sequence([torch.from_numpy(each.trained) for each in part], True)[:, 1:]
            with torch.autocast("cpu", torch.bfloat16, enabled=narrow):
                # Padding comes last, so the causal mask is all that it needs.
                hidden = base.base_model(ids[:, :-1], use_cache=False).last_hidden_state
                logits = base.get_output_embeddings()(hidden[trained])
            loss = F.cross_entropy(logits.float(), ids[:, 1:][trained], reduction="sum") / targets
            loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - began)
        losses.append(total)
    return {"steps": seconds, "first_loss": losses[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", nargs="?", help="Conversations, such as GSM8K's test.jsonl.")
    parser.add_argument("--shared", action="store_true", help="Short rows under a long system message.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--their-micro-batches", type=int, nargs="+", default=(1, 2, 4))
    parser.add_argument("--their-side", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        options.data = write_shared(Path(scratch, "rows.jsonl")) if options.shared else options.data
        if options.their_side:
            print(json.dumps(with_transformers(options)))
            return
        tokens = sum(len(example.tokens) - 1 for batch in batches_of(options)[1:] for example in batch)
        sides = {"snuglm": with_snuglm(options, Path(scratch, "run"))}
    for rows in options.their_micro_batches:
        sides[f"peft, micro-batch {rows}"] = measured(sys.executable, *sys.argv, "--their-side", rows)
    for name, side in sides.items():
        side["speed"] = tokens / sum(side["steps"][1:])
        print(
            f"{name:22}{side['speed']:6.0f} tokens/s, {side['rss'] / GIB:.2f} GiB, first loss "
            f"{side['first_loss']:.4f}"
        )
    ours = sides.pop("snuglm")
    speed = ours["speed"] / max(side["speed"] for side in sides.values())
    memory = ours["rss"] / min(side["rss"] for side in sides.values())
    print(f"{speed:.2f} times the speed: {verdict(speed >= (3 if options.shared else 1.5))}")
    print(f"{memory:.0%} of the least memory: {verdict(memory < 1)}")


if __name__ == "__main__":
    main()
