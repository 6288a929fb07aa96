"""The conversation in a row, whichever shape the row has."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from snuglm.config.fields import Fields
from snuglm.data.chat.cells import ALL_BLANKS, PANDAS_BLANKS, is_blank, parsed, truth
from snuglm.data.chat.columns import METADATA, PAIR_KEYS, SYSTEM_KEYS, Columns
from snuglm.data.chat.conversations import BadRow, Conversation, Message, Unlearnable
from snuglm.data.chat.dialogues import dialogue_of, turn_list
from snuglm.data.chat.preferences import named_pair, preference_of
from snuglm.data.chat.row import MARKER_KEYS, Row
from snuglm.data.chat.sides import named_side, names_in, note_blank, side_of
from snuglm.data.chat.summary import Note
from snuglm.data.chat.tools import tools_of
from snuglm.data.chat.turns import MEDIA, MEDIA_KEYS, is_turn, turns_of


def conversation_of(row: Row, columns: Columns) -> Conversation | None:
    """None if the row has no known shape."""
    conversation = _any_shape(row, columns)
    if conversation is None:
        return None
    media = row.filled(key for key in MEDIA_KEYS if key not in row.used)
    if media and not columns.fields.prompt_field:
        raise Unlearnable(MEDIA, f"The row has {media!r}. If its text is enough, give --prompt-field.")
    label = _label(row, columns.label_keys)
    if conversation.is_text:
        return replace(conversation, label=label)
    tools = tools_of(row.optional(["tools", "functions"]))
    system = _system(row, conversation.messages, columns)
    messages = _with_system(_with_blanks(conversation.messages, row), system)
    rejected = conversation.rejected and _with_system(_with_blanks(conversation.rejected, row), system)
    return Conversation(messages, tools, rejected, label)


def _any_shape(row: Row, columns: Columns) -> Conversation | None:
    fields = columns.fields
    if fields.rejected_field:
        return named_pair(row, columns, fields.rejected_field)
    if not fields.reply_field and row.filled(PAIR_KEYS) and (pair := preference_of(row, columns)):
        return pair
    row.used.clear()
    messages = dialogue_of(row, columns)
    if messages is None and not (fields.prompt_field or fields.reply_field):
        row.used.clear()
        messages = _other_shape(row, columns)
    return None if messages is None else Conversation(tuple(messages))


def _other_shape(row: Row, columns: Columns) -> list[Message] | None:
    """Turns under any name, or plain text."""
    names = names_in(columns.text_field) if columns.text_field else []
    if len(names) == 2:
        row.notes.append(Note("used", f"the prompt in {names[0]!r} and the reply in {names[1]!r}"))
        return dialogue_of(row, replace(columns, fields=Fields(*names)))
    if columns.text_field:
        return named_side(row, columns.text_field, "text", columns)
    lists = [key for key, value in row.values.items() if _is_dialogue(parsed(value))]
    if len(lists) == 1:
        return turn_list(row, lists[0])
    if row.filled(["segments"]):
        message = turns_of([{"role": "assistant", "content": _segments(row)}], row.notes)[0]
        return [replace(message, role="text")]
    others = (
        key for key in row.unused() if key not in ("text", *MARKER_KEYS) and not METADATA.fullmatch(key)
    )
    if "text" in row.values and not any(others):
        return side_of(row, "text", row.take("text"), "text", columns)
    return None


def _is_dialogue(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 1 and all(map(is_turn, value))


def _segments(row: Row) -> list[dict[str, Any]]:
    """axolotl's text without a template, in pieces that are trained or not."""
    segments = parsed(row.take("segments"))
    if not isinstance(segments, list) or not all(isinstance(segment, Mapping) for segment in segments):
        raise BadRow("a malformed conversation", "'segments' must be a list of objects with label and text.")
    return [{"train" if key == "label" else key: item for key, item in each.items()} for each in segments]


def _label(row: Row, keys: Sequence[str]) -> bool | None:
    if "completions" in row.used and isinstance(steps := parsed(row.optional(["labels"])), list):
        return all(map(truth, steps))
    for key in keys:
        if key in row.values and key not in row.used and truth(row.values[key]) is not None:
            return truth(row.take(key))
    if "rejected" not in row.used and truth(row.values.get("rejected")) is not None:
        return not truth(row.take("rejected"))
    if "chosen" not in row.used and truth(row.values.get("chosen")) is not None:
        return truth(row.take("chosen"))
    return None


def _system(row: Row, messages: Sequence[Message], columns: Columns) -> str:
    """The row's column for it, unless a turn has one."""
    key = row.filled(key for key in SYSTEM_KEYS if key not in row.used)
    if key is None:
        note_blank(row, row.values.get("system") if "system" not in row.used else None)
        return ""
    own = messages[0].content if messages and messages[0].role == "system" else ""
    if own.strip() and row.values[key] != own:
        return ""
    return side_of(row, key, row.take(key), "system", columns)[0].content


def _with_blanks(messages: Sequence[Message], row: Row) -> list[Message]:
    """A script that builds turns from a table spells a missing cell as `nan`, and no content as `None`."""
    mended = []
    for message in messages:
        is_optional = message.role == "system" or bool(message.calls)
        if message.role != "tool" and is_blank(message.content, ALL_BLANKS if is_optional else PANDAS_BLANKS):
            note_blank(row, message.content)
            message = message if message.is_blank else replace(message, content="", untrained=())
        mended.append(message)
    return mended


def _with_system(messages: Sequence[Message], system: str) -> tuple[Message, ...]:
    # Tables spell "no system message" as an empty one.
    kept = tuple(message for message in messages if message.role != "system" or not message.is_blank)
    return (Message("system", system), *kept) if system and kept and kept[0].role != "system" else kept
