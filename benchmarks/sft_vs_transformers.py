"""Does LoRA tuning run 1.3 times as fast as transformers with peft, in 70% of its memory?

    python benchmarks/sft_vs_transformers.py CONVERSATIONS [--steps 5] [--batch-size 8] [--rank 16]

Each side runs in its own process on the CPU, on the same batches, in fp32, with AdamW and adapters on every
projection. `snug sft` runs as a user would run it. transformers gets padded micro-batches of
--their-micro-batch rows; try several. The first step is left out of the speed.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from snuglm.data.chat.batches import ChatBatches, default_context, load_chat_data
from snuglm.data.chat.encoding import Encoding
from snuglm.runtime.host import resident_sizes
from snuglm.weights.locate import open_model

RATE, SEED = 1e-3, 0


def batches_of(options: argparse.Namespace) -> list[list]:
    stored = open_model(options.model)
    data = load_chat_data([options.data], [], stored.tokenizer, Encoding(default_context(stored.spec)))
    source = ChatBatches(data, options.batch_size, SEED)
    return [source.batch(step) for step in range(1, options.steps + 1)]


def with_snuglm(options: argparse.Namespace) -> dict:
    with tempfile.TemporaryDirectory() as scratch:
        flags = {"init": options.model, "data": options.data, "out": scratch, "lora-rank": options.rank}
        flags |= {"steps": options.steps, "batch-size": options.batch_size, "lr": RATE, "seed": SEED}
        flags |= {"optimizer": "adamw", "device": "cpu", "precision": "fp32", "eval-every": 0}
        flags |= {"base-dtype": "fp32"}
        command = ["-m", "snuglm", "sft", "--json", *(f"--{name}={value}" for name, value in flags.items())]
        result = run_python(*command)
        lines = [json.loads(line) for line in Path(scratch, "metrics.jsonl").read_text().splitlines()]
    seconds = [line["step_ms"] / 1000 for line in lines]
    return {"seconds": seconds, "first_loss": lines[0]["loss"], "peak": result["peak_memory_bytes"]}


def with_transformers(options: argparse.Namespace) -> dict:
    import peft
    import torch
    from torch.nn.utils.rnn import pad_sequence
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(open_model(options.model).folder, dtype=torch.float32)
    adapters = peft.LoraConfig(r=options.rank, lora_alpha=2 * options.rank, target_modules="all-linear")
    model = peft.get_peft_model(base, adapters).train()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=RATE, fused=True)
    seconds, losses, size = [], [], options.their_micro_batch or options.batch_size
    for batch in batches_of(options):
        began, targets, total = time.perf_counter(), sum(example.targets for example in batch), 0.0
        for part in (batch[start : start + size] for start in range(0, len(batch), size)):
            ids = pad_sequence([torch.from_numpy(each.tokens).long() for each in part], True, -1)
            trained = pad_sequence([torch.from_numpy(each.trained) for each in part], True)
            labels, mask = ids.where(trained, -100), ids >= 0
            loss = model(ids * mask, mask, labels=labels, num_items_in_batch=targets, use_cache=False).loss
            loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - began)
        losses.append(total)
    return {"seconds": seconds, "first_loss": losses[0], "peak": resident_sizes()[1]}


def run_python(*arguments: str) -> dict:
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="Conversations, such as GSM8K's test.jsonl.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--their-micro-batch", type=int, default=1)
    parser.add_argument("--their-side", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.their_side:
        print(json.dumps(with_transformers(options)))
        return
    targets = sum(example.targets for batch in batches_of(options)[1:] for example in batch)
    ours, theirs = with_snuglm(options), run_python(*sys.argv, "--their-side")
    for name, side in (("snuglm", ours), ("transformers", theirs)):
        side["speed"] = targets / sum(side["seconds"][1:])
        figures = f"{side['speed']:5.0f} target tokens/s, peak {side['peak'] / 2**20:5.0f} MiB"
        print(f"{name:13}{figures}, first loss {side['first_loss']:.4f}")
    print(f"speed {ours['speed'] / theirs['speed']:.2f} times (target: 1.3 or more)")
    print(f"memory {ours['peak'] / theirs['peak']:.0%} (target: 70% or less)")


if __name__ == "__main__":
    main()
