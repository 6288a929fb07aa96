"""Is `chat --prompts` faster than transformers' batched `generate` at its best batch size?

    python benchmarks/prompts_vs_transformers.py FILE.jsonl [--field question] [--rows 64] [--dtype fp32]

Both decode greedily, in turns. transformers gets its prompts sorted by length. Loading is not timed.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import torch
from running import snug, verdict
from transformers import AutoModelForCausalLM, AutoTokenizer

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--field", default="question")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--dtype", choices=DTYPES, default="fp32")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[8, 16, 32, 64])
    options = parser.parse_args()
    lines = options.file.read_text("utf-8").splitlines()[: options.rows]
    prompts = [json.loads(line)[options.field] for line in lines]
    tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=DTYPES[options.dtype])

    def ours() -> tuple[float, dict[str, str]]:
        with tempfile.TemporaryDirectory() as folder:
            source, out = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
            source.write_text("\n".join(json.dumps({"prompt": each}) for each in prompts))
            flags = ["--max-tokens", options.tokens, "--temperature", 0, "--dtype", options.dtype]
            result = snug("chat", options.model, "--prompts", source, "--out", out, "--device", "cpu", *flags)
            rows = map(json.loads, out.read_text("utf-8").splitlines())
            return result["tokens_per_second"], {row["prompt"]: row["reply"] for row in rows}

    def theirs(size: int) -> tuple[float, dict[str, str]]:
        began, count, replies, ordered = time.perf_counter(), 0, {}, sorted(prompts, key=len)
        for at in range(0, len(ordered), size):
            batch = ordered[at : at + size]
            turns = [[{"role": "user", "content": each}] for each in batch]
            inputs = tokenizer.apply_chat_template(
                turns, add_generation_prompt=True, padding=True, return_tensors="pt"
            )
            new = model.generate(**inputs, max_new_tokens=options.tokens, do_sample=False)
            new = new[:, inputs["input_ids"].shape[1] :]
            count += int(((new != tokenizer.pad_token_id).sum(1) + 1).clamp(max=new.shape[1]).sum())
            replies |= zip(batch, tokenizer.batch_decode(new, skip_special_tokens=True), strict=True)
        return count / (time.perf_counter() - began), replies

    ratios = []
    for size in options.batch_sizes:
        (speed, replies), (their_speed, their_replies) = ours(), theirs(size)
        same = sum(replies[each] == their_replies[each] for each in prompts)
        ratios.append(speed / their_speed)
        print(
            f"snuglm {speed:.0f} tokens/s, transformers {their_speed:.0f} at batch {size}: {ratios[-1]:.2f}"
        )
        print(f"  {same} of {len(prompts)} replies are equal", flush=True)
    print(verdict(min(ratios) > 1))
    sys.exit(min(ratios) <= 1)


if __name__ == "__main__":
    main()
