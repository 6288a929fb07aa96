"""Try snuglm on this machine, with no network, and write one Markdown file to attach to a bug report.

    python benchmarks/device_report.py [PART ...] [--device cuda] [--out device-report.md]

It takes under eight minutes, goes on past a part that fails or hangs, and then exits with 1.
"""

import argparse
import contextlib
import getpass
import importlib.metadata
import platform
import re
import sys
import tempfile
import textwrap
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

from device_parts import PARTS
from device_trial import ROOT, Failed, OutOfTime, Part, Skipped, Trial

TITLE = "# snuglm device report"
MINUTES = 7.75
PACKAGES = ("snuglm", "torch", "triton", "transformers", "tokenizers", "numpy")


@dataclass
class Section:
    title: str
    outcome: str = "not run"
    seconds: float = 0.0
    text: str = ""


def tried(part: Part, trial: Trial, deadline: float) -> Section:
    began = time.monotonic()
    trial.deadline, trial.lines, trial.variables = min(deadline, began + part.seconds), [], {}
    try:
        if began >= deadline:
            raise OutOfTime("The report's time was up before this part. Run it by itself.")
        outcome = part.run(trial) or "ok"
    except (Failed, Skipped) as end:
        outcome = end.outcome
        trial.say(str(end))
    except Exception:
        outcome = Failed.outcome
        trial.say(traceback.format_exc())
    return Section(part.title, outcome, time.monotonic() - began, anonymous("\n".join(trial.lines), trial))


def anonymous(text: str, trial: Trial) -> str:
    """Without the folders, the user and the machine's name."""
    places = {
        trial.folder: "<scratch>",
        Path(sys.prefix): "<python>",
        ROOT: "<snuglm>",
        Path.home(): "<home>",
    }
    names = {str(path): shown for path, shown in places.items() if path.name}
    names |= {Path.home().name: "<user>", platform.node(): "<host>", platform.node().split(".")[0]: "<host>"}
    with contextlib.suppress(OSError, KeyError, ImportError):  # A container's user may have no name.
        names[getpass.getuser()] = "<user>"
    for name in sorted(filter(None, names), key=len, reverse=True):
        pattern = rf"(?<![^\W_]|<){re.escape(name)}(?![^\W_])"
        text = re.sub(pattern, names[name], text, flags=re.IGNORECASE)
    return text


def versions() -> str:
    found = [f"Python {platform.python_version()}"]
    for name in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found.append(f"{name} {importlib.metadata.version(name)}")
    return ", ".join(found)


def markdown(sections: list[Section], device: str) -> str:
    system = f"{platform.platform()}, `--device {device}`, {time.strftime('%Y-%m-%d')}."
    lines = [TITLE, "", system, f"{versions()}.", "", "| Part | Result | Seconds |", "|---|---|---|"]
    lines += [f"| {each.title} | {each.outcome} | {each.seconds:.0f} |" for each in sections]
    for each in sections:
        # Indented, whatever a command printed stays text.
        lines += ["", f"## {each.title}: {each.outcome}", "", textwrap.indent(each.text.rstrip(), "    ")]
    return "\n".join(lines) + "\n"


def write_report(parts: list[Part], out: Path, device: str, seconds: float) -> list[Section]:
    """The file is written after every part, so that even a crash of the machine leaves what came before."""
    deadline, sections = time.monotonic() + seconds, [Section(part.title) for part in parts]
    out.write_text(markdown(sections, device), encoding="utf-8")
    with tempfile.TemporaryDirectory(prefix="snug-report-", ignore_cleanup_errors=True) as folder:
        trial = Trial(Path(folder).resolve(), device)
        for at, part in enumerate(parts):
            print(f"{part.title} ... ", end="", flush=True)
            sections[at] = tried(part, trial, deadline)
            print(f"{sections[at].outcome}, {sections[at].seconds:.0f} s", flush=True)
            out.write_text(markdown(sections, device), encoding="utf-8")
    return sections


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"Default: all of {', '.join(PARTS)}.")
    parser.add_argument("--device", default="auto", choices=["auto", "cpu", "cuda", "mps", "xpu"])
    parser.add_argument("--out", type=Path, default=Path("device-report.md"))
    options = parser.parse_args()
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"Unknown part {unknown[0]!r}. Choose from: {', '.join(PARTS)}.")
    out, parts = options.out, [PARTS[name] for name in dict.fromkeys(options.parts or PARTS)]
    try:
        if out.exists() and not out.read_bytes().startswith(TITLE.encode()):
            parser.error(f"{out} exists and is not a device report. Choose another --out.")
        sections = write_report(parts, out, options.device, 60 * MINUTES)
    except OSError as error:
        parser.error(f"Cannot write {error.filename or out}: {error.strerror}.")
    except KeyboardInterrupt:
        print(f"\nInterrupted. {out} has the parts that ended.")
        return 130
    print(f"Wrote {out}.")
    return int(any(each.outcome in (Failed.outcome, OutOfTime.outcome) for each in sections))


if __name__ == "__main__":
    sys.exit(main())
