"""Are a million conversations prepared in under 1 GiB, in at most 12 times the time of 100,000, and once?

python benchmarks/conversations_scale.py [--rows 1000000]

Each is a short question and its reply, all different. `snug sft --preview` prepares them as training does.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from running import GIB, SNUG, snug, verdict

from snuglm.data.chat.encoding import TASK

WORDS = ["miller", "sailor", "paints", "counts", "green", "boats", "warm", "bread", "copper", "keys", "the"]


@dataclass
class Pass:
    seconds: float
    processor_seconds: float
    peak: int
    tokenized: bool  # Whether it showed the progress of tokenizing.
    result: dict


def write(path: Path, rows: int) -> None:
    pick = random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        for number in range(rows):
            question, reply = (" ".join(pick.choices(WORDS, k=count)) for count in (8, 12))
            turns = [
                {"role": "user", "content": f"{number}: {question}?"},
                {"role": "assistant", "content": reply},
            ]
            file.write(json.dumps({"messages": turns}) + "\n")


def prepare(model: Path, data: Path, cache: Path) -> Pass:
    command = [*SNUG, "sft", "--init", str(model), "--data", str(data), "--preview", "--json"]
    began = time.perf_counter()
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        child = subprocess.Popen(command, stdout=out, stderr=err, env=os.environ | {"SNUG_CACHE": str(cache)})
        _, status, usage = os.wait4(child.pid, 0)
        out.seek(0), err.seek(0)
        if status:
            sys.exit(err.read())
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        seconds, processor = time.perf_counter() - began, usage.ru_utime + usage.ru_stime
        return Pass(seconds, processor, peak, TASK in err.read(), json.load(out))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="The larger size.")
    rows = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as scratch:
        small, large, text, model, cache = (
            Path(scratch, name) for name in ("small.jsonl", "large.jsonl", "text", "model", "cache")
        )
        write(small, rows // 10)
        write(large, rows)
        snug("prepare", small, "--no-records", "--max-mb", 1, "--vocab-size", 512, "--out", text)
        shape = ("--layers", 1, "--width", 32, "--heads", 1, "--context", 128)
        snug("train", "--data", text, "--out", model, "--steps", 1, "--device", "cpu", *shape)
        passes = [prepare(model, data, cache) for data in (small, large, large)]
    for name, each in zip((f"{rows // 10:,}", f"{rows:,}", "again"), passes, strict=True):
        figures = (
            f"{each.seconds:7.1f} s {each.processor_seconds:7.1f} processor s {each.peak / 2**20:6.0f} MiB"
        )
        print(f"{name:>10}{figures}  {each.result['mean_length']:.0f} tokens a conversation")
    first, second, again = passes
    ratio = second.processor_seconds / first.processor_seconds
    targets = {
        f"at most 12 times the processor time (x{ratio:.1f})": ratio <= 12,
        "under 1 GiB": max(second.peak, again.peak) < GIB,
        "progress is shown": second.tokenized,
        "a rerun tokenizes nothing, and gives the same": not again.tokenized
        and again.result == second.result,
    }
    for target, met in targets.items():
        print(f"{verdict(met):8}{target}")
    sys.exit(0 if all(targets.values()) else 1)


if __name__ == "__main__":
    main()
