"""Chat templates with the habits of well-known ones, and a short way from rows to what is trained."""

import csv
import functools
import json

import pyarrow
import pyarrow.parquet
from models import small_tokenizer
from reading_support import as_xlsx
from tokenizers import AddedToken
from tokenizers import Tokenizer as Backend

from snuglm.config.fields import Fields
from snuglm.config.reading import Reading
from snuglm.data.chat.batches import load_chat_data
from snuglm.data.chat.encoding import Encoding
from snuglm.data.chat.preview import spans_of
from snuglm.data.tokenizer.tokenizer import Tokenizer

END = "<|im_end|>"
ASKING = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


def framed(body, before="", asking=ASKING):
    turn = "<|im_start|>{{ m.role }}\n" + body + END + "\n"
    return before + "{% for m in messages %}" + turn + "{% endfor %}" + asking


TOOLS = "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}" + END + "{% endif %}"
CALLS = "{% for c in m.tool_calls %}<call>{{ c.function.name }} ARGUMENTS</call>{% endfor %}"
TEMPLATES = {
    "plain": framed("{{ m.content }}"),
    "trims": framed("{{ m.content | trim }}"),
    "moves the system text": (
        "{% for m in messages %}{% if m.role == 'user' %}<|im_start|>"
        "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}: {% endif %}"
        "{{ m.content }}<|endoftext|>{% elif m.role == 'assistant' %}{{ m.content }}" + END + "{% endif %}"
        "{% endfor %}"
    ),
    "puts the system text before the last question": (
        "{% set ns = namespace(last=0) %}"
        "{% for m in messages %}{% if m.role == 'user' %}{% set ns.last = loop.index %}{% endif %}"
        "{% endfor %}"
        "{% for m in messages %}{% if m.role != 'system' %}"
        "{% if loop.index == ns.last and messages[0].role == 'system' %}"
        "({{ messages[0].content }}){% endif %}"
        "<|im_start|>{{ m.role }}\n{{ m.content }}" + END + "{% endif %}{% endfor %}" + ASKING
    ),
    "reasons in the last turn": framed(
        "{% if loop.last and m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}"
        "{{ m.content }}"
    ),
    "strips reasoning and opens it in the prompt": framed(
        "{{ m.content.split('</think>')[-1] }}", asking=ASKING.replace("\n", "\n<think>\n")
    ),
    "ends the last turn apart": (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{{ '" + END + "' if loop.last and m.role == 'assistant' else '<|endoftext|>' }}{% endfor %}" + ASKING
    ),
    "tools": framed(
        "{% if m.thinking %}<think>{{ m.thinking }}</think>{% endif %}{{ m.content }}"
        + CALLS.replace("ARGUMENTS", "{{ c.function.arguments | tojson }}"),
        TOOLS,
    ),
}


@functools.cache
def tokenizer_with(template):
    """<call> and <think> are tokens that are not special, as such tags are in most tokenizers."""
    backend = Backend.from_str(small_tokenizer().definition)
    backend.add_tokens(
        [AddedToken(tag, normalized=False) for tag in ("<call>", "</call>", "<think>", "</think>")]
    )
    return Tokenizer(backend.to_str(), small_tokenizer().roles, TEMPLATES.get(template, template))


def turns(*contents):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(contents)]


def save(path, rows):
    names = list(dict.fromkeys(name for row in rows for name in row))
    if path.suffix == ".parquet":
        columns = {name: [row.get(name) for row in rows] for name in names}
        pyarrow.parquet.write_table(pyarrow.table(columns), path)
    elif path.suffix == ".xlsx":
        cells = [[row.get(name) for name in names] for row in rows]
        spelled = [
            [json.dumps(cell) if isinstance(cell, list | dict) else cell for cell in row] for row in cells
        ]
        path.write_bytes(as_xlsx(chats=[names, *spelled]))
    elif path.suffix == ".csv":
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, names)
            writer.writeheader()
            writer.writerows(rows)
    else:
        text = json.dumps(rows, indent=1) if path.suffix == ".json" else "\n".join(map(json.dumps, rows))
        path.write_text(text, encoding="utf-8-sig")
    return path


def load(path, context=512, val=(), template=None, report=None, text_field=None, **fields):
    tokenizer = tokenizer_with(template) if template else small_tokenizer()
    encoding = Encoding(context, Reading(text_field=text_field), Fields(**fields))
    return load_chat_data([str(path)], list(map(str, val)), tokenizer, encoding, report or [].append)


def shown(example, template="plain"):
    """As the preview shows it, with `role:` and `|` for the template's markers."""
    spans = spans_of(example, tokenizer_with(template))
    text = "".join(f"[[{span.text}]]" if span.trained else span.text for span in spans)
    for role in ("system", "user", "assistant", "tools", "tool"):
        text = text.replace(f"<|im_start|>{role}\n", f"{role}:")
    return text.replace(END + "]]\n", "|]]").replace(END + "\n", "|").replace(END, "|")


def reasons(data, outcome):
    return {each.reason: each for each in data.summary.reasons if each.outcome == outcome}
