"""Discord's own data package, and a channel as DiscordChatExporter or the API writes it."""

from collections.abc import Iterator

from snuglm.data.read.formats.chats.messages import SERVICE_MESSAGE, Message, attachments, chat_reader
from snuglm.data.read.open_file import OpenFile

_SHAPES = (
    {"[].ID", "[].Timestamp", "[].Contents"},
    {"guild", "channel", "messages"},
    {"[].channel_id", "[].author.username", "[].content"},
)
# The exporter names a message's type, and the API numbers it.
_WRITTEN = (None, "Default", "Reply", 0, 19, 20, "20", 23, "23")


def is_discord(file: OpenFile) -> bool:
    return any(shape <= file.json_keys for shape in _SHAPES)


@chat_reader
def read_discord(file: OpenFile) -> Iterator[Message]:
    for message, where in file.json_values("[]", "messages[]"):
        if message.get("type") in _WRITTEN:
            text = message.get("content") or message.get("Contents") or ""
            yield Message(
                where, text, attachments(message, "Attachments", "attachments", "embeds", "stickers")
            )
        else:
            yield Message(where, left_out=(SERVICE_MESSAGE,))
