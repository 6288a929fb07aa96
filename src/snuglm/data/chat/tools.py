"""Tool definitions and calls, from each way of writing them."""

from collections.abc import Mapping
from typing import Any

from snuglm.data.chat.cells import is_blank, parsed
from snuglm.data.chat.conversations import BadRow, ToolCall, Tools
from snuglm.data.chat.row import Row
from snuglm.data.chat.summary import Note


def tools_of(value: Any) -> Tools:
    """Each definition in the form that templates expect, which is OpenAI's."""
    return tuple(map(_definition, _items(value)))


def calls_of(value: Any, label: str, notes: list[Note]) -> list[ToolCall]:
    return [_call(item, label, notes) for item in _items(value)]


def _items(value: Any) -> list[Any]:
    value = parsed(value)
    if is_blank(value):
        return []
    return [parsed(item) for item in value] if isinstance(value, list | tuple) else [value]


def _definition(tool: Any) -> dict[str, Any]:
    if isinstance(tool, Mapping) and "function" not in tool:
        bare = {"parameters" if key == "input_schema" else key: item for key, item in tool.items()}
        tool = {"type": bare.pop("type", "function"), "function": bare}
    function = parsed(tool["function"]) if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise BadRow("a malformed tool definition", "Each tool must be an object with a name.")
    if "parameters" in function:
        function = {**function, "parameters": parsed(function["parameters"])}
    return {**tool, "function": function}


def _call(item: Any, label: str, notes: list[Note]) -> ToolCall:
    outer = Row.of(item if isinstance(item, Mapping) else {}, notes)
    outer.used.update(("type", "index"))
    wrapped = parsed(outer.optional(["function"]))
    call = Row.of(wrapped, notes) if isinstance(wrapped, Mapping) else outer
    name = call.optional(["name"])
    if not isinstance(name, str):
        raise BadRow("a malformed tool call", f"In {label}, a call must be an object with a name.")
    arguments = parsed(call.optional(["arguments", "parameters", "args", "input"]) or {})
    if not isinstance(arguments, Mapping):
        raise BadRow("a malformed tool call", f"In {label}, the arguments of {name!r} are not a JSON object.")
    identifier = outer.optional(["id", "call_id"])
    notes += [Note("left out", f"the key {key!r} of a tool call") for key in outer.unused() + call.unused()]
    return ToolCall(name, arguments, "" if identifier is None else str(identifier))
