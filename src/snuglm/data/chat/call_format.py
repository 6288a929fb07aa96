"""Reading tool calls back from a reply. How a model spells them is learned from its own template."""

import ast
import json
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from snuglm.core.errors import UserError
from snuglm.data.chat.conversations import Message, ToolCall, Tools
from snuglm.data.chat.escaping import any_of
from snuglm.data.chat.renderer import Renderer
from snuglm.data.chat.template import QUESTION, REPLY, Template

NAME, ID, KEYS = "snug_call", "call00001", ("snug_a", "snug_b")
_TOOL = {"name": NAME, "description": "SnugTool", "parameters": {"type": "object", "properties": {}}}
_TOOLS = ({"type": "function", "function": _TOOL},)
_TAG = r"<[^<>\s]+>|\[[A-Z_]+\]"
_TYPED = (TypeError, ValueError, SyntaxError, RecursionError, MemoryError)


def _no_constant(name: str) -> None:
    raise ValueError(name)


_json_at = json.JSONDecoder(strict=False, parse_constant=_no_constant).raw_decode
# A call, and where it ends.
Read = tuple[ToolCall, int]


class _Objects:
    """{"name": ..., "arguments": {...}}, as Hermes, Qwen, Llama 3 and Granite write it."""

    def starts(self, names: Collection[str]) -> re.Pattern[str]:
        return re.compile(r"\{")

    def read(self, text: str, start: re.Match[str], schemas: Mapping[str, Any]) -> Read:
        call, end = _json_at(text, start.start())
        arguments = call.get("arguments", call.get("parameters", {}))
        return ToolCall(
            call.get("name"), json.loads(arguments) if isinstance(arguments, str) else arguments
        ), end


class _Named:
    """The name, then the arguments as JSON, as Mistral and DeepSeek write it."""

    def starts(self, names: Collection[str]) -> re.Pattern[str]:
        return re.compile(rf"(?<!\w)(?:{any_of(names).pattern})(?![\w-])")

    def read(self, text: str, start: re.Match[str], schemas: Mapping[str, Any]) -> Read:
        arguments, end = _json_at(text, text.index("{", start.end()))
        return ToolCall(start[0], arguments), end


@dataclass(frozen=True)
class _Pairs(_Named):
    """NAME head KEY equals VALUE between KEY equals VALUE tail: Qwen's XML, Gemma's braces, Python."""

    head: str
    equals: str
    between: str
    tail: str
    quote: str  # Around a value that is text.

    def read(self, text: str, start: re.Match[str], schemas: Mapping[str, Any]) -> Read:
        key = rf"(?P<key>[\w.-]+){_loosely(self.equals)}"
        following = re.compile(rf"{_loosely(self.between)}{key}|{_loosely(self.tail)}")
        found = re.compile(rf"{_loosely(self.head)}{key}").match(text, start.end())
        if found is None:
            if not (empty := re.compile(rf"[\s>({{]*{_loosely(self.tail)}").match(text, start.end())):
                raise ValueError("neither an argument nor the end")
            return ToolCall(start[0], {}), empty.end()
        arguments = {}
        while found["key"]:
            name, at = found["key"], found.end()
            schema = _field(_field(schemas[start[0]], "properties"), name)
            # What ends a value can occur within one too, so each is tried until the value is whole.
            for found in following.finditer(text, at):
                try:
                    arguments[name] = self._value(text[at : found.start()], _field(schema, "type"))
                    break
                except _TYPED:
                    continue
            else:
                raise ValueError("a value does not end")
        return ToolCall(start[0], arguments), found.end()

    def _value(self, text: str, kind: Any) -> Any:
        if not self.quote:
            try:
                return text if kind == "string" else _literal(text)
            except _TYPED:
                return text
        if len(self.quote) == 1:
            return _literal(text.replace("\n", "\\n"))
        parts = text.split(self.quote)
        if len(parts) % 2 == 0:
            raise ValueError("an open quote")
        parts[1::2] = map(json.dumps, parts[1::2])
        parts[::2] = (re.sub(r"([\w.-]+)\s*:", r'"\1":', part) for part in parts[::2])
        return _literal("".join(parts))


def _field(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, Mapping) else None


def _literal(text: str) -> Any:
    try:
        return json.loads(text, parse_constant=_no_constant)
    except ValueError:
        return json.loads(json.dumps(ast.literal_eval(text.strip()), allow_nan=False))


def _loosely(text: str) -> str:
    """Models drop or add a line break, but the rest of the space around a value belongs to it."""
    return "".join(f"{re.escape(char)}?" if char.isspace() else re.escape(char) for char in text)


@dataclass(frozen=True)
class CallFormat:
    marker: str  # What the calls begin with.
    leading: bool  # Whether it marks a call only at the start of a reply, being no more than a brace.
    syntax: _Objects | _Named
    framing: re.Pattern[str]  # What stands before, between and after calls.
    special: Mapping[int, bytes]  # The special tokens among all that, which a reply's text must spell.

    def start_in(self, text: str) -> int:
        at = text.find(self.marker)
        return len(text) if at < 0 or (self.leading and text[:at].strip()) else at

    def read(self, text: str, tools: Tools) -> tuple[str, list[ToolCall]]:
        """The reply's own words, and its calls. What is no sound call of a given tool stays text."""
        schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
        starts, calls = self.syntax.starts(schemas), []
        at = first = self.start_in(text)
        while start := starts.search(text, at):
            try:
                call, end = self.syntax.read(text, start, schemas)
                sound = call.name in schemas and isinstance(call.arguments, dict)
            except _TYPED:
                break
            if not sound or not self.framing.fullmatch(text, at, start.start()):
                break
            calls.append(call)
            at = end
        if not calls:
            return text, []
        framing = self.framing.match(text, at)
        rest = text[framing.end() if framing else at :]
        return f"{text[:first].rstrip()}\n{rest}".rstrip() if text[:first].strip() else rest, calls


def call_format(renderer: Renderer, stop_ids: Collection[int]) -> CallFormat | None:
    """None unless the calls that the template writes are read back exactly."""
    template, tokenizer = renderer.for_tools, renderer.tokenizer
    if not (template.takes_tools and template.call_style):
        return None
    ends = any_of(tokenizer.backend.id_to_token(token) or renderer.end_marker for token in stop_ids)
    trial = ToolCall(NAME, {KEYS[0]: "two, words", KEYS[1]: [1, 2], "snug_c": 3})
    try:
        found = _learned(template, ends, tokenizer.special_ids)
        return found if found.read(_written(template, ends, trial), _TOOLS) == ("", [trial]) else None
    except (UserError, ValueError):
        return None


def _shared(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071


def _written(template: Template, ends: re.Pattern[str], *calls: ToolCall) -> str:
    """What the model generates for these calls."""
    before = template.text([QUESTION, REPLY], _TOOLS).partition(REPLY.content)[0]
    numbered = tuple(ToolCall(call.name, call.arguments, ID) for call in calls)
    text = template.text([QUESTION, Message("assistant", "", calls=numbered)], _TOOLS)
    shared = re.sub(r"[<\[][^<>\[\]\s]*$", "", _shared(before, text))
    return ends.split(text[len(shared) :])[0].strip()


def _learned(template: Template, ends: re.Pattern[str], special_ids: Mapping[str, int]) -> CallFormat:
    call = ToolCall(NAME, dict(zip(KEYS, (771, 772), strict=True)))
    one = _written(template, ends, call)
    try:
        two = _written(template, ends, call, call)
    except UserError:  # Llama's allows one call a turn.
        two = one
    syntax: _Objects | _Named
    if "{" in one[: one.index(NAME)]:
        syntax = _Objects()
    elif f'"{KEYS[0]}"' in one:
        syntax = _Named()
    else:
        texts = _written(template, ends, ToolCall(NAME, dict.fromkeys(KEYS, "SnugValue")))
        head, equals, between, _, closing = re.split(f"{NAME}|{'|'.join(KEYS)}|771|772", one)[1:]
        quote = re.split(f"{KEYS[0]}|SnugValue", texts)[1].removeprefix(equals)
        syntax = _Pairs(head, equals, between, _shared(closing, two.partition("772")[2]).rstrip(), quote)
    frames, at = [], 0
    while start := syntax.starts([NAME]).search(two, at):
        frames.append(two[at : start.start()])
        at = syntax.read(two, start, {NAME: None})[1]
    words = re.findall(rf"{_TAG}|\w+|\S", " ".join([*frames, two[at:]]))
    opening = frames[0].strip() if frames else ""
    if not opening and not isinstance(syntax, _Objects):
        raise ValueError("nothing tells a call from text")
    tag = re.match(_TAG, opening)
    marker = tag[0] if tag else opening or "{"
    framing = re.compile(rf"(?:\s|{any_of(words).pattern})*+" if words else r"\s*")
    spelled = two + getattr(syntax, "quote", "")
    special = {token: text.encode() for text, token in special_ids.items() if text in spelled}
    return CallFormat(marker, len(marker) < 3, syntax, framing, special)
