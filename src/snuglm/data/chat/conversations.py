"""A conversation, whatever shape its row had."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from snuglm.core.errors import UserError

Tools = tuple[dict[str, Any], ...]  # Definitions, each {"type": "function", "function": {"name": ...}}.


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: Mapping[str, Any]
    id: str = ""


@dataclass(frozen=True)
class Message:
    role: str  # system, user, assistant or tool; or text, for a row that is no conversation.
    content: str
    trained: bool = True  # False for a reply that is only there as context.
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    name: str = ""  # Of the speaker, or of the tool whose result this is.
    call_id: str = ""  # Of the call that a result answers.
    untrained: tuple[tuple[int, int], ...] = ()  # Ranges of the content that are only context.
    untrained_reasoning: tuple[tuple[int, int], ...] = ()

    @property
    def is_blank(self) -> bool:
        return not (self.content.strip() or self.calls)


@dataclass(frozen=True)
class Conversation:
    """Of a preference pair, `messages` is the chosen side and `rejected` the other, each with the prompt."""

    messages: tuple[Message, ...]
    tools: Tools = ()
    rejected: tuple[Message, ...] | None = None
    label: bool | None = None  # Of a labelled row: whether its reply is a good one.

    @property
    def is_text(self) -> bool:
        return bool(self.messages) and self.messages[0].role == "text"

    @property
    def awaits_reply(self) -> bool:
        return bool(self.messages) and self.messages[-1].role in ("user", "tool")


class BadRow(UserError):
    """A row that cannot be used. Rows are counted by `reason`; `detail` is about this one."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(detail or f"Cannot use the conversation: {reason}.")
        self.reason, self.detail = reason, detail


class Unlearnable(BadRow):
    """A sound row that needs what the model lacks. However many there are, the file is not at fault."""


class UnknownShape(BadRow):
    """`flags` are the settings that would read the row, if any would."""

    def __init__(self, detail: str, flags: dict[str, str]) -> None:
        super().__init__("no known shape", detail)
        self.flags = flags
