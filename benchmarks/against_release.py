"""Does this checkout give what another gives? Weights, optimizer state, shards and text, bit for bit.

python benchmarks/against_release.py CHECKOUT [--only lora] [--speed [--turns 3]]

Both are used through the command line alone, on the CPU. The exit status is 1 if anything differs.
"""

import argparse
import contextlib
import hashlib
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from running import SNUG, measured, metrics, verdict
from safetensors import deserialize

HERE = Path(__file__).resolve().parent.parent
# Every choice that the planner would make by the clock is given.
CPU = "--device cpu --precision fp32 --muon-precision fp32 --no-compile --seed 3"
SHORT = f"--steps 6 --batch-size 4 --micro-batch 4 {CPU}"
SHAPE = "--layers 2 --width 64 --heads 4 --kv-heads 2 --mlp 96 --context 64"
TRAIN = f"train --data data {SHAPE} {SHORT} --no-priors --negatives 0 --context-warmup 0 --dropout 0"
TUNE = f"sft --init muon --data ../chat.jsonl {SHORT}"
LORA = f"{TUNE} --lora-rank 4"
BF16 = "--weights-dtype bf16"
# By the folder that each writes. Of a flag that is given twice, the second counts.
WRITING = {
    "data": "prepare ../text --vocab-size 400",
    "data-with-val": "prepare ../text/0.txt ../rows.csv ../rows.jsonl --val ../text/1.txt --tokenizer data",
    "muon": f"{TRAIN} --optimizer muon",
    "adamw": f"{TRAIN} --optimizer adamw",
    "lion": f"{TRAIN} --optimizer lion",
    "muon-bf16": f"{TRAIN} --optimizer muon {BF16}",
    "adamw-bf16": f"{TRAIN} --optimizer adamw {BF16}",
    "lion-bf16": f"{TRAIN} --optimizer lion {BF16}",
    "default-recipe": f"train --data data {SHAPE} {SHORT}",
    "priors": f"{TRAIN} --priors --width 128",
    "negatives": f"{TRAIN} --negatives 32",
    "dropout": f"{TRAIN} --dropout 0.1",
    "context-warmup": f"{TRAIN} --context-warmup 0.7 --context 256",
    "in-backward": f"{TRAIN} --in-backward",
    "grad-checkpoint": f"{TRAIN} --grad-checkpoint --dropout 0.1",
    "accumulation": f"{TRAIN} --micro-batch 1 --weight-decay 0.1 --warmup-steps 2",
    "tied-windows": f"{TRAIN} --tie --window-pattern SL",
    "bf16-products": f"{TRAIN} --precision bf16 --muon-precision bf16",
    "fp16-products": f"{TRAIN} --precision fp16",
    "continued": f"train --data data --init muon {SHORT}",
    "two-processes": f"{TRAIN} --nproc 2 --micro-batch 2 --no-shard",
    "two-processes-sharded": f"{TRAIN} --nproc 2 --micro-batch 2 --shard",
    "full": TUNE,
    "full-bf16": f"{TUNE} {BF16}",
    "full-dropout": f"{TUNE} --dropout 0.1",
    "full-muon": f"{TUNE} --optimizer muon",
    "lora": LORA,
    "lora-bf16": f"{LORA} {BF16}",
    "lora-dropout": f"{LORA} --dropout 0.1 --grad-checkpoint",
    "lora-muon": f"{LORA} --optimizer muon",
    "lora-merged": "export lora",
    "lora-adapter": "export lora --format peft",
    "grown": "grow muon --layers 3 --width 96",
}
GREEDY, SEEDED = "--temperature 0 --max-tokens 24", "--seed 5 --top-p 0.9 --max-tokens 24"
PRINTING = {
    "generate-greedy": f"generate muon --prompt The {GREEDY}",
    "generate-seeded": f"generate muon --prompt The {SEEDED}",
    "chat-greedy": f"chat full --prompt Hello {GREEDY}",
    "chat-seeded": f"chat lora --prompt Hello --system Brief {SEEDED}",
    "eval": "eval muon --text ../text/0.txt",
    "eval-lora": "eval lora --text ../text/0.txt",
}
CASES = {name: f"{line} --out {name}" for name, line in WRITING.items()}
CASES |= {name: f"{line} --device cpu" for name, line in PRINTING.items()}
# The cases that others read.
NEEDED = ("data", "muon", "full", "lora")
# What a result or a line of metrics.jsonl holds that does not depend on the clock.
STEADY = ("step", "tokens", "lr", "loss", "grad_norm", "val_loss", "val_bpb", "bpb", "text", "fingerprint")
TIMED = {
    "pretraining": f"train --data data --preset 5m --steps 20 --batch-size 8 --micro-batch 8 {CPU}",
    "LoRA": "sft --init pretraining-0 --data ../chat.jsonl --lora-rank 8 "
    f"--steps 20 --batch-size 16 --micro-batch 16 {CPU}",
}
NOISE = 0.03
# `python -m snuglm` for each command line in one process, since importing torch takes longer than they do.
IN_ONE_PROCESS = """
import contextlib, json, runpy, sys
for name, line in json.load(sys.stdin).items():
    sys.argv = ["snug", *line.split(), "--json"]
    with open(name + ".out", "w") as out, contextlib.redirect_stdout(out):
        with open(name + ".err", "w") as err, contextlib.redirect_stderr(err):
            with contextlib.suppress(SystemExit):
                runpy.run_module("snuglm", run_name="__main__")
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout", type=Path, help="The other checkout.")
    parser.add_argument("--only", default="", help="Only the cases with this in their name.")
    parser.add_argument("--speed", action="store_true", help="Compare speed and peak memory instead.")
    parser.add_argument("--turns", type=int, default=3, help="Runs of each checkout for --speed.")
    options = parser.parse_args()
    if not (options.checkout / "src/snuglm").is_dir():
        parser.error(f"{options.checkout} is not a checkout of snuglm.")
    if not any(options.only in name for name in CASES):
        parser.error(f"--only {options.only} matches none of: {', '.join(CASES)}.")
    with tempfile.TemporaryDirectory() as scratch:
        write_sources(Path(scratch))
        checkouts = {Path(scratch, "other"): options.checkout.resolve(), Path(scratch, "this"): HERE}
        for folder in checkouts:
            folder.mkdir()
        if options.speed:
            met = compare_speed(checkouts, options.turns)
        else:
            met = compare_results(checkouts, options.only)
    sys.exit(0 if met else 1)


def write_sources(folder: Path) -> None:
    pick = random.Random(0)
    words = [
        "The",
        "miller",
        "sailor",
        "paints",
        "counts",
        "green",
        "boats",
        "lanterns",
        "café",
        "日本",
        "17",
    ]

    def sentence() -> str:
        return " ".join(pick.choices(words, k=pick.randint(3, 14))) + "."

    def conversation() -> str:
        turns = [{"role": role, "content": sentence()} for role in ("user", "assistant") * pick.randint(1, 2)]
        return json.dumps({"messages": turns})

    files = {f"text/{number}.txt": [sentence() for _ in range(100)] for number in range(20)}
    files["rows.csv"] = ["id,text", *(f"{number},{sentence()}" for number in range(30))]
    files["rows.jsonl"] = [json.dumps({"text": sentence()}) for _ in range(30)]
    files["chat.jsonl"] = [conversation() for _ in range(100)]
    (folder / "text").mkdir()
    for name, lines in files.items():
        (folder / name).write_text("\n".join(lines) + "\n", encoding="utf-8")


def compare_results(checkouts: dict[Path, Path], only: str) -> bool:
    cases = {name: line for name, line in CASES.items() if only in name or name in NEEDED}

    def run_all(folder: Path) -> None:
        environment = os.environ | {"PYTHONPATH": str(checkouts[folder] / "src"), "OMP_NUM_THREADS": "1"}
        command = [sys.executable, "-P", "-c", IN_ONE_PROCESS]
        subprocess.run(command, input=json.dumps(cases), text=True, cwd=folder, env=environment, check=True)

    with ThreadPoolExecutor() as pool:
        list(pool.map(run_all, checkouts))
    verdicts = {name: judged(name, *checkouts) for name in cases}
    for name, (_, text) in verdicts.items():
        print(f"{name:24}{text}")
    same = sum(is_same for is_same, _ in verdicts.values())
    print(f"\n{same} of {len(cases)} cases are the same: {verdict(same == len(cases))}")
    return same == len(cases)


def judged(name: str, other: Path, this: Path) -> tuple[bool, str]:
    for folder in (other, this):
        if not (folder / f"{name}.out").read_text():
            return False, f"FAILED in {folder.name}: {(folder / f'{name}.err').read_text().strip()[-300:]}"
    was, now = outcome(other, name), outcome(this, name)
    if differing := [key for key in was | now if was.get(key) != now.get(key)]:
        return False, f"DIFFERS in {len(differing)} of {len(was)} values: {', '.join(differing[:3])}"
    return True, f"same in {len(was)} values"


def outcome(folder: Path, name: str) -> dict[str, object]:
    """All that a case gave. Tensors count by name, whichever file holds them."""
    result, written = json.loads((folder / f"{name}.out").read_text()), folder / name
    found = {key: result[key] for key in STEADY if key in result}
    for path in sorted(written.rglob("*.safetensors")):
        for key, tensor in sorted(deserialize(path.read_bytes())):
            place = (path.parent.relative_to(written) / key).as_posix()
            found[place] = tensor["dtype"], tensor["shape"], hashlib.sha256(tensor["data"]).digest()
    for path in [*written.glob("*.bin"), *written.glob("tokenizer.json")]:
        found[path.name] = path.read_bytes()
    if (written / "metrics.jsonl").exists():
        found["metrics.jsonl"] = [[row.get(key) for key in STEADY] for row in metrics(written)]
    return found


def compare_speed(checkouts: dict[Path, Path], turns: int) -> bool:
    def snug(folder: Path, line: str) -> dict:
        python_path = f"PYTHONPATH={checkouts[folder] / 'src'}"
        with contextlib.chdir(folder):
            return measured("env", python_path, *SNUG, *line.split(), "--json")

    for folder in checkouts:
        snug(folder, CASES["data"])
    met = True
    print(f"{f'Medians of {turns}':28}{'other':>10}{'this':>10}{'ratio':>8}")
    for name, line in TIMED.items():
        figures: dict[Path, list[dict[str, float]]] = {folder: [] for folder in checkouts}
        for turn in range(turns):
            # Each goes first in every other turn, so that a drifting machine favours neither.
            for folder in sorted(checkouts, reverse=turn % 2 == 0):
                result = snug(folder, f"{line} --eval-every 0 --out {name}-{turn}")
                step_ms = statistics.median(row["step_ms"] for row in metrics(folder / f"{name}-{turn}"))
                figures[folder].append(
                    {"step, ms": step_ms, "command, s": result["seconds"], "peak, MiB": result["rss"] / 2**20}
                )
        for figure in ("step, ms", "command, s", "peak, MiB"):
            was, now = (statistics.median(each[figure] for each in figures[folder]) for folder in checkouts)
            no_worse = now <= was * (1 + NOISE)
            print(f"{f'{name} {figure}':28}{was:10.1f}{now:10.1f}{now / was:8.3f}  {verdict(no_worse)}")
            met = met and no_worse
    return met


if __name__ == "__main__":
    main()
