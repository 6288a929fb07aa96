"""Is generation at least 1.3 times as fast as `transformers.generate`?

    python benchmarks/generate_vs_transformers.py [--model MODEL] [--tokens 64] [--rounds 5]

Both decode greedily in fp32, in turns, and must give the same text. The time includes reading the prompt.
"""

import argparse
import statistics
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from snuglm.infer.model import load
from snuglm.weights.locate import open_model

PROMPT = (
    "A robe takes 2 bolts of blue fiber and half that much white fiber. To find how many bolts it takes, we"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="For one thread on a busy machine.")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    folder, ours = open_model(options.model).folder, load(options.model, options.device, "fp32")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(options.device)

    def with_snuglm() -> str:
        return ours.generate(PROMPT, max_tokens=options.tokens, temperature=0)

    def with_transformers() -> str:
        inputs = tokenizer(PROMPT, return_tensors="pt").to(options.device)
        ids = theirs.generate(**inputs, max_new_tokens=options.tokens, do_sample=False, pad_token_id=0)
        new = ids[0, inputs["input_ids"].shape[1] :]
        assert len(new) == options.tokens, "The model stopped early; ask for fewer --tokens."
        return tokenizer.decode(new, skip_special_tokens=True)

    assert with_snuglm() == with_transformers(), "The two texts differ."
    speeds: dict[str, list[float]] = {"snuglm": [], "transformers": []}
    for _ in range(options.rounds):
        for name, generate in zip(speeds, (with_snuglm, with_transformers), strict=True):
            began = clock()
            generate()
            speeds[name].append(options.tokens / (clock() - began))
    for name, measured in speeds.items():
        print(f"{name:13}{statistics.median(measured):6.1f} tokens/s")
    ratios = [a / b for a, b in zip(*speeds.values(), strict=True)]
    print(f"ratio {statistics.median(ratios):.2f}, from {min(ratios):.2f} to {max(ratios):.2f} (target: 1.3)")


if __name__ == "__main__":
    main()
