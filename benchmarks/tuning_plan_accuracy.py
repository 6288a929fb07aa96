"""Does `plan --init` predict the peak resident size of `sft` on a CPU?

    python benchmarks/tuning_plan_accuracy.py [--folder KEPT] [--only WORD]

Target: within 10% in every setting.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from random_models import LLAMA_8B, write_conversations, write_model
from running import GIB, snug, verdict

SMOL, GPT2, PYTHIA = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "EleutherAI/pythia-70m"
SMALL = {"dtype": "bfloat16", "hidden_size": 512, "num_hidden_layers": 4, "vocab_size": 32768}
SMALL |= {"num_attention_heads": 8, "num_key_value_heads": 2, "intermediate_size": 2048}
RANDOM = {
    "wide-llama": LLAMA_8B | {"num_hidden_layers": 2},
    "experts": SMALL | {"model_type": "qwen3_moe", "num_experts": 32, "moe_intermediate_size": 512},
    "gemma": SMALL | {"model_type": "gemma3_text", "vocab_size": 65536, "head_dim": 128},
    "linear-attention": SMALL | {"model_type": "qwen3_5_text", "head_dim": 64},
    "sinks": SMALL | {"model_type": "gpt_oss", "num_local_experts": 8, "intermediate_size": 512},
    "convolution": SMALL | {"model_type": "lfm2", "full_attn_idxs": [2]},
}
# The model, the tokens of a conversation, and the flags that both commands get.
CASES = [
    (SMOL, 512, "--batch-size 2 --lora-rank 16"),
    (SMOL, 256, "--batch-size 1"),
    (SMOL, 512, "--batch-size 1 --lora-rank 16 --base-dtype nf4"),
    (SMOL, 512, "--batch-size 2 --memory-limit 640MiB"),
    ("wide-llama", 256, "--batch-size 1 --lora-rank 16 --offload disk"),
    ("wide-llama", 256, "--batch-size 1 --lora-rank 8 --base-dtype nf4 --grad-checkpoint"),
    (GPT2, 512, "--batch-size 1 --lora-rank 16"),
    (GPT2, 512, "--batch-size 2 --lora-rank 16 --offload disk --grad-checkpoint"),
    (PYTHIA, 512, "--batch-size 2"),
    (PYTHIA, 1024, "--batch-size 2 --lora-rank 8 --base-dtype nf4 --offload disk"),
    ("experts", 512, "--batch-size 2 --lora-rank 8 --base-dtype nf4"),
    ("gemma", 1024, "--batch-size 2 --lora-rank 16 --base-dtype bf16"),
    ("linear-attention", 512, "--batch-size 1 --lora-rank 16 --grad-checkpoint"),
    ("sinks", 1024, "--batch-size 1 --lora-rank 4"),
    ("convolution", 512, "--batch-size 4 --lora-rank 16 --offload disk"),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", type=Path, help="Keep the random models here for the next time.")
    parser.add_argument("--only", default="")
    options, errors = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        for number, (name, context, flags) in enumerate(CASES):
            if options.only not in f"{name} {flags}":
                continue
            model = name
            if name in RANDOM:
                model = write_model((options.folder or Path(scratch)) / name, RANDOM[name])
            data = write_conversations(Path(scratch, "data.jsonl"), 8, context)
            val = write_conversations(Path(scratch, "val.jsonl"), 1, 16)
            shared = ["--init", model, "--context", context, *flags.split(), "--device", "cpu", "--steps", 4]
            plan = snug("plan", *shared)
            run = snug("sft", *shared, "--data", data, "--val", val, "--out", Path(scratch, str(number)))
            errors.append(plan["peak_memory_bytes"] / run["rss"] - 1)
            speed = plan["tokens_per_second"] / run["tokens_per_second"] - 1
            found = f"{run['rss'] / GIB:5.2f} GiB  memory {errors[-1]:+6.1%}  speed {speed:+6.1%}"
            print(f"{found}  {name} {context} {flags}", flush=True)
    median, most = statistics.median(map(abs, errors)), max(map(abs, errors))
    print(f"Memory: median error {median:.1%}, worst {most:.1%}: {verdict(most < 0.1)}")


if __name__ == "__main__":
    main()
