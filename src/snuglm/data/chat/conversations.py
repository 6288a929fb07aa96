"""Conversations from records in the shapes people have: messages, ShareGPT, Alpaca and plain pairs."""

import ast
import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from snuglm.config.reading import Reading
from snuglm.core.errors import UserError
from snuglm.core.events import Notice, Reporter, silent
from snuglm.data.read.readers import read_records

# Where a row has several of a kind, the first one listed that is not empty is used.
TURN_KEYS = ("messages", "conversations", "conversation", "dialog", "dialogue", "turns")
PROMPT_KEYS = ("instruction", "prompt", "question", "query", "problem", "user", "human", "input")
DETAIL_KEYS = ("input", "context")
REPLY_KEYS = ("response", "completion", "output", "solution", "answer", "reply", "assistant")
SYSTEM_KEYS = ("system", "system_prompt")
TURNS_IN_A_CELL = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:""")
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
}


@dataclass(frozen=True)
class Message:
    role: str  # system, user or assistant
    content: str
    trained: bool = True  # False for a reply that is only there as context.


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    place: str


class BadRow(ValueError):
    """What is wrong with a row, in words that follow its place."""


def read_conversations(
    sources: Sequence[str], reading: Reading, report: Reporter = silent
) -> Iterator[Conversation]:
    noticed: set[tuple[str, ...]] = set()
    for record in read_records(sources, reading, report):
        fields = record.fields
        try:
            messages = messages_of(fields)
        except BadRow as fault:
            keys = ", ".join(map(repr, fields)) or "none"
            raise UserError(f"{record.place}: {fault} Keys seen: {keys}.") from None
        for rivals in (_filled(fields, PROMPT_KEYS[:-1]), _filled(fields, REPLY_KEYS)):
            if len(rivals) > 1 and rivals not in noticed and not _filled(fields, TURN_KEYS):
                noticed.add(rivals)
                report(Notice(f"{record.place}: using {rivals[0]!r} and leaving out {rivals[1]!r}.", True))
        yield Conversation(messages, record.place)


def messages_of(fields: Mapping[str, Any]) -> tuple[Message, ...]:
    lists = _filled(fields, TURN_KEYS)
    messages = turns_of(_as_list(fields[lists[0]], lists[0])) if lists else _pair(fields)
    system = _filled(fields, SYSTEM_KEYS)
    if system and not (messages and messages[0].role == "system"):
        messages.insert(0, Message("system", _text(fields[system[0]], repr(system[0]))))
    # Tables spell "no system message" as an empty one.
    return tuple(message for message in messages if message.role != "system" or message.content.strip())


def turns_of(turns: Sequence[Any]) -> list[Message]:
    return [_turn(turn, f"turn {number}") for number, turn in enumerate(turns, start=1)]


def _filled(fields: Mapping[str, Any], keys: Sequence[str]) -> tuple[str, ...]:
    return tuple(key for key in keys if fields.get(key) not in (None, "", []))


def _pair(fields: Mapping[str, Any]) -> list[Message]:
    prompt, reply = (
        next(iter(_filled(fields, keys) or [key for key in keys if fields.get(key) is not None]), None)
        for keys in (PROMPT_KEYS, REPLY_KEYS)
    )
    if prompt is None or reply is None:
        lacking = "reply" if prompt else "prompt" if reply else "conversation"
        raise BadRow(
            f"found no {lacking}. A row needs a list under messages or conversations, or a prompt "
            "(prompt, question, instruction) and a reply (response, completion, answer, output)."
        )
    asked = _side(fields[prompt], prompt, "user")
    for key in _filled(fields, DETAIL_KEYS):
        if key != prompt and (detail := _text(fields[key], repr(key))).strip():
            asked[-1] = Message(asked[-1].role, f"{asked[-1].content}\n\n{detail}")
    return _history(fields) + asked + _side(fields[reply], reply, "assistant")


def _side(value: Any, key: str, role: str) -> list[Message]:
    """One side of a pair: text, or a list of turns as TRL writes it."""
    if isinstance(value, str) and TURNS_IN_A_CELL.match(value):
        with contextlib.suppress(BadRow):
            return turns_of(_as_list(value, key))
    if value and isinstance(value, list) and all(isinstance(item, dict) and "role" in item for item in value):
        return turns_of(value)
    return [Message(role, _text(value, repr(key)))]


def _history(fields: Mapping[str, Any]) -> list[Message]:
    """Alpaca's earlier exchanges, a list of [prompt, reply]."""
    pairs = _as_list(fields["history"], "history") if _filled(fields, ["history"]) else []
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise BadRow("'history' must be a list of [prompt, reply] pairs.")
    roles = ("user", "assistant")
    return [Message(roles[side], _text(pair[side], "'history'")) for pair in pairs for side in (0, 1)]


def _as_list(value: Any, key: str) -> list[Any]:
    """A table's cell holds a list as JSON, or as Python prints it."""
    for parse in (json.loads, ast.literal_eval):
        try:
            value = parse(value.strip()) if isinstance(value, str) else value
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    if not isinstance(value, list):
        raise BadRow(f'{key!r} must be a list of turns, such as [{{"role": "user", "content": "Hi"}}, ...].')
    return value


def _turn(turn: Any, label: str) -> Message:
    if not isinstance(turn, Mapping):
        raise BadRow(f"{label} must be an object with role and content, or from and value.")
    # Parquet gives every turn every key, with null for those it lacks.
    own = {str(key).strip().lower(): value for key, value in turn.items() if value is not None}
    speaker = next((own[key] for key in ("role", "from", "speaker") if key in own), None)
    content = next((own[key] for key in ("content", "value", "text") if key in own), None)
    if own.get("tool_calls") or own.get("function_call"):
        raise BadRow(
            f"{label} calls a tool, which is not supported. Write the call as text, or remove the row."
        )
    if speaker is None or content is None:
        raise BadRow(
            f"{label} needs role and content, or from and value, but has {', '.join(own) or 'nothing'}."
        )
    role = ROLES.get(str(speaker).strip().lower())
    if role is None:
        raise BadRow(f"{label} has the role {speaker!r}. Use system, user (human) or assistant (gpt).")
    return Message(role, _text(content, label), own.get("weight", 1) != 0)


def _text(value: Any, label: str) -> str:
    if isinstance(value, list):
        return "".join(_part(part, label) for part in value)
    if isinstance(value, int | float):
        return json.dumps(value)
    if not isinstance(value, str):
        raise BadRow(f"{label} must be text or a list of text parts, not {type(value).__name__}.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        half = ascii(value[error.start])
        raise BadRow(f"{label} holds half a character, {half}. Mend or remove the row.") from None
    return value.replace("\r\n", "\n")


def _part(part: Any, label: str) -> str:
    kind = part.get("type") or "text" if isinstance(part, Mapping) else type(part).__name__
    if isinstance(part, Mapping) and kind in ("text", "input_text", "output_text") and "text" in part:
        return _text(part["text"], label)
    raise BadRow(
        f'{label} has a part of type {kind!r}. Only {{"type": "text", "text": ...}} parts can be used.'
    )
