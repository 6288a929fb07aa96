"""Runs a chat template as transformers does, in a sandbox: it comes with a model and is not trusted."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from snuglm.core.errors import UserError
from snuglm.data.chat.conversations import Message

# Some templates print the date. A fixed one keeps the tokens, and so a run, the same from day to day.
TEMPLATE_DATE = datetime.datetime(2024, 7, 26)


class _GenerationTag(Extension):
    """Transformers' `{% generation %}` only marks replies, so its body is simply rendered."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(maxsize=8)
def _compiled(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals |= {"raise_exception": _refuse, "strftime_now": TEMPLATE_DATE.strftime}
    return environment.from_string(source)


def fill_template(source: str, roles: Mapping[str, str], messages: Sequence[Message], prompt: bool) -> str:
    """With `prompt`, the text ends where the assistant's next reply begins."""
    turns = [{"role": message.role, "content": message.content} for message in messages]
    try:
        return _compiled(source).render(
            messages=turns, add_generation_prompt=prompt, tools=None, documents=None, **roles
        )
    except Exception as error:  # A template is a program, and can fail in any way.
        raise UserError(
            f"The model's chat template refused this conversation: {str(error).rstrip('.')}. "
            "Change the conversation, or the model's chat_template.jinja."
        ) from error
