"""The conversation in a row, for each shape that people have."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from snuglm.config.fields import Fields
from snuglm.data.chat.cells import ALL_BLANKS, is_blank, parsed, truth
from snuglm.data.chat.conversations import BadRow, Conversation, Message, Unlearnable
from snuglm.data.chat.row import MARKER_KEYS, MISSING, Row
from snuglm.data.chat.summary import Note
from snuglm.data.chat.tools import tools_of
from snuglm.data.chat.turns import MEDIA, MEDIA_KEYS, REASONING_KEYS, is_turn, text_of, turns_of
from snuglm.data.read.formats.base import normalize_key

# Where a row has several of a kind, the first one listed that is not blank is used.
TURN_KEYS = ("messages", "conversations", "conversation", "dialog", "dialogue", "turns")
PROMPT_KEYS = ("instruction", "prompt", "question", "query", "problem", "user", "human", "input")
REPLY_KEYS = ("response", "completion", "output", "solution", "answer", "reply", "assistant")
# These count only in a row that has none of the above.
RARER_PROMPT_KEYS = ("inputs", "message_1", "article")
RARER_REPLY_KEYS = (
    "targets",
    "target",
    "answers",
    "outputs",
    "generation",
    "revision",
    "message_2",
    "summary",
)
DETAIL_KEYS = ("input", "context")
SYSTEM_KEYS = ("system", "system_prompt")
CHOSEN_KEYS = ("chosen", "chosen_messages", "chosen_response", "preferred_output", "preferred_completion")
REJECTED_KEYS = (
    *("rejected", "rejected_messages", "rejected_message", "rejected_response"),
    *("non_preferred_output", "non_preferred_completion"),
)
PAIR_KEYS = CHOSEN_KEYS + REJECTED_KEYS
LABEL_KEYS = ("label", "kto_tag")
# What may stand beside `text` in a row of plain text. Anything else may be its reply.
METADATA = re.compile(
    r"(.*[_ ])?(id|idx|index|url|source|meta|metadata|timestamp|date|title|lang|language)|\d+"
)
TURNS_IN_A_CELL = re.compile(r"""\s*\[?\s*\{\s*["'](role|content|from|value|tool_calls)["']\s*:""")
SPEAKER_IN_A_TRANSCRIPT = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")


@dataclass(frozen=True)
class Columns:
    """How the rows of one file are to be read."""

    fields: Fields
    text_field: str | None
    blanks: frozenset[str]  # The spellings of a missing prompt or reply.
    label_keys: Sequence[str]  # Those that hold verdicts here, and not classes.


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
    rejected = conversation.rejected and _with_system(conversation.rejected, system)
    return Conversation(_with_system(conversation.messages, system), tools, rejected, label)


def _any_shape(row: Row, columns: Columns) -> Conversation | None:
    fields = columns.fields
    if not fields.reply_field and row.filled(PAIR_KEYS) and (pair := _preference(row, columns)):
        return pair
    messages = _dialogue(row, columns)
    if messages is None and not (fields.prompt_field or fields.reply_field):
        row.used.clear()
        messages = _other_shape(row, columns)
    return None if messages is None else Conversation(tuple(messages))


def _dialogue(row: Row, columns: Columns) -> list[Message] | None:
    """A list of turns, or a prompt and a reply."""
    named_reply = columns.fields.reply_field
    row.used.update(_names(named_reply) if named_reply else ())
    prompt = _prompt(row, columns)
    if prompt is None:
        is_empty = row.present(TURN_KEYS) and not (row.filled(TURN_KEYS) or columns.fields.prompt_field)
        return [] if is_empty else None
    if named_reply:
        reply = _reply(row, columns)
        return reply and _after(prompt, reply)
    in_turns = not row.used.isdisjoint(TURN_KEYS)
    answered = bool(prompt) and prompt[-1].role == "assistant"
    reply = None if answered and in_turns else _reply(row, columns)
    if reply is None:
        return prompt if in_turns or answered else None
    return prompt + reply


def _prompt(row: Row, columns: Columns) -> list[Message] | None:
    if columns.fields.prompt_field:
        named = _named(row, columns.fields.prompt_field, "user", columns)
        return None if named is None else _history(row) + named
    if key := row.filled(key for key in TURN_KEYS if key not in row.used and _holds_turns(row, key)):
        return _turn_list(row, key)
    key = _key(row, PROMPT_KEYS, RARER_PROMPT_KEYS, columns)
    if key is None:
        return None
    asked = _side(row, key, row.take(key), "user", columns)
    for key in DETAIL_KEYS:
        if key in row.used or key not in row.values:
            continue
        if row.filled([key]):
            detail = _side(row, key, row.take(key), "user", columns)[-1].content
            asked[-1] = replace(asked[-1], content=f"{asked[-1].content}\n\n{detail}")
        elif isinstance(row.values[key], str):
            _note_blank(row, row.values[key])
    return _history(row) + asked


def _holds_turns(row: Row, key: str) -> bool:
    """A `dialogue` may be a transcript to summarize, and `turns` a count."""
    value = row.values.get(key)
    spelled = isinstance(value, str) and value.lstrip().startswith(("[", "{"))
    return spelled or isinstance(value, list | Mapping) or key in ("messages", "conversations")


def _reply(row: Row, columns: Columns) -> list[Message] | None:
    if columns.fields.reply_field:
        reply = _named(row, columns.fields.reply_field, "assistant", columns)
    elif key := _key(row, REPLY_KEYS, RARER_REPLY_KEYS, columns):
        reply = _side(row, key, row.take(key), "assistant", columns)
    elif row.filled(["completions"]) and row.filled(["labels"]):  # The steps of a solution, each labelled.
        reply = _side(row, "completions", parsed(row.take("completions")), "assistant", columns)
    else:
        return None
    if reply and reply[-1].role == "assistant" and not reply[-1].reasoning:
        reasoning = row.optional(key for key in REASONING_KEYS if key not in row.used)
        if reasoning is not None:
            reply[-1] = replace(reply[-1], reasoning=text_of(reasoning, "the reasoning"))
    return reply


def _key(row: Row, keys: Sequence[str], rarer: Sequence[str], columns: Columns) -> str | None:
    for candidates in (keys, rarer):
        free = [key for key in candidates if key in row.values and key not in row.used]
        if free:
            return row.filled(free, columns.blanks) or free[0]
    return None


def _names(field: str) -> list[str]:
    return [normalize_key(name) for name in field.split(",")]


def _named(row: Row, field: str, role: str, columns: Columns) -> list[Message] | None:
    """One side of a pair from the columns that the user named. None if the row has none of them."""
    paths = [normalize_key(field)] if normalize_key(field) in row.values else _names(field)
    values = {path: row.take_path(path) for path in paths}
    sides = [_side(row, path, value, role, columns) for path, value in values.items() if value is not MISSING]
    for path in (path for path, value in values.items() if value is MISSING):
        row.notes.append(Note("left out", f"{path!r}, which is named but is not in the row"))
    if len(sides) < 2:
        return sides[0] if sides else None
    if any(len(side) > 1 or side[0].role != role for side in sides):
        return [message for side in sides for message in side]
    return [Message(role, "\n\n".join(side[0].content for side in sides if not side[0].is_blank))]


def _side(row: Row, key: str, value: Any, role: str, columns: Columns) -> list[Message]:
    """One side of a pair: text, or turns as TRL and LLaMA-Factory write them."""
    label = repr(key)
    if is_blank(value, columns.blanks):
        _note_blank(row, value)
        return [Message(role, "")]
    if key.partition(".")[0] == "answers":
        value = _first_answer(row, parsed(value))
    if (turns := _as_turns(row, key, value, role)) is not None:
        return turns
    if isinstance(value, list) and not any(isinstance(item, Mapping | list) for item in value):
        row.notes.append(Note("changed", f"the list in {label}, written one item a line"))
        return [Message(role, "\n".join(text_of(item, label) for item in value))]
    if isinstance(value, Mapping | list):
        row.notes.append(Note("changed", f"the data in {label}, written as JSON"))
    elif is_blank(value, ALL_BLANKS) and not is_blank(value):
        row.notes.append(Note("used", f"only {value.strip()!r} in {label}, taken as text and not as a blank"))
    return [Message(role, text_of(value, label))]


def _as_turns(row: Row, key: str, value: Any, role: str) -> list[Message] | None:
    """None for a value that at most looks like turns, such as a reply in JSON about someone's role."""
    if isinstance(value, str):
        if not TURNS_IN_A_CELL.match(value) or (value.lstrip()[0] == "{" and key not in PAIR_KEYS):
            return None
        items = parsed(value)
    else:
        items = value
    items = items if isinstance(items, list) else [items]
    if isinstance(value, list) and all(map(_is_part, value)):
        items = [{"role": role, "content": value}]
    if not all(map(is_turn, items)):
        return None
    notes: list[Note] = []
    try:
        turns = turns_of(items, notes)
    except BadRow as fault:
        if isinstance(fault, Unlearnable) or (items is value and {"role", "content"} <= items[0].keys()):
            raise
        return None
    row.notes += notes
    return turns


def _is_part(item: Any) -> bool:
    return isinstance(item, Mapping) and ("type" in item or "text" in item) and not is_turn(item)


def _note_blank(row: Row, value: Any) -> None:
    if not is_blank(value):
        row.notes.append(Note("changed", f"{value.strip()!r}, read as a blank"))


def _first_answer(row: Row, answers: Any) -> Any:
    """SQuAD and its kin list every acceptable answer."""
    if isinstance(answers, Mapping) and "text" in answers:
        row.notes += [Note("left out", f"the column 'answers.{key}'") for key in answers if key != "text"]
        answers = answers["text"]
    if not isinstance(answers, list):
        return answers
    if any(answer != answers[0] for answer in answers):
        row.notes.append(Note("left out", "every answer in 'answers' but the first"))
    return _first_answer(row, answers[0]) if answers else ""


def _turn_list(row: Row, key: str) -> list[Message]:
    turns = parsed(row.take(key))
    if isinstance(turns, Mapping) and all(isinstance(column, list) for column in turns.values()):
        # The datasets library stores a sequence of objects as an object of lists.
        turns = [dict(zip(turns, values, strict=True)) for values in zip(*turns.values(), strict=False)]
    if not isinstance(turns, list):
        example = '[{"role": "user", "content": "Hi"}, ...]'
        raise BadRow("a malformed conversation", f"{key!r} must be a list of turns, such as {example}.")
    return turns_of(turns, row.notes)


def _history(row: Row) -> list[Message]:
    """Alpaca's earlier exchanges, a list of [prompt, reply]."""
    if "history" in row.used or not (pairs := parsed(row.optional(["history"]))):
        return []
    if isinstance(pairs, list) and all(map(is_turn, pairs)):
        return turns_of(pairs, row.notes)
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BadRow("a malformed conversation", "'history' must be a list of [prompt, reply] pairs.")
    roles = ("user", "assistant")
    return [Message(roles[side], text_of(pair[side], "'history'")) for pair in pairs for side in (0, 1)]


def _preference(row: Row, columns: Columns) -> Conversation | None:
    chosen_key, rejected_key = row.present(CHOSEN_KEYS), row.filled(REJECTED_KEYS)
    if not (chosen_key and rejected_key) and truth(row.values[chosen_key or rejected_key or ""]) is not None:
        return None  # A verdict on the row, and no reply.
    if chosen_key is None:  # The row's own reply is the chosen one.
        chosen = _dialogue(row, columns)
        if not chosen or rejected_key is None:
            return None
        other = _side(row, rejected_key, row.take(rejected_key), "assistant", columns)
        return Conversation(tuple(chosen), rejected=tuple(_after(chosen[:-1], other)))
    sides = [
        _side(row, key, row.take(key), "assistant", columns) if key else [Message("assistant", "")]
        for key in (chosen_key, rejected_key)
    ]
    prompt = _prompt(row, columns)
    if prompt is None:
        sides = _without_a_prompt(*sides)
    elif prompt[-1:] == sides[0]:  # The conversation already ends with the chosen reply.
        prompt = prompt[:-1]
    chosen, rejected = (_after(prompt or [], side) for side in sides)
    shared = next(
        (at for at, message in enumerate(chosen) if rejected[at : at + 1] != [message]), len(chosen)
    )
    # Nobody preferred the replies that both sides share.
    context = [replace(message, trained=False) for message in chosen[: min(shared, len(chosen) - 1)]]
    return Conversation((*context, *chosen[len(context) :]), rejected=(*context, *rejected[len(context) :]))


def _after(prompt: list[Message], side: list[Message]) -> list[Message]:
    """A side that begins with a question repeats the prompt."""
    return prompt + side if side[0].role == "assistant" else side


def _without_a_prompt(chosen: list[Message], rejected: list[Message]) -> list[list[Message]]:
    """Two whole texts: transcripts of Human and Assistant, or a shared beginning with two endings."""
    if chosen[0].role != "assistant":
        return [chosen, rejected]
    texts = [chosen[0].content, rejected[0].content]
    if SPEAKER_IN_A_TRANSCRIPT.match(texts[0]):
        pieces = (SPEAKER_IN_A_TRANSCRIPT.split(text)[1:] or ["Assistant", text] for text in texts)
        return [
            turns_of([{"from": who, "value": said} for who, said in zip(each[::2], each[1::2], strict=True)])
            for each in pieces
        ]
    pairs = zip(*(text.split(" ")[:-1] for text in texts), strict=False)
    shared = " ".join(word for word, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
    return [[Message("user", shared), Message("assistant", text[len(shared) :])] for text in texts]


def _other_shape(row: Row, columns: Columns) -> list[Message] | None:
    """Turns under any name, or plain text."""
    names = _names(columns.text_field) if columns.text_field else []
    if len(names) == 2:
        row.notes.append(Note("used", f"the prompt in {names[0]!r} and the reply in {names[1]!r}"))
        return _dialogue(row, replace(columns, fields=Fields(*names)))
    if columns.text_field:
        return _named(row, columns.text_field, "text", columns)
    lists = [key for key, value in row.values.items() if _is_dialogue(parsed(value))]
    if len(lists) == 1:
        return _turn_list(row, lists[0])
    if row.filled(["segments"]):
        message = turns_of([{"role": "assistant", "content": _segments(row)}], row.notes)[0]
        return [replace(message, role="text")]
    others = (
        key for key in row.unused() if key not in ("text", *MARKER_KEYS) and not METADATA.fullmatch(key)
    )
    if "text" in row.values and not any(others):
        return _side(row, "text", row.take("text"), "text", columns)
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
        _note_blank(row, row.values.get("system") if "system" not in row.used else None)
        return ""
    own = messages[0].content if messages and messages[0].role == "system" else ""
    if own.strip() and row.values[key] != own:
        return ""
    return _side(row, key, row.take(key), "system", columns)[0].content


def _with_system(messages: Sequence[Message], system: str) -> tuple[Message, ...]:
    # Tables spell "no system message" as an empty one.
    kept = tuple(message for message in messages if message.role != "system" or not message.is_blank)
    return (Message("system", system), *kept) if system and kept and kept[0].role != "system" else kept
