"""Runs a chat template as transformers does, in a sandbox: it comes with a model and is not trusted."""

import datetime
import functools
import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols

from snuglm.data.chat.conversations import BadRow, Message, ToolCall, Tools
from snuglm.data.chat.template_limits import LimitedEnvironment, begin_render

# Some templates print the date. A fixed one keeps the tokens, and so a run, the same from day to day.
TEMPLATE_DATE = datetime.datetime(2024, 7, 26)
CALL_ID_LENGTH = 9  # Mistral's templates insist on it.
QUESTION, REPLY = Message("user", "SnugQuestion"), Message("assistant", "SnugReply")
_CALL = Message("assistant", "", calls=(ToolCall("snug_call", {"snug_key": "SnugValue"}),))
_TOOL = {"name": "snug_tool", "description": "SnugTool", "parameters": {"type": "object", "properties": {}}}
_TOOLS = ({"type": "function", "function": _TOOL},)


class _GenerationTag(Extension):
    """Transformers' `{% generation %}` only marks replies, so its body is simply rendered."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


@functools.lru_cache(maxsize=8)
def _compiled(source: str) -> jinja2.Template:
    environment = LimitedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _refuse, "strftime_now": TEMPLATE_DATE.strftime}
    template = environment.limited(source)
    # Copying jinja's chain of maps costs as much as a short render.
    template.globals = dict(template.globals)
    return template


@dataclass(frozen=True)
class CallStyle:
    """How a template wants calls handed to it."""

    arguments_as_text: bool = False
    needs_ids: bool = False


class Template:
    """One template, and what trying it shows of its habits."""

    def __init__(self, source: str, roles: Mapping[str, str]) -> None:
        self.source, self.roles = source, roles

    def text(self, messages: Sequence[Message], tools: Tools = (), prompt: bool = False) -> str:
        """With `prompt`, the text ends where the assistant's next reply begins."""
        style = self.call_style if any(message.calls for message in messages) else None
        return self._fill(_turns(messages, style or _PLAIN_STYLE), tools, prompt)

    def _fill(self, turns: list[dict[str, Any]], tools: Tools, prompt: bool) -> str:
        begin_render(lambda: (len(turns), len(repr((turns, tools)))))
        try:
            return _compiled(self.source).render(
                messages=turns,
                add_generation_prompt=prompt,
                tools=list(tools) or None,
                documents=None,
                **self.roles,
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise BadRow(
                "refused by the chat template",
                f"The model's chat template refused this conversation: {str(error).rstrip('.')}. "
                "Change the conversation, or the model's chat_template.jinja.",
            ) from error

    def _try(self, messages: Sequence[Message], tools: Tools = (), style: CallStyle | None = None) -> str:
        try:
            return self._fill(_turns(messages, style or _PLAIN_STYLE), tools, False)
        except BadRow:
            return ""

    @cached_property
    def takes_reasoning(self) -> bool:
        # Some templates write it only before a call.
        replies = [replace(reply, reasoning="SnugThought") for reply in (REPLY, _CALL)]
        return any("SnugThought" in self._try([QUESTION, reply], style=self.call_style) for reply in replies)

    @cached_property
    def takes_names(self) -> bool:
        return "SnugName" in self._try([replace(QUESTION, name="SnugName"), REPLY])

    @cached_property
    def takes_tools(self) -> bool:
        # Some templates show the tools only before a question that is still open.
        return any("snug_tool" in self._try(turns, _TOOLS) for turns in ([QUESTION, REPLY], [QUESTION]))

    @cached_property
    def call_style(self) -> CallStyle | None:
        """None if the template does not write calls."""
        messages = [QUESTION, _CALL, Message("tool", "SnugResult")]
        working = []
        for style in (CallStyle(text, ids) for ids in (False, True) for text in (False, True)):
            text = self._try(messages, _TOOLS, style)
            if "snug_call" in text and "SnugValue" in text:
                # A template that prints the arguments as they come would show Python's spelling of them.
                if "{'snug_key'" not in text:
                    return style
                working.append(style)
        return working[0] if working else None


_PLAIN_STYLE = CallStyle()


def _turns(messages: Sequence[Message], style: CallStyle) -> list[dict[str, Any]]:
    """The messages as transformers hands them to a template."""
    turns = []
    for message in _with_ids(messages) if style.needs_ids else messages:
        turn: dict[str, Any] = {"role": message.role, "content": message.content}
        if message.reasoning:
            turn |= dict.fromkeys(("reasoning_content", "thinking", "reasoning"), message.reasoning)
        if message.calls:
            turn["tool_calls"] = [_call(call, style) for call in message.calls]
        if message.name:
            turn["name"] = message.name
        if message.call_id:
            turn["tool_call_id"] = message.call_id
        turns.append(turn)
    return turns


def _call(call: ToolCall, style: CallStyle) -> dict[str, Any]:
    arguments = _to_json(call.arguments) if style.arguments_as_text else call.arguments
    written = {"type": "function", "function": {"name": call.name, "arguments": arguments}}
    return {"id": call.id} | written if call.id else written


def _with_ids(messages: Sequence[Message]) -> list[Message]:
    """Gives every call an id that the template accepts. A result with none answers the oldest open call."""
    numbers = itertools.count(1)
    waiting: list[tuple[str, str]] = []
    changed = []
    for message in messages:
        calls = tuple(
            call if len(call.id) == CALL_ID_LENGTH else replace(call, id=f"call{next(numbers):05}")
            for call in message.calls
        )
        if calls:
            waiting = [(old.id, new.id) for old, new in zip(message.calls, calls, strict=True)]
            message = replace(message, calls=calls)
        elif message.role == "tool" and waiting:
            at = next((at for at, (old, _) in enumerate(waiting) if old == message.call_id), 0)
            message = replace(message, call_id=waiting.pop(at)[1])
        changed.append(message)
    return changed
