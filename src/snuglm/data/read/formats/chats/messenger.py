"""A thread in the JSON that Facebook, Messenger and Instagram export."""

import re
from collections.abc import Iterator

from snuglm.data.read.formats.chats.messages import SERVICE_MESSAGE, Message, attachments, chat_reader
from snuglm.data.read.open_file import OpenFile

_MEDIA = ("photos", "videos", "audio_files", "files", "gifs", "sticker", "share", "media")
# These are written as if someone had typed them. Only the English ones are known.
_STOCK_TEXT = re.compile(
    r"(Liked a message|(.{1,60} r|R)eacted \S+ to your message|.{1,60} sent an attachment\.) ?"
)


def is_messenger(file: OpenFile) -> bool:
    """The export of encrypted chats spells its keys another way."""
    keys = file.json_keys
    return {"messages[].sender_name", "messages[].timestamp_ms"} <= keys or (
        "participants" in keys and bool(keys & {"messages[].sender_name", "messages[].senderName"})
    )


@chat_reader
def read_messenger(file: OpenFile) -> Iterator[Message]:
    for message, where in file.json_values("messages[]"):
        text = _unescaped(message.get("content") or "") or message.get("text") or ""
        is_event = message.get("type") in ("Call", "Subscribe", "Unsubscribe") or "call_duration" in message
        media = attachments(message, *_MEDIA)
        if is_event or message.get("is_unsent") or message.get("isUnsent") or _STOCK_TEXT.fullmatch(text):
            yield Message(where, left_out=media or (SERVICE_MESSAGE,))
        else:
            yield Message(where, text, media)


def _unescaped(text: str) -> str:
    """Meta writes each byte of UTF-8 as a character. A file that someone has mended is left as it is."""
    try:
        return text.encode("latin-1").decode("utf-8")
    except UnicodeError:
        return text
