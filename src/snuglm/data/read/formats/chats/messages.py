"""What the readers of chat exports share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from snuglm.data.read.formats.base import Unwanted
from snuglm.data.read.open_file import OpenFile

ATTACHMENT = "an attachment to a message"
SERVICE_MESSAGE = "a notice from the chat service, such as who joined"
NO_TEXT = "a message with no text"
REASONING = "an assistant's reasoning"
TOOL_USE = "an assistant's use of a tool"


@dataclass(frozen=True, slots=True)
class Message:
    """`left_out` names what the message holds besides its text."""

    where: str
    text: str = ""
    left_out: tuple[str, ...] = ()


def chat_reader(messages_in: Callable[[OpenFile], Iterator[Message]]) -> Callable[[OpenFile], Iterator[str]]:
    """Make a format's reader of a function that finds messages."""

    def read(file: OpenFile) -> Iterator[str]:
        any_text = False
        for message in messages_in(file):
            for what in message.left_out:
                file.leave_out(message.where, what)
            if message.text.strip():
                if not any_text:
                    file.leave_out("in part", "the names, times and other details around a chat's messages")
                any_text = True
                yield message.text
            elif not message.left_out:
                file.leave_out(message.where, NO_TEXT)
        if not any_text:
            raise Unwanted("a chat export with no text in its messages")

    return read


def attachments(message: dict[str, object], *keys: str) -> tuple[str, ...]:
    """What to name as left out of a message that has something under any of these keys."""
    return (ATTACHMENT,) if any(map(message.get, keys)) else ()
