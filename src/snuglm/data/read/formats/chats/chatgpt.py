"""ChatGPT's conversations.json, in which each conversation is a tree of edits and retries."""

import re
from collections.abc import Iterator
from typing import Any

from snuglm.data.read.formats.chats.messages import ATTACHMENT, REASONING, TOOL_USE, Message, chat_reader
from snuglm.data.read.open_file import OpenFile

_NODE_KEY = re.compile(r"(\[\]\.)?mapping\.[^.]+\.message\.author")
# The app draws these as links to its sources.
_CITATION = re.compile(r" ?\ue200[^\ue200\ue201]*\ue201|【[^【】†]*†[^【】]*】|[\ue203-\ue206]")
_ENTITY = re.compile(r'\ue200entity\ue202\["[^"]*", ?"([^"]*)"[^\ue200\ue201]*\ue201')


def is_chatgpt(file: OpenFile) -> bool:
    return any(map(_NODE_KEY.fullmatch, file.json_keys))


@chat_reader
def read_chatgpt(file: OpenFile) -> Iterator[Message]:
    for number, (conversation, _) in enumerate(file.json_values("", "[]"), start=1):
        where, nodes = f"conversation {number}", dict(conversation.get("mapping") or {})
        key, shown = conversation.get("current_node"), []
        if key not in nodes:
            key = next(reversed(nodes), None)
        while key in nodes:
            shown.append(nodes.pop(key))
            key = shown[-1].get("parent")
        for node in reversed(shown):
            if node.get("message"):
                yield from _message(node["message"], where)
        for node in nodes.values():
            if node.get("message"):
                yield Message(where, left_out=("a message that an edit or a retry replaced",))


def _message(message: dict[str, Any], where: str) -> Iterator[Message]:
    role, content, details = message["author"]["role"], message["content"], message.get("metadata") or {}
    parts = content.get("parts") or []
    if content.get("content_type") in ("thoughts", "reasoning_recap"):
        yield Message(where, left_out=(REASONING,))
    elif role == "tool" or message.get("recipient") not in (None, "all"):
        yield Message(where, left_out=(TOOL_USE,))
    elif role == "system" or details.get("is_visually_hidden_from_conversation"):
        if parts != [""]:  # Every conversation starts with an empty one.
            yield Message(where, left_out=("instructions that the chat does not show",))
    else:
        # A spoken message has its transcript in a part of its own.
        texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
        text = "\n".join(filter(None, texts)) or content.get("text") or ""
        text, cited = _CITATION.subn("", _ENTITY.sub(r"\1", text))
        left_out = [ATTACHMENT] if None in texts or details.get("attachments") else []
        if cited:
            left_out.append("the marks of an assistant's citations")
        yield Message(where, text, tuple(left_out))
