"""Showing events: a progress bar on a terminal, plain lines in a log or notebook. Both fronts use it."""

import contextlib
import os
import sys
import time
from typing import Any, TextIO

from rich import progress
from rich.console import Console
from rich.table import Column

from snuglm.core.events import Event, Notice, Progress, Text

SECONDS_BETWEEN_LINES = 10


class _Dispensable:
    """A stream whose reader may go away, as `head` does or a terminal. The work goes on without it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except (OSError, ValueError):
            with contextlib.suppress(OSError, ValueError), open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
        return len(text)

    def flush(self) -> None:
        """Each write does."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def console(stderr: bool) -> Console:
    stream: Any = _Dispensable(sys.stderr) if stderr else sys.stdout
    # Markup is off so that users' text and paths are shown as they are.
    return Console(
        file=stream,
        markup=False,
        emoji=False,
        highlight=False,
        force_jupyter=False,
        width=None if stream.isatty() else 160,
    )


class ConsoleReporter:
    def __init__(self, stream_text: bool = True) -> None:
        self.console = console(stderr=True)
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
