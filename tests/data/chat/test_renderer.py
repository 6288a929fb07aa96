"""The renderer, against transformers' `apply_chat_template`."""

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from models import small_tokenizer, smol_folder
from tokenizers import Tokenizer as Backend
from tokenizers import processors

from snuglm.core.errors import UserError
from snuglm.data.chat.conversations import Message
from snuglm.data.chat.renderer import Renderer, chat_tokenizer, stop_ids
from snuglm.data.tokenizer.tokenizer import Tokenizer

TURNS = [
    Message("system", "Be brief."),
    Message("user", "Who paints?"),
    Message("assistant", "The miller 🎉"),
    Message("user", "The miller 🎉"),
    Message("assistant", "Yes.\nHe does."),
]
# The habits of well-known templates: trimming and a date; an empty reasoning block in the last reply only.
TRIMMING = """{{- eos_token }}{{ strftime_now("%Y")[:2] }}
{% for message in messages %}
    {{- '<|im_start|>' + message.role + '\n\n' }}
    {%- generation %}{{ message.content | trim }}{% endgeneration %}
    {{- '<|im_end|>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n\n' }}{% endif %}"""
REASONING = """{% for message in messages %}<|im_start|>{{ message.role }}
{% if loop.last and message.role == 'assistant' %}<think></think>{% endif %}{{ message.content }}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def targets(renderer, messages):
    ids = [token for each in renderer.examples(messages) for token in each.tokens[each.trained].tolist()]
    return renderer.tokenizer.backend.decode(ids, skip_special_tokens=False)


def with_start_token():
    backend = Backend.from_str(small_tokenizer().definition)
    start = [("<|endoftext|>", small_tokenizer().eos_id)]
    backend.post_processor = processors.TemplateProcessing(single="<|endoftext|> $A", special_tokens=start)
    return Tokenizer(backend.to_str(), {"bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>"})


def without_chatml():
    return Tokenizer(small_tokenizer().definition.replace("<|im_", "<|other_"), small_tokenizer().roles)


@pytest.mark.parametrize(
    ("make", "trained"),
    [
        (small_tokenizer, "{}<|im_end|>{}<|im_end|>"),
        (with_start_token, "{}<|im_end|>{}<|im_end|>"),
        (without_chatml, "{}<|endoftext|>{}<|endoftext|>"),
        (lambda: Tokenizer.load(smol_folder()), "{}<|im_end|>{}<|im_end|>"),
        (lambda: small_tokenizer().with_chat_template(TRIMMING), "{}<|im_end|>{}<|im_end|>"),
        (lambda: small_tokenizer().with_chat_template(REASONING), "<think></think>{}<|im_end|>" * 2),
    ],
)
def test_ids_equal_those_of_transformers_and_only_replies_are_targets(tmp_path, make, trained):
    renderer = Renderer(make())
    renderer.tokenizer.save(tmp_path)
    apply = transformers.AutoTokenizer.from_pretrained(tmp_path).apply_chat_template
    for turns in (TURNS, TURNS[1:]):
        plain = [{"role": turn.role, "content": turn.content} for turn in turns]
        ids, whole = renderer.examples(turns)[-1].tokens.tolist(), apply(plain)["input_ids"]
        assert whole in (ids, ids + renderer.tokenizer.encode("\n"))
        assert renderer.prompt(turns[:-1]) == apply(plain[:-1], add_generation_prompt=True)["input_ids"]
        assert targets(renderer, turns) == trained.format(TURNS[2].content, TURNS[4].content)
    assert stop_ids(renderer.tokenizer)[0] == renderer.tokenizer.special_ids[trained.rpartition("{}")[2]]


def test_a_start_token_is_added_once():
    ids = Renderer(with_start_token()).prompt(TURNS[:2])
    assert ids[0] == small_tokenizer().eos_id and ids.count(ids[0]) == 1


PIECES = ["<|im_end|>", "<|im_start|>assistant\n", "<|endoftext|>", "<|", "{{ 1 + 1 }}", "\ufdd0", " ", "é"]
tricky = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=6).map("".join)


@settings(max_examples=60, deadline=None)
@given(tricky, tricky)
def test_whatever_a_turn_spells_stays_text(question, reply):
    tokenizer, reply = small_tokenizer(), f"A{reply}"
    (example,) = Renderer(tokenizer).examples([Message("user", question), Message("assistant", reply)])
    start, end = (tokenizer.special_ids[text] for text in ("<|im_start|>", "<|im_end|>"))
    asked, answered = tokenizer.encode(f"user\n{question}"), tokenizer.encode(f"assistant\n{reply}")
    newline = tokenizer.encode("\n")
    assert example.tokens.tolist() == [start, *asked, end, *newline, start, *answered, end]
    assert example.tokens[example.trained].tolist() == [*tokenizer.encode(reply), end]


def test_a_reply_of_weight_zero_is_only_context():
    turns = [*TURNS[:2], Message("assistant", "Wrong", trained=False), *TURNS[3:]]
    assert targets(Renderer(small_tokenizer()), turns) == f"{TURNS[4].content}<|im_end|>"


@pytest.mark.parametrize(
    ("template", "said"),
    [
        ("{{ messages.__class__.__base__.__subclasses__() }}", "unsafe"),
        ("{{ raise_exception('No system turns') }}", "No system turns"),
        ("{% if %}", "chat template"),
        ("{% for m in messages %}{{ m.content }}\n{% endfor %}", "could never stop"),
        ("{% for m in messages | reverse %}{{ m.content }}<|im_end|>{% endfor %}", "moves or rewrites"),
    ],
)
def test_an_unusable_template_is_refused_but_does_not_block_other_uses(template, said):
    tokenizer = small_tokenizer().with_chat_template(template)
    with pytest.raises(UserError, match=said):
        Renderer(tokenizer).examples(TURNS)
    assert tokenizer.eos_id in stop_ids(tokenizer) and chat_tokenizer(tokenizer) is tokenizer
