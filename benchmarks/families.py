"""Every causal language model of transformers, shrunken and random, against transformers and peft.

    python benchmarks/families.py                        # logits of all families
    python benchmarks/families.py --checks all --named   # everything, on the families that the tests name
    python benchmarks/families.py --checks all --real    # everything, on the real GPT-2 and Pythia
    python benchmarks/families.py --multimodal           # the text part of multimodal checkpoints

A family passes, packed or padded, or is refused from its config. On anything else the exit status is 1.
"""

import argparse
import logging
import os
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from snuglm.core.errors import UserError, first_line
from snuglm.weights.locate import model_config, open_model

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import tiny_families as tiny

MULTIMODAL = ("qwen3_5", "qwen3_5_moe", "gemma3", "gemma4", "gemma4_unified", "mistral3", "llama4", "llava")
REAL = ("openai-community/gpt2", "EleutherAI/pythia-70m")
CHECKS = {
    "logits": tiny.check_logits,
    "decoding": tiny.check_decoding,
    "gradients": tiny.check_gradients,
    "export": tiny.check_export,
    "bf16": tiny.check_bf16,
    "nf4": tiny.check_nf4,
    "lora": lambda *model: tiny.check_tuning(*model, "--lora-rank", 2),
    "full": tiny.check_tuning,
    "processes": tiny.check_processes,
}


def outcome(name: str, folder: Path, checks: list[str], verbose: bool) -> tuple[str, str]:
    try:
        if name in REAL:
            folder.symlink_to(open_model(name).folder)
            reference = tiny.in_transformers(folder)
        elif checks == ["multimodal"]:
            reference = tiny.tiny_model(folder, name, transformers.AutoModelForImageTextToText)
        else:
            reference = tiny.tiny_model(folder, name)
    except Exception as error:
        return "not built", f"{type(error).__name__}: {first_line(error)}"
    try:
        foreign = model_config(str(folder))[0].foreign
    except UserError as error:
        if verbose:
            traceback.print_exc(-6)
        return "refused", str(error).partition(": ")[2]
    faults = []
    for check in checks:
        try:
            (tiny.check_multimodal if check == "multimodal" else CHECKS[check])(folder, reference)
        except Exception as error:
            if verbose:
                traceback.print_exc(-6)
            faults.append(f"{check}: {type(error).__name__}: {' '.join(str(error).split())[:200]}")
    turns = ""
    if foreign and not foreign.row_caches:
        turns = "reads each prompt alone" if foreign.batches else "decodes one sequence at a time"
    passed = "padded" if foreign and not foreign.packs else "packed"
    return ("FAILED", "; ".join(faults)) if faults else (passed, turns)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("families", nargs="*", help="Values of model_type. Default: all.")
    parser.add_argument("--checks", nargs="+", default=["logits"], choices=[*CHECKS, "all"])
    parser.add_argument("--named", action="store_const", const=tiny.NAMED, dest="group")
    parser.add_argument("--real", action="store_const", const=REAL, dest="group")
    parser.add_argument("--multimodal", action="store_true", help="Check whole checkpoints of such families.")
    parser.add_argument("--verbose", action="store_true", help="Show tracebacks.")
    args = parser.parse_args()
    checks = list(CHECKS) if "all" in args.checks else args.checks
    if args.multimodal:
        checks, args.group = ["multimodal"], MULTIMODAL
    transformers.logging.set_verbosity(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    counts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["SNUG_CACHE"] = cache
        for name in args.families or args.group or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            with tempfile.TemporaryDirectory() as scratch:
                result, detail = outcome(name, Path(scratch, "model"), checks, args.verbose)
            counts[result] += 1
            print(f"{name:28} {result:10} {detail}".rstrip(), flush=True)
    print(
        f"transformers {transformers.__version__}: " + ", ".join(f"{n} {k}" for k, n in counts.most_common())
    )
    return 1 if counts["FAILED"] else 0


if __name__ == "__main__":
    sys.exit(main())
