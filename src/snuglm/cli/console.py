"""Results go to standard output; notices and progress to standard error."""

import os
import re
import shlex
import sys
import time
from collections.abc import Iterable, Sequence

from rich import progress
from rich.console import Console
from rich.table import Column, Table

from snuglm.config.events import Event, Notice, Progress, Text

SECONDS_BETWEEN_LINES = 10


def _console(stderr: bool) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    # Markup is off so that users' text and paths are shown as they are.
    return Console(
        file=stream,
        markup=False,
        emoji=False,
        highlight=False,
        force_jupyter=False,
        width=None if stream.isatty() else 160,
    )


def out() -> Console:
    return _console(stderr=False)


def quoted(path: object) -> str:
    """A path as one word of a command to paste. cmd.exe knows no single quotes."""
    text = str(path)
    if sys.platform == "win32":
        return text if re.fullmatch(r"[\w.:/\\-]+", text) else f'"{text}"'
    return shlex.quote(text)


def show_table(headers: Sequence[str], rows: Iterable[Sequence[object]], title: str = "") -> None:
    """Print aligned columns. With no headers it suits a list of names and values."""
    table = Table(box=None, show_header=bool(headers), pad_edge=False)
    for header in headers:
        table.add_column(header, overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    for column in table.columns:
        column.overflow = "fold"
    if title:
        out().print(f"\n{title}", style="bold")
    console = out()
    with console.capture() as captured:
        console.print(table)
    # Without the padding, which would wrap in a narrower log viewer.
    for line in captured.get().split("\n")[:-1]:
        print(line.rstrip(" "))


class Reporter:
    """Shows events: a progress bar on a terminal, plain lines in a log or notebook."""

    def __init__(self, stream_text: bool = True) -> None:
        self.console = _console(stderr=True)
        self.stream_text = stream_text
        self.quiet = os.environ.get("RANK", "0") != "0"
        self.bar: progress.Progress | None = None
        self.task = ""
        self.last_line = 0.0

    def __call__(self, event: Event) -> None:
        if self.quiet:
            return
        if isinstance(event, Notice):
            text = f"warning: {event.text}" if event.warning else event.text
            self.console.print(text, style="yellow" if event.warning else None, soft_wrap=True)
        elif isinstance(event, Text):
            if self.stream_text:
                print(event.text, end="", flush=True)
        elif self.console.is_terminal:
            self._draw(event)
        else:
            self._log(event)

    def _draw(self, event: Progress) -> None:
        if self.bar is None or event.task != self.task:
            self.close()
            self.task = event.task
            self.bar = progress.Progress(
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(bar_width=None),
                progress.TaskProgressColumn(),
                progress.TextColumn("{task.fields[detail]}", markup=False, table_column=Column(no_wrap=True)),
                console=self.console,
                refresh_per_second=2,
                redirect_stdout=False,
            )
            self.bar.add_task(event.task, total=None if event.fraction is None else 1, detail="")
            self.bar.start()
        total = None if event.fraction is None else 1
        self.bar.update(self.bar.task_ids[0], total=total, completed=event.fraction, detail=event.detail)
        if event.fraction == 1:
            self.close()

    def _log(self, event: Progress) -> None:
        now = time.monotonic()
        if event.task != self.task or event.fraction == 1 or now - self.last_line >= SECONDS_BETWEEN_LINES:
            self.task, self.last_line = event.task, now
            share = "" if event.fraction is None else f" {event.fraction:4.0%}"
            self.console.print(f"{event.task}{share}  {event.detail}".rstrip(), soft_wrap=True)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.stop()
            self.bar = None
