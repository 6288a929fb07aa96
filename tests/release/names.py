"""The names that a program can rely on, each as one line of text, so that sets of them can be compared."""

import contextlib
import dataclasses
import inspect
import io
import re

import support

# Keys whose presence or type depends on the machine.
MACHINE_KEYS = {"environment", "reasons", "compiler", "container_memory_bytes"}
JSON_TYPES = {bool: "boolean", int: "number", float: "number", str: "string", list: "list", dict: "object"}


def json_keys(place, value):
    """Every key at any depth, with its type. A null promises no type."""
    yield place
    if value is not None:
        yield f"{place}: {JSON_TYPES[type(value)]}"
    if isinstance(value, list):
        for item in value:
            yield from json_keys(f"{place}[]", item)
    if isinstance(value, dict):
        for key, item in value.items():
            if key in MACHINE_KEYS:
                yield f"{place}.{key}"
            else:
                yield from json_keys(f"{place}.{key}", item)


def flags(command):
    """Each flag in a command's help, with how many values it takes and its choices."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
        support.run([command, "--help"])
    usage = " ".join(out.getvalue().split("\n\n")[0].split())
    for flag, value, more in re.findall(r"(--[\w-]+)(?: (\w[\w.|-]*))?( \[\w+ \.\.\.\])?", usage):
        yield f"{command} {flag} VALUE" if value else f"{command} {flag}"
        if more:
            yield f"{command} {flag} VALUE VALUE"
        if "|" in value:
            yield from (f"{command} {flag} {choice}" for choice in value.split("|"))


def signature(place, function):
    """The ways a function can be called. A new optional parameter adds lines and changes none."""
    parameters = inspect.signature(function).parameters.values()
    required = []
    for position, each in enumerate(parameters):
        if each.kind == each.VAR_KEYWORD:
            yield f"{place}(**keywords)"
            continue
        if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD):
            yield f"{place}({each.name}) at position {position}"
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            yield f"{place}({each.name}=)"
        if each.default is not each.empty:
            yield f"{place}({each.name}={each.default!r})"
        elif each.kind != each.VAR_POSITIONAL:
            required.append(each.name)
    # A call that gave more than is now required still works.
    named = [each.name for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
    for count in range(len(named) + 1):
        given = [name for at, name in enumerate(named) if at < count or name in required]
        yield f"{place} requires ({', '.join(given)})"


def attributes(place, thing):
    """An object's public attributes and methods, and the fields of the dataclasses that it holds."""
    for name in dir(thing):
        if name.startswith("_"):
            continue
        value = getattr(thing, name)
        if inspect.ismethod(value):
            yield from signature(f"{place}.{name}", value)
        else:
            yield from _fields(f"{place}.{name}", value)


def _fields(place, value):
    yield place
    if isinstance(value, list):
        for item in value:
            yield from _fields(f"{place}[]", item)
    elif isinstance(value, dict):
        yield from (f"{place}[{key!r}]" for key in value)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from _fields(f"{place}.{field.name}", getattr(value, field.name))
