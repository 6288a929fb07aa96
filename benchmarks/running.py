"""Running `snug` and its peers as a user would, and reading the operating system's account of them."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SNUG = [sys.executable, "-m", "snuglm"]
GIB = 2**30
# Linux starts a child's peak at its parent's, so the command gets a small parent, which reports it.
SMALL_PARENT = """
import os, subprocess, sys
_, status, usage = os.wait4((child := subprocess.Popen(sys.argv[2:])).pid, 0)
os.write(int(sys.argv[1]), str(usage.ru_maxrss).encode())
sys.exit(status and f"Exit status {os.waitstatus_to_exitcode(status)}")
"""


def measured(*command: object) -> dict:
    """The command's JSON output, with its wall-clock `seconds` and its peak resident size as `rss`."""
    began = time.perf_counter()
    with tempfile.TemporaryFile() as peak:
        line = [*map(str, (sys.executable, "-S", "-c", SMALL_PARENT, peak.fileno(), *command))]
        done = subprocess.run(line, capture_output=True, text=True, pass_fds=[peak.fileno()], check=False)
        if done.returncode:
            sys.exit(f"Failed: {' '.join(map(str, command))}\n{done.stderr}")
        peak.seek(0)
        rss = int(peak.read()) * (1 if sys.platform == "darwin" else 1024)
    return json.loads(done.stdout) | {"seconds": time.perf_counter() - began, "rss": rss}


def snug(*arguments: object) -> dict:
    return measured(*SNUG, *arguments, "--json")


def metrics(run: Path) -> list[dict]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text("utf-8").splitlines()]


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"
