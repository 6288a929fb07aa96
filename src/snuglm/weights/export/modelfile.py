"""Ollama's Modelfile. Ollama's templates are Go's, so one is derived from what the model's own renders."""

import contextlib
import json
import re
from pathlib import Path

from snuglm.core.errors import UserError
from snuglm.core.events import Notice, Reporter
from snuglm.core.files import write_text
from snuglm.data.chat.conversations import Message
from snuglm.data.chat.renderer import Renderer, leading_ids
from snuglm.weights.stored import StoredModel

SYSTEM, FIRST, REPLY, SECOND = (
    Message(role, f"Snug{number}Probe") for number, role in enumerate(("system", "user", "assistant", "user"))
)
# Ollama sets aside memory for the whole context at once.
LARGEST_DEFAULT_CONTEXT = 8192
OLLAMA_NAMES = {"repetition_penalty": "repeat_penalty"}


def _from_line(gguf_name: str) -> str:
    if re.search(r'["\x00-\x1f]', gguf_name):
        raise UserError(
            f"A Modelfile cannot name {gguf_name!r}. Choose an --out without quotes or line breaks."
        )
    return f'FROM "./{gguf_name}"\n' if re.search(r"\s", gguf_name) else f"FROM ./{gguf_name}\n"


def modelfile_name(gguf_path: Path) -> str:
    """`Modelfile`, unless that name is taken by another model's."""
    plain, named = gguf_path.with_name("Modelfile"), gguf_path.with_suffix(".Modelfile")
    own = _from_line(gguf_path.name).encode(errors="surrogateescape")
    with contextlib.suppress(OSError):
        if named.exists() or (plain.exists() and own not in plain.read_bytes()):
            return named.name
    return plain.name


def write_modelfile(stored: StoredModel, path: Path, gguf_name: str, context: int, report: Reporter) -> None:
    tokenizer = stored.tokenizer
    template = _go_template(stored) if tokenizer.chat_template else "{{ .Prompt }}"
    if template is None:
        report(Notice("This chat template has no simple Ollama form; add a TEMPLATE to the Modelfile.", True))
    lines = [f'TEMPLATE """{template}"""'] if template else []
    stops = (tokenizer.backend.id_to_token(token) for token in stored.stop_ids)
    # A Modelfile has no escapes. Such a token still stops generation, through the GGUF.
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop and not re.search(r'["\x00-\x1f]', stop)]
    lines.append(f"PARAMETER num_ctx {min(context, LARGEST_DEFAULT_CONTEXT)}")
    # Ollama's own penalty of 1.1 spoils arithmetic and code, and would change even a greedy reply.
    sampling = {"repetition_penalty": 1} | stored.inherited.sampling
    lines += [f"PARAMETER {OLLAMA_NAMES.get(name, name)} {value}" for name, value in sampling.items()]
    licences = stored.inherited.licence_files.values()
    lines += [_licence_block(content) for content in licences if b"\0" not in content]
    write_text(path, _from_line(gguf_name) + "".join(f"{line}\n" for line in lines))


def _licence_block(content: bytes) -> str:
    """Three quotes would end the block, and there is no escape for them."""
    text = content.decode("utf-8-sig", errors="replace").replace('"""', "'''")
    return f'LICENSE """\n{text.rstrip()}\n"""'


def _go_template(stored: StoredModel) -> str | None:
    """None unless the model's template only puts fixed text around each message."""
    tokenizer = stored.tokenizer
    # llama.cpp adds this itself.
    start = tokenizer.backend.decode(leading_ids(tokenizer), skip_special_tokens=False)

    def frame(*messages: Message) -> list[str]:
        text = Renderer(tokenizer).text(messages, prompt=True).removeprefix(start)
        return re.split("|".join(message.content for message in messages), text)

    try:
        opening, to_reply, to_question, asking = frame(FIRST, REPLY, SECOND)
        if frame(FIRST) != [opening, asking]:
            return None
        try:
            before_system, after_system, again = frame(SYSTEM, FIRST)
            longer = Renderer(tokenizer).text((SYSTEM, FIRST, REPLY, SECOND), prompt=True)
        except UserError:  # Gemma 2 has no system turn. Its makers put that text before the first question.
            before_system, after_system, again, longer = opening, "\n\n", asking, ""
    except (UserError, ValueError):
        return None
    # Mistral's templates put it before the last question.
    system_is_late = longer.find(SYSTEM.content) > longer.find(FIRST.content)
    if again != asking or (system_is_late and before_system != opening):
        return None
    system = f"{{{{ if .System }}}}{_literal(before_system)}{{{{ .System }}}}{_literal(after_system)}"
    head, late = f"{system}{{{{ else }}}}{_literal(opening)}{{{{ end }}}}", ""
    if system_is_late:
        head = _literal(opening)
        late = f"{{{{ if and $last $.System }}}}{{{{ $.System }}}}{_literal(after_system)}{{{{ end }}}}"
    return (
        f"{head}"
        "{{- range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
        f'{{{{- if eq .Role "user" }}}}{late}{{{{ .Content }}}}'
        f"{{{{ if $last }}}}{_literal(asking)}{{{{ else }}}}{_literal(to_reply)}{{{{ end }}}}"
        '{{- else if eq .Role "assistant" }}{{ .Content }}'
        f"{{{{ if not $last }}}}{_literal(to_question)}{{{{ end }}}}"
        "{{- end }}{{ end }}"
    )


def _literal(text: str) -> str:
    """As a Go string, so that nothing in it can end the template or act in it."""
    inner = json.dumps(text, ensure_ascii=False)[1:-1].replace('\\"', "\\x22")
    return f'{{{{ "{inner}" }}}}' if text else ""
