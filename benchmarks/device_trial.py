"""Running the commands of one part of the device report, within its time."""

import contextlib
import json
import os
import re
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from running import SNUG

ROOT = Path(__file__).resolve().parents[1]
SECRET_NAME = re.compile(r"TOKEN(?!IZ)|SECRET|PASSW|CREDENTIAL|_KEY|_PROXY|_URL", re.IGNORECASE)
SETTINGS = {"HF_HUB_OFFLINE": "1", "PYTHONIOENCODING": "utf-8", "PYTHONUNBUFFERED": "1", "NO_COLOR": "1"}
LINES_KEPT = 150


class Failed(Exception):
    outcome = "FAILED"


class OutOfTime(Failed):
    outcome = "TIMED OUT"


class Skipped(Exception):
    outcome = "skipped"


@dataclass(eq=False)
class Trial:
    """What a part works with. All its slow work goes through here, in processes that can be killed."""

    folder: Path  # Shared by the parts, and deleted at the end.
    device: str
    deadline: float = 0.0
    lines: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)  # For the commands of this part.

    def say(self, text: str) -> None:
        """Add to the part's section. It is kept even if the part then fails."""
        self.lines += text.split("\n")

    def check_time(self) -> None:
        if time.monotonic() > self.deadline:
            raise OutOfTime("Stopped at its time limit.")

    @contextlib.contextmanager
    def started(self, *command: object) -> Iterator[psutil.Popen]:
        """The process ends with the block. On a failure, the command and its output go into the section."""
        words = [str(word) for word in command]
        # A process that is given no secret cannot print one.
        environment = {name: value for name, value in os.environ.items() if not SECRET_NAME.search(name)}
        environment["SNUG_CACHE"] = str(self.folder / "cache")  # So that nothing is left behind.
        environment |= self.variables
        with (self.folder / "out").open("wb") as out, (self.folder / "err").open("wb") as err:
            process = psutil.Popen(
                words, stdin=subprocess.DEVNULL, stdout=out, stderr=err, env=environment | SETTINGS, cwd=ROOT
            )
        try:
            yield process
        except Failed:
            self.say(
                "\n".join(filter(None, [f"$ {' '.join(words)}", self._output("out"), self._output("err")]))
            )
            raise
        finally:
            end(process)

    def run(self, *command: object) -> str:
        """The standard output of a command that must succeed."""
        with self.started(*command) as process:
            while process.poll() is None:
                self.check_time()
                time.sleep(0.02)
            if process.returncode:
                raise Failed(f"Exit status {process.returncode}.")
        return self._output("out")

    def snug(self, *arguments: object) -> dict:
        return json.loads(self.run(*SNUG, *arguments, "--json", "--debug").split("\n")[-1])

    def _output(self, name: str) -> str:
        text = (self.folder / name).read_text(encoding="utf-8", errors="replace")
        return "\n".join(text.rstrip().split("\n")[-LINES_KEPT:])


@dataclass(frozen=True)
class Part:
    title: str
    seconds: float
    run: Callable[[Trial], str | None]  # May return a word for the summary, in place of "ok".


def end(process: psutil.Popen) -> None:
    """Kill a process and all that it started."""
    family: list[psutil.Process] = []
    if process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            family = [process, *process.children(recursive=True)]
    for member in family:
        with contextlib.suppress(psutil.Error):
            member.kill()
    # A process stuck inside a driver cannot even be killed.
    psutil.wait_procs(family, timeout=3)
