"""Messages from a list of turns, as OpenAI, ShareGPT, Anthropic and the tuning libraries write them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from snuglm.data.chat.cells import as_word, is_blank, parsed, truth
from snuglm.data.chat.conversations import BadRow, Message, ToolCall, Unlearnable
from snuglm.data.chat.row import Row
from snuglm.data.chat.summary import Note
from snuglm.data.chat.tools import calls_of

ROLE_KEYS = ("role", "from", "speaker")
CONTENT_KEYS = ("content", "value", "text", "parts")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
    **dict.fromkeys(("tool_response", "function_response", "tool_result"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
}
MEDIA_KEYS = ("images", "image", "image_url", "videos", "video", "audios", "audio")
MEDIA = "an image, a sound or a file, which a text model cannot take in"
MALFORMED = "a malformed turn"
_PLAIN_ROLES = ("system", "user", "assistant")
_NO_SPELLINGS: frozenset[str] = frozenset()


@dataclass
class _Content:
    """What the parts of one turn add up to."""

    text: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)
    untrained: list[tuple[int, int]] = field(default_factory=list)


def is_turn(value: Any) -> bool:
    return isinstance(value, Mapping) and any(str(key).strip().lower() in ROLE_KEYS for key in value)


def turns_of(turns: Sequence[Any], notes: list[Note] | None = None) -> list[Message]:
    """What is left out of the turns is added to `notes`."""
    messages: list[Message] = []
    for number, turn in enumerate(turns, start=1):
        for message in _turn(parsed(turn), f"turn {number}", [] if notes is None else notes):
            # Some formats give each call a turn of its own, after the words that lead up to it.
            last = messages[-1] if messages else message
            only_calls = message.calls and not (message.content or message.reasoning)
            if only_calls and messages and (last.role, last.trained) == ("assistant", message.trained):
                messages[-1] = replace(last, calls=last.calls + message.calls)
            else:
                messages.append(message)
    return messages


def text_of(value: Any, label: str) -> str:
    """A single value as text. Data that is not text is written as JSON."""
    if not isinstance(value, str):
        try:
            value = "" if is_blank(value) else json.dumps(value, ensure_ascii=False)
        except TypeError:
            raise BadRow("a value that is not text", f"{label} holds {type(value).__name__}.") from None
    try:
        value.encode()
    except UnicodeEncodeError as error:
        half = ascii(value[error.start])
        raise BadRow("a value that is not text", f"{label} holds half a character, {half}.") from None
    return value.replace("\r\n", "\n")


def _turn(value: Any, label: str, notes: list[Note]) -> list[Message]:
    if not isinstance(value, Mapping):
        raise BadRow(MALFORMED, f"{label} must be an object with role and content, or from and value.")
    # Nearly every turn is of this kind, and a file can hold millions.
    if len(value) == 2 and value.get("role") in _PLAIN_ROLES and isinstance(value.get("content"), str):
        return [Message(value["role"], text_of(value["content"], label))]
    turn = Row.of(value, notes)
    speaker, calls = turn.optional(ROLE_KEYS), turn.optional(["tool_calls", "function_call"])
    key = turn.filled((*CONTENT_KEYS, "refusal"), _NO_SPELLINGS) or turn.present(CONTENT_KEYS)
    if speaker is None or (key is None and calls is None and turn.unused()):
        keys = ", ".join(turn.values) or "nothing"
        raise BadRow(MALFORMED, f"{label} needs role and content, or from and value, but has {keys}.")
    role = ROLES.get(as_word(speaker))
    if role is None:
        advice = "Use system, user (human), assistant (gpt) or tool."
        raise BadRow("an unknown role", f"{label} has the role {speaker!r}. {advice}")
    if media := turn.filled(MEDIA_KEYS):
        raise Unlearnable(MEDIA, f"{label} has {media!r}.")
    given = turn.take(key) if key else None
    if role == "call":
        role, calls, given = "assistant", given if calls is None else calls, None
    content = _content(given, role, label, notes)
    if role == "assistant":
        message = _reply(turn, content, calls, label)
    elif calls is not None or content.calls or content.reasoning:
        raise BadRow(MALFORMED, f"{label} has a call or reasoning, which only the assistant can have.")
    else:
        turn.used.update(key for key, trained in turn.markers().items() if not trained)  # It never is.
        call_id = turn.optional(["tool_call_id"])
        message = Message(role, content.text, name=_name(turn), call_id=text_of(call_id, label))
    notes += [Note("left out", f"the key {key!r} of a turn") for key in turn.unused()]
    return content.results if content.results and message.is_blank else [*content.results, message]


def _name(turn: Row) -> str:
    return text_of(turn.optional(["name"]), "a name")


def _reply(turn: Row, content: _Content, calls: Any, label: str) -> Message:
    trained = turn.is_trained()
    if truth(turn.values.get("label")) is not None:
        trained &= bool(truth(turn.take("label")))
    if detail := turn.optional(["train_detail", "training_detail"]):
        content.untrained += _untrained_ranges(parsed(detail), len(content.text), label)
    if not trained or content.untrained:
        turn.notes.append(Note("used", "a reply marked as not to be trained, kept as context"))
    reasoning = content.reasoning or text_of(turn.optional(REASONING_KEYS), label)
    turn.used.update(key for key in REASONING_KEYS if turn.values.get(key) == reasoning)
    every_call = (*content.calls, *calls_of(calls, label, turn.notes))
    return Message(
        "assistant", content.text, trained, reasoning, every_call, _name(turn), "", tuple(content.untrained)
    )


def _untrained_ranges(detail: Any, length: int, label: str) -> list[tuple[int, int]]:
    """axolotl lists ranges with their last character, and trains only those marked true."""
    try:
        wanted = [(int(it["begin_offset"]), int(it["end_offset"]) + 1) for it in detail if truth(it["train"])]
    except (TypeError, KeyError, ValueError, OverflowError):
        raise BadRow(MALFORMED, f"{label} needs begin_offset, end_offset and train in each range.") from None
    ranges, start = [], 0
    for begin, end in [*sorted(wanted), (length, length)]:
        if start < min(begin, length):
            ranges.append((start, min(begin, length)))
        start = max(start, end)
    return ranges


def _content(value: Any, role: str, label: str, notes: list[Note]) -> _Content:
    parts = [value] if isinstance(value, Mapping) and "type" in value else value
    # A tool may return any data, and a reply may be an object.
    if not isinstance(parts, list) or (role == "tool" and not all(map(_is_text_part, parts))):
        return _Content(text_of(value, label))
    content = _Content()
    for part in parts:
        _add_part(content, Row.of(part if isinstance(part, Mapping) else {"text": part}, notes), label)
    return content


def _is_text_part(part: Any) -> bool:
    kinds = ("text", "image", "image_url")
    return isinstance(part, Mapping) and part.get("type") in kinds


def _add_part(content: _Content, part: Row, label: str) -> None:
    kind = str(part.optional(["type"]) or "text")
    key = part.filled(("text", "value", "content", kind), _NO_SPELLINGS) or part.present(("text", "value"))
    if kind in ("tool_call", "tool_use", "function_call"):
        content.calls += calls_of(part.take(key) if key else part.values, label, part.notes)
        if not key:
            return
    elif kind == "tool_result":
        result = _content(part.take(key) if key else None, "tool", label, part.notes)
        call_id = text_of(part.optional(["tool_use_id", "tool_call_id"]), label)
        content.results.append(Message("tool", result.text, call_id=call_id))
    elif key and kind in ("reasoning", "thinking"):
        content.reasoning += text_of(part.take(key), label)
    elif key and kind in ("text", "input_text", "output_text", "refusal"):
        start = len(content.text)
        content.text += text_of(part.take(key), label)
        if not part.is_trained():
            content.untrained.append((start, len(content.text)))
    elif part.filled(MEDIA_KEYS) or {*MEDIA_KEYS, "file", "document"} & {*kind.split("_")}:
        raise Unlearnable(MEDIA, f"{label} has a part of type {kind!r}.")
    else:
        raise BadRow(MALFORMED, f"{label} has a part of type {kind!r} with {', '.join(part.values)}.")
    part.notes += [Note("left out", f"the key {key!r} of a message's part") for key in part.unused()]
