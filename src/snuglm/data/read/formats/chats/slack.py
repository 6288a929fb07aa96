"""A day of a channel in Slack's export, or a page of history from its API."""

import re
from collections.abc import Iterator

from snuglm.data.read.formats.chats.messages import SERVICE_MESSAGE, Message, attachments, chat_reader
from snuglm.data.read.open_file import OpenFile

_LISTS = ("[]", "messages[]")
_WRITTEN = (None, "bot_message", "me_message", "thread_broadcast", "reply_broadcast", "file_share")
_TIMESTAMP = re.compile(r'"ts"\s*:\s*"\d+\.\d+"')
_REFERENCE = re.compile(r"<([@#!]?)([^<>|]+)(?:\|([^<>]*))?>")


def is_slack(file: OpenFile) -> bool:
    has_keys = any({f"{at}.type", f"{at}.ts", f"{at}.text"} <= file.json_keys for at in _LISTS)
    return has_keys and bool(_TIMESTAMP.search(file.start))


@chat_reader
def read_slack(file: OpenFile) -> Iterator[Message]:
    for message, where in file.json_values(*_LISTS):
        if message.get("subtype") in _WRITTEN:
            text = _REFERENCE.sub(_as_shown, message.get("text") or "")
            text = text.replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&")
            yield Message(where, text, attachments(message, "files", "file", "attachments"))
        else:
            yield Message(where, left_out=(SERVICE_MESSAGE,))


def _as_shown(reference: re.Match[str]) -> str:
    """A link, a person, a channel or a call such as `<!here>`."""
    sign, target, label = reference.groups()
    if sign == "!":
        return label or f"@{target}"
    return sign + (label or target)
