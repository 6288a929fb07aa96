"""Telegram Desktop's export of one chat or of a whole account, as JSON or as HTML."""

from collections.abc import Iterator

from snuglm.data.read.formats.chats.messages import (
    ATTACHMENT,
    SERVICE_MESSAGE,
    Message,
    attachments,
    chat_reader,
)
from snuglm.data.read.formats.markup import parse_html, plain_text
from snuglm.data.read.open_file import OpenFile

_CHATS = ("", "chats.list[].", "left_chats.list[].")
_MEDIA = ("photo", "file", "poll", "location_information", "contact_information")


def is_telegram(file: OpenFile) -> bool:
    keys = file.json_keys
    # An account's contacts come first, and may fill all that is looked at.
    if "about" in keys and keys & {"personal_information.user_id", "contacts.list", "chats.list"}:
        return True
    return "text" not in keys and any(
        {f"{chat}messages[].type", f"{chat}messages[].text"} <= keys
        and any(f"{chat}messages[].{key}" in keys for key in ("from", "from_id", "actor", "text_entities"))
        for chat in _CHATS
    )


@chat_reader
def read_telegram(file: OpenFile) -> Iterator[Message]:
    for message, where in file.json_values(*(f"{chat}messages[]" for chat in _CHATS)):
        if message.get("type") == "service":
            yield Message(where, left_out=(SERVICE_MESSAGE,))
            continue
        text = message.get("text") or ""
        if isinstance(text, list):  # Plain and formatted stretches.
            text = "".join(part if isinstance(part, str) else part.get("text", "") for part in text)
        yield Message(where, text, attachments(message, *_MEDIA))


def is_telegram_html(file: OpenFile) -> bool:
    return file.suffix == "html" and "<title>Exported Data</title>" in file.start[:512]


@chat_reader
def read_telegram_html(file: OpenFile) -> Iterator[Message]:
    tree = parse_html(file.whole_text(), "in part", file)
    for number, message in enumerate(tree.find_class("message"), start=1):
        if "service" in message.classes:
            yield Message(f"message {number}", left_out=(SERVICE_MESSAGE,))
        else:
            text = "\n".join(map(plain_text, message.find_class("text")))
            yield Message(
                f"message {number}", text, (ATTACHMENT,) if message.find_class("media_wrap") else ()
            )
