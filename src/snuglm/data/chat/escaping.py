"""Keeps users' text from becoming the tokens that a template marks turns and calls with.

While a template runs, the first character of each marker that the user spelled is a stand-in. Then the
template's own markers get aliases, the user's text is put back, and a tokenizer that knows the markers only
by their aliases reads the whole. Every step keeps each character in its place.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import tokenizers

from snuglm.data.chat.conversations import BadRow, Message, ToolCall, Tools
from snuglm.data.tokenizer.tokenizer import Tokenizer

# Unicode keeps these for a program's internal use.
STAND_INS = [chr(code) for code in range(0xFDD0, 0xFDEF)]
ALIAS = "\ufdef"
# People write these in a reply on purpose, and templates look for them there.
THINK_TAGS = ("<think>", "</think>")
NONCHARACTERS = "the noncharacters U+FDD0 to U+FDEF beside a spelled special token"


@dataclass(frozen=True)
class Escaped:
    messages: Sequence[Message]
    tools: Tools
    originals: Mapping[str, str]  # By stand-in. Empty if nothing had to be hidden.

    def mended(self, text: str) -> str:
        """A template that writes ASCII JSON, or prints an object, spells a stand-in as an escape."""
        for stand_in in self.originals:
            text = text.replace(_escape_of(stand_in), stand_in)
        return text


class Escaper:
    """Special tokens and those that frame turns are hidden everywhere; the template's other tokens, such
    as <tool_call>, everywhere but in a turn's content, where files that spell out their calls have them."""

    def __init__(self, tokenizer: Tokenizer, sources: str, exchange: str) -> None:
        """`sources` is the text of the templates, and `exchange` a plain conversation as they write it."""
        self.tokenizer = tokenizer
        added = [token.content for token in tokenizer.backend.get_added_tokens_decoder().values()]
        markup = [text for text in added if re.fullmatch(r"<.+>|\[.+\]", text)]
        framing = [text for text in markup if text in exchange and text not in THINK_TAGS]
        self._markers = {*tokenizer.special_ids, *framing, *(text for text in markup if text in sources)}
        self._in_content = any_of({*tokenizer.special_ids, *framing})
        self._in_data = any_of(self._markers)

    def escape(self, messages: Sequence[Message], tools: Tools) -> Escaped:
        contents = "\n".join(message.content for message in messages if message.role != "tool")
        data = "\n".join(_data_of(messages, tools))
        spelled = self._in_content.findall(contents) + self._in_data.findall(data)
        if not spelled:
            return Escaped(messages, tools, {})
        firsts, everything = sorted({text[0] for text in spelled}), contents + data
        unused = [char for char in STAND_INS if char not in everything and _escape_of(char) not in everything]
        if len(unused) < len(firsts) or self._aliases.search(everything):
            raise BadRow(NONCHARACTERS, "This text holds the noncharacters U+FDD0 to U+FDEF. Remove them.")
        swaps = dict(zip(firsts, unused, strict=False))

        def hide(marker: re.Match[str]) -> str:
            return swaps[marker[0][0]] + marker[0][1:]

        def in_data(value: Any) -> Any:
            return _mapped(value, lambda text: self._in_data.sub(hide, text))

        hidden = [
            replace(
                each,
                content=(self._in_data if each.role == "tool" else self._in_content).sub(hide, each.content),
                reasoning=in_data(each.reasoning),
                calls=tuple(ToolCall(*in_data([call.name, call.arguments, call.id])) for call in each.calls),
                name=in_data(each.name),
                call_id=in_data(each.call_id),
            )
            for each in messages
        ]
        return Escaped(hidden, tuple(in_data(tools)), {stand_in: first for first, stand_in in swaps.items()})

    def encode(self, text: str, escaped: Escaped) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids of what a template made of escaped messages, and the characters that each stands for."""
        if not escaped.originals:
            encoded = self.tokenizer.backend.encode(text, add_special_tokens=False)
            return encoded.ids, encoded.offsets
        text = self._in_data.sub(lambda marker: _alias(marker[0]), text)
        backend, true_ids = self._aliased
        encoded = backend.encode(
            text.translate(str.maketrans(dict(escaped.originals))), add_special_tokens=False
        )
        return [true_ids.get(token, token) for token in encoded.ids], encoded.offsets

    @cached_property
    def _aliases(self) -> re.Pattern[str]:
        return any_of(map(_alias, self._markers))

    @cached_property
    def _aliased(self) -> tuple[tokenizers.Tokenizer, dict[Any, int]]:
        """The tokenizer with its markers renamed, and the true id of each added token."""
        spec = json.loads(self.tokenizer.backend.to_str())
        backend = tokenizers.Tokenizer.from_str(json.dumps(spec | {"added_tokens": []}))
        added = self.tokenizer.backend.get_added_tokens_decoder()
        for text, token in self.tokenizer.special_ids.items():
            added.setdefault(token, tokenizers.AddedToken(text, normalized=False))
        for each in added.values():
            each.content = _alias(each.content) if each.content in self._markers else each.content
        backend.add_tokens(list(added.values()))
        return backend, {backend.token_to_id(each.content): token for token, each in added.items()}


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=lambda text: (-len(text), text)))))


def strings_in(value: Any) -> list[str]:
    """Every key and text within some JSON data."""
    found: list[str] = []
    _mapped(value, found.append)
    return found


def _data_of(messages: Sequence[Message], tools: Tools) -> list[str]:
    found = strings_in(tools) if tools else []
    for message in messages:
        found += (message.reasoning, message.name, message.call_id)
        if message.role == "tool":
            found.append(message.content)
        for call in message.calls:
            found += strings_in([call.name, call.arguments, call.id])
    return found


def _mapped(value: Any, change: Callable[[str], Any]) -> Any:
    if isinstance(value, Mapping):
        return {_mapped(key, change): _mapped(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_mapped(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _alias(marker: str) -> str:
    return ALIAS + marker[1:]


def _escape_of(char: str) -> str:
    return f"\\u{ord(char):04x}"
