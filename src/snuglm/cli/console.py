"""Results go to standard output."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table

from snuglm import progress
from snuglm.config.command_line import quoted as quoted

# Control characters in a data set must not reach the terminal.
VISIBLE = {code: f"\\x{code:02x}" for code in [*range(32), *range(127, 160)] if chr(code) not in "\n\t"}


def out() -> Console:
    return progress.console(stderr=False)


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
