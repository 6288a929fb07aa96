"""Claude's conversations.json."""

from collections.abc import Iterator

from snuglm.data.read.formats.chats.messages import (
    ATTACHMENT,
    REASONING,
    TOOL_USE,
    Message,
    attachments,
    chat_reader,
)
from snuglm.data.read.open_file import OpenFile

_BLOCKS = {"thinking": REASONING, "tool_use": TOOL_USE, "tool_result": TOOL_USE}


def is_claude(file: OpenFile) -> bool:
    return bool(file.json_keys & {"[].chat_messages[].sender", "chat_messages[].sender"})


@chat_reader
def read_claude(file: OpenFile) -> Iterator[Message]:
    for message, where in file.json_values("[].chat_messages[]", "chat_messages[]"):
        # Where there are blocks, `text` runs them together with the reasoning and with stock phrases.
        blocks = message.get("content") or [{"type": "text", "text": message.get("text")}]
        texts = [block.get("text") for block in blocks if block["type"] == "text"]
        others = [_BLOCKS.get(block["type"], ATTACHMENT) for block in blocks if block["type"] != "text"]
        left_out = (*others, *attachments(message, "attachments", "files"))
        yield Message(where, "\n\n".join(filter(None, texts)), left_out)
