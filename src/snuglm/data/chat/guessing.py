"""What to tell the user about a row of no known shape."""

from collections.abc import Iterator, Mapping
from typing import Any

from snuglm.config.command_line import as_flags
from snuglm.data.chat.cells import ALL_BLANKS, is_blank, parsed
from snuglm.data.chat.columns import (
    CHOSEN_KEYS,
    METADATA,
    PROMPT_KEYS,
    REJECTED_KEYS,
    REPLY_KEYS,
    SYSTEM_KEYS,
    Columns,
)
from snuglm.data.chat.conversations import UnknownShape

MOST_COLUMNS_SHOWN = 30


def unknown_shape(values: Mapping[str, Any], spelled: Mapping[str, str], columns: Columns) -> UnknownShape:
    leaves = dict(_leaves({spelled.get(key, key): value for key, value in values.items()}, ""))
    shown = ", ".join(repr(name[:60]) for name in list(leaves)[:MOST_COLUMNS_SHOWN]) or "none"
    if "input_ids" in values:
        return UnknownShape(f"Its columns are {shown}. Give the text that these ids were made from.", {})
    fields = columns.fields
    named = [name for name in (fields.prompt_field, fields.reply_field, fields.rejected_field) if name]
    if named:
        needs = f"It needs a prompt and a reply, and was to have {' and '.join(map(repr, named))}."
    else:
        needs = "A row needs messages, a prompt and a reply, or text; other columns must be named."
    if "text" in values:
        needs += " To train on the column of text alone, give --text-field text."
    flags = _flags(leaves)
    *others, last = [name for name in leaves if not METADATA.fullmatch(name.lower())] or [""]
    if not named and 2 <= len(others) <= 4 and last not in flags.values():
        labelled = as_flags({"prompt_field": ",".join(others), "reply_field": last})
        needs += f" To predict {last!r} from the other columns, give {labelled}."
    return UnknownShape(f"Its columns are {shown}. {needs}", flags)


def _leaves(values: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(inner := parsed(value), dict) and inner:
            yield from _leaves(inner, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _flags(leaves: Mapping[str, Any]) -> dict[str, str]:
    """Known names keep their side. Otherwise the two longest texts are prompt and reply, in their order."""
    filled = [name for name, value in leaves.items() if not is_blank(value, ALL_BLANKS)]
    names = [
        name
        for name in filled
        if name.lower() not in SYSTEM_KEYS + REJECTED_KEYS and not isinstance(leaves[name], bytes)
    ]
    words = [name for name in names if any(map(str.isalpha, str(leaves[name])))]
    names = [name for name in names if not METADATA.fullmatch(name.lower())]
    if len(names) < 2 <= len(words):
        names = words
    prompt, reply = (
        next((name for name in names if name.lower().rpartition(".")[2] in keys), None)
        for keys in (PROMPT_KEYS, REPLY_KEYS + CHOSEN_KEYS)
    )
    others = [name for name in names if name not in (prompt, reply)]
    wanted = [prompt, reply].count(None)
    longest = sorted(others, key=lambda name: (name not in words, -len(str(leaves[name]))))[:wanted]
    guesses = [name for name in others if name in longest]
    if len(guesses) == wanted and (reply or "").lower() in CHOSEN_KEYS:  # Naming it would part the pair.
        return {"prompt_field": prompt or guesses[0]}
    if len(guesses) == wanted:
        return {"prompt_field": prompt or guesses[0], "reply_field": reply or guesses[-1]}
    return {"text_field": guesses[0]} if wanted == 2 and guesses else {}
