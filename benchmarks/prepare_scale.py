"""Does ten times the text take at most 12 times as long, and at most 1.5 times the memory?

    python benchmarks/prepare_scale.py [--mb 50]

The text is Python's standard library, repeated with a numbered heading so that no copy is a duplicate.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from snuglm.data.read.readers import read_documents

FORMS = ("file", "files", "jsonl")
RECORD_CHARS = 1000


def corpus(megabytes: float) -> Iterator[str]:
    size = 0
    for copy in itertools.count():
        for document in read_documents([]):
            yield (text := f"# Copy {copy}\n{document.text}")
            if (size := size + len(text)) >= megabytes * 1e6:
                return


def write(form: str, megabytes: float, folder: Path) -> None:
    folder.mkdir()
    if form == "files":
        for number, text in enumerate(corpus(megabytes)):
            (folder / f"{number}.txt").write_text(text, encoding="utf-8")
        return
    with (folder / ("all.txt" if form == "file" else "all.jsonl")).open("w", encoding="utf-8") as file:
        for number, text in enumerate(corpus(megabytes)):
            if form == "file":
                file.write(text)
            else:
                for at in range(0, len(text), RECORD_CHARS):
                    file.write(json.dumps({"text": f"{number} {text[at : at + RECORD_CHARS]}"}) + "\n")


def measure(form: str, megabytes: float) -> tuple[float, float, float]:
    """Seconds, processor seconds and peak resident MiB of one `snug prepare` with default settings."""
    with tempfile.TemporaryDirectory() as scratch:
        write(form, megabytes, source := Path(scratch, "text"))
        command = [sys.executable, "-m", "snuglm", "prepare", str(source), "--out", f"{scratch}/data"]
        began = time.perf_counter()
        child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - began
        assert status == 0, f"{command} failed"
    return (
        seconds,
        usage.ru_utime + usage.ru_stime,
        usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mb", type=float, default=50, help="The smaller size.")
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS)
    options = parser.parse_args()
    met = True
    for form in options.forms:
        small, large = measure(form, options.mb), measure(form, 10 * options.mb)
        ratios = [after / before for before, after in zip(small, large, strict=True)]
        for unit, before, after, ratio in zip(("s", "processor s", "MiB"), small, large, ratios, strict=True):
            print(f"{form:6}{before:7.1f} ->{after:7.1f} {unit:12}x{ratio:.2f}", flush=True)
        met &= ratios[0] <= 12 and ratios[2] <= 1.5 and large[2] < 1536
    sys.exit(0 if met else "A target was missed.")


if __name__ == "__main__":
    main()
