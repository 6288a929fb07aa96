"""What library calls tell their caller while they work."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Notice:
    """One line of plain text."""

    text: str
    warning: bool = False


@dataclass(frozen=True)
class Progress:
    """How far a task is. A fraction of 1 ends it; None means that the total is unknown."""

    task: str
    fraction: float | None
    detail: str = ""


@dataclass(frozen=True)
class Text:
    """A piece of generated text, as soon as it is whole."""

    text: str


Event = Notice | Progress | Text
Reporter = Callable[[Event], None]


def silent(event: Event) -> None:
    """The default callback: reports nothing."""
