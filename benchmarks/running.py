"""Running `snug` and its peers as a user would, and reading the operating system's account of them."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SNUG = [sys.executable, "-m", "snuglm"]
GIB = 2**30


def measured(*command: object) -> dict:
    """The command's JSON output, with its wall-clock `seconds` and its peak resident size as `rss`."""
    began = time.perf_counter()
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        process = subprocess.Popen([*map(str, command)], stdout=out, stderr=err)
        _, status, usage = os.wait4(process.pid, 0)
        out.seek(0), err.seek(0)
        if status:
            sys.exit(f"Failed: {' '.join(map(str, command))}\n{err.read()}")
        rss = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return json.load(out) | {"seconds": time.perf_counter() - began, "rss": rss}


def snug(*arguments: object) -> dict:
    return measured(*SNUG, *arguments, "--json")


def metrics(run: Path) -> list[dict]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text("utf-8").splitlines()]


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"
