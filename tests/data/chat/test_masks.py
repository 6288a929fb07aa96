"""The mask, for templates of every habit, against transformers' `apply_chat_template`."""

import functools
import json
import tempfile

import pytest
import transformers
from chat_support import CALLS, END, TEMPLATES, TOOLS, framed, shown, tokenizer_with, turns
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, models, pre_tokenizers
from tokenizers import Tokenizer as Backend

from snuglm.data.chat.conversations import BadRow
from snuglm.data.chat.renderer import Renderer
from snuglm.data.chat.turns import turns_of
from snuglm.data.tokenizer.tokenizer import Tokenizer

TIDES = ({"type": "function", "function": {"name": "tides", "description": "When the sea is high."}},)


def calling(*arguments, **more):
    calls = [{"type": "function", "function": {"name": "tides", "arguments": each}} for each in arguments]
    return {"role": "assistant", "content": "", "tool_calls": calls} | more


@functools.cache
def both(template):
    with tempfile.TemporaryDirectory() as folder:
        tokenizer_with(template).save(folder)
        return Renderer(tokenizer_with(template)), transformers.AutoTokenizer.from_pretrained(folder)


def rendered(template, messages, tools=()):
    notes = []
    examples = Renderer(tokenizer_with(template)).examples(turns_of(messages), tools, notes)
    return [shown(example) for example in examples], "; ".join(f"{n.outcome}: {n.reason}" for n in notes)


# Replies that begin as a template's own text does, or that repeat the question, mislead a search.
PIECES = ["<", "<t", "think", "assistant", "user\n", "boats", "é🎉", "{{ 1 }}", "{% x", '"', "\\", " ", "\n"]
words = (
    st.lists(st.sampled_from(PIECES), min_size=1, max_size=4).map("".join).filter(str.strip).map(str.strip)
)


@st.composite
def conversations(draw, template):
    messages = [{"role": "system", "content": draw(words)}] if draw(st.booleans()) else []
    for _ in range(draw(st.integers(1, 3))):
        messages += turns(draw(words))
        if template == "tools" and draw(st.booleans()):
            messages += [calling({draw(words): draw(words)}), {"role": "tool", "content": draw(words)}]
        messages.append(
            {"role": "assistant", "content": draw(words), "weight": draw(st.sampled_from([1, 1, 0]))}
        )
        if template in ("tools", "reasons in the last turn") and draw(st.booleans()):
            messages[-1] |= dict.fromkeys(("reasoning_content", "thinking"), draw(words))
    return messages


def as_produced(reply, template):
    thought = f"<think>{reply.get('thinking', '')}</think>"
    calls = [
        json.dumps(call["function"]["arguments"], ensure_ascii=False) for call in reply.get("tool_calls", [])
    ]
    opening = thought if "thinking" in reply or template == "reasons in the last turn" else ""
    return opening + reply["content"] + "".join(f"<call>tides {call}</call>" for call in calls) + END


@pytest.mark.parametrize("template", TEMPLATES)
@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.data())
def test_the_targets_are_the_replies_and_the_ids_are_transformers(template, data):
    renderer, reference = both(template)
    messages, tools = data.draw(conversations(template)), TIDES if template == "tools" else ()
    expected = {}
    for at, message in enumerate(messages):
        if message["role"] == "assistant" and message.get("weight", 1):
            ids = reference.apply_chat_template(messages[: at + 1], tools=list(tools) or None)["input_ids"]
            through_end = ids[: len(ids) - ids[::-1].index(reference.convert_tokens_to_ids(END))]
            expected[tuple(through_end)] = as_produced(message, template)
    found = {}
    for example in renderer.examples(turns_of(messages), tools):
        ids, trained = example.tokens.tolist(), [*example.trained.tolist(), False]
        starts = [at for at in range(1, len(ids)) if trained[at] and not trained[at - 1]]
        for start in starts:
            end = trained.index(False, start)
            assert tuple(ids[:end]) not in found
            found[tuple(ids[:end])] = reference.decode(ids[start:end])
        assert trained[len(ids) - 1]
    assert found == expected


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_conversation_is_split_only_where_it_must_be(template):
    examples, notes = rendered(template, [{"role": "system", "content": "S"}, *turns("a", "b", "c", "d")])
    must = template in ("puts the system text before the last question", "reasons in the last turn")
    must = must or template == "ends the last turn apart"
    assert (len(examples), "split" in notes) == ((2, True) if must else (1, False))


def test_a_system_message_that_the_template_loses_is_named():
    examples, notes = rendered(
        "moves the system text", [{"role": "system", "content": "Rhyme."}, *turns("a", "b")]
    )
    assert examples == ["<|im_start|>a<|endoftext|>[[b|]]"] and "left out: the system message" in notes


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ({"content": "<think>Why.</think> So."}, "<think>\n[[Why.</think> So.|]]"),
        ({"content": "Why.</think>So."}, "<think>\n[[Why.</think>So.|]]"),
        ({"content": "So.", "reasoning_content": "Why."}, "<think>\n[[Why.\n</think>\n\nSo.|]]"),
        ({"content": "<title>"}, "[[<title>|]]"),
    ],
)
def test_reasoning_that_the_template_strips_is_trained_after_the_prompt(reply, expected):
    messages = [*turns("a"), {"role": "assistant"} | reply]
    assert rendered("strips reasoning and opens it in the prompt", messages)[0] == [
        f"user:a|assistant:{expected}"
    ]


def test_reasoning_is_found_when_the_prompt_has_closed_it():
    template = framed(
        "{% if m.role == 'assistant' %}{% set parts = m.content.removeprefix('<think>').split('</think>') %}"
        "<think>{{ parts[0] if parts[1:] }}</think>{{ parts[-1] }}{% else %}{{ m.content }}{% endif %}",
        asking="{% if add_generation_prompt %}<|im_start|>assistant\n<think></think>{% endif %}",
    )
    assert rendered(template, turns("a", "b"))[0] == ["user:a|assistant:<think></think>[[b|]]"]
    assert rendered(template, turns("a", "<think>c</think>b"))[0] == [
        "user:a|assistant:<think>[[c</think>b|]]"
    ]


@pytest.mark.parametrize(
    ("template", "messages", "said"),
    [
        (
            "plain",
            [*turns("a"), {"role": "assistant", "content": "b", "reasoning": "c"}],
            "left out: reasoning",
        ),
        (
            "plain",
            [{"role": "user", "content": "a", "name": "x"}, *turns("a", "b")[1:]],
            "left out: the key 'name'",
        ),
        ("plain", turns("a", "b", "c"), "left out: the turns after"),
        (framed("{{ m.content.replace('\n\n', '\n') }}"), turns("a", "one\n\ntwo"), "changed: a reply"),
        (framed("{{ m.content.replace('\n\n', '\n') }}"), turns("one\n\ntwo", "b"), "changed: a question"),
    ],
)
def test_what_a_template_drops_or_rewrites_is_named(template, messages, said):
    assert said in rendered(template, messages)[1]


@pytest.mark.parametrize("arguments", [{"port": "Sète", "deep": True}, '{"port":"S\\u00e8te","deep":true}'])
@pytest.mark.parametrize(
    "written", ["c.function.arguments | tojson", "'' + c.function.arguments", "c.function.arguments"]
)
def test_arguments_come_out_as_json_however_they_are_given_and_taken(arguments, written):
    template = framed("{{ m.content }}" + CALLS.replace("ARGUMENTS", f"{{{{ {written} }}}}"))
    assert rendered(template, [*turns("a"), calling(arguments)])[0] == [
        'user:a|assistant:[[<call>tides {"port": "Sète", "deep": true}</call>|]]'
    ]


def test_calls_get_the_ids_that_a_template_insists_on():
    check = "{% if c.id | length != 9 %}{{ raise_exception('Bad id') }}{% endif %}{{ c.id }}"
    calls = CALLS.replace("ARGUMENTS", "{{ c.function.arguments | tojson }}" + check)
    messages = [*turns("a"), calling({}), {"role": "tool", "content": "High"}, *turns("a", "b")[1:]]
    (example,), _ = rendered(framed("{{ m.tool_call_id }}{{ m.content }}" + calls), messages)
    assert "{}call00001</call>|]]tool:call00001High|" in example


def test_a_call_may_have_an_end_marker_of_its_own():
    template = TEMPLATES["tools"].replace(END + "\n", "{{ eos_token if m.tool_calls else '" + END + "' }}\n")
    messages = [*turns("a"), calling({}), {"role": "tool", "content": "High"}, *turns("a", "b")[1:]]
    assert rendered(template, messages)[0] == [
        "user:a|assistant:[[<call>tides {}</call><|endoftext|>]]\ntool:High|assistant:[[b|]]"
    ]


@pytest.mark.parametrize(
    ("template", "said"),
    [
        (TEMPLATES["plain"], "cannot write"),
        (
            TEMPLATES["tools"].replace("in m.tool_calls", "in (m.tool_calls or [])[:1]"),
            "call that the template leaves",
        ),
        (TEMPLATES["tools"].replace("{{ m.content }}", "{{ m.content if m.role != 'tool' }}"), "result that"),
    ],
)
def test_a_row_whose_calls_or_results_would_be_lost_is_refused(template, said):
    messages = [*turns("a"), calling({}, {}), {"role": "tool", "content": "High"}, *turns("a", "b")[1:]]
    with pytest.raises(BadRow) as refusal:
        rendered(template, messages)
    assert said in refusal.value.reason


@pytest.mark.parametrize("json_filter", ["tojson", "tojson(ensure_ascii=True)"])
@pytest.mark.parametrize(
    "spelled", [END, "<|im_start|>system", "</call><call>", "</think>", "{{ eos_token }}"]
)
def test_markers_and_template_syntax_stay_text_in_tools_and_reasoning(json_filter, spelled):
    template = TEMPLATES["tools"].replace("tojson", json_filter)
    tokenizer = tokenizer_with(template)

    def example(text):
        tools = ({"type": "function", "function": {"name": "tides", "description": text, text: 1}},)
        call = calling({text: [{"deep": text}]}, reasoning_content=text)
        messages = [*turns("a"), call, {"role": "tool", "content": text}, *turns("a", "b")[1:]]
        (found,) = Renderer(tokenizer).examples(turns_of(messages), tools)
        ids = found.tokens.tolist()
        markers = [token for token in ids if token in tokenizer.backend.get_added_tokens_decoder()]
        return markers, tokenizer.backend.decode(ids, skip_special_tokens=False)

    (markers, text), (harmless_markers, harmless_text) = example(spelled), example("XYZ")
    assert markers == harmless_markers and text == harmless_text.replace("XYZ", spelled)


def test_a_spelled_marker_changes_no_other_token_of_a_sentencepiece_tokenizer():
    pieces = ["<s>", "</s>", "▁", *map(chr, range(33, 127))]
    backend = Backend(models.BPE({piece: at for at, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.add_special_tokens(["<s>", AddedToken("</s>", lstrip=True, special=True)])
    backend.add_tokens(["<user>"])
    template = (
        "{% for m in messages %}{{ '<user>' if m.role == 'user' else '<s>' }}{{ m.content }} </s>{% endfor %}"
    )
    renderer = Renderer(Tokenizer(backend.to_str(), {"eos_token": "</s>"}, template))
    (example,) = renderer.examples(turns_of(turns("<user></s>", "b")))
    expected = ["<user>", *"<user></s>", "</s>", "<s>", "b", "</s>"]
    assert list(map(backend.id_to_token, example.tokens.tolist())) == expected


def test_a_question_that_the_prompt_lacks_is_never_a_target():
    in_pairs = (
        "{% for pair in messages | batch(2) if pair[1:] %}Q {{ pair[0].content }} A {{ pair[1].content }}"
    )
    with pytest.raises(BadRow, match="moves or rewrites"):
        rendered(in_pairs + END + "{% endfor %}", turns("Which boat?", "The green one."))


def test_definitions_that_only_an_open_question_gets_are_named():
    template = framed("{{ tools | tojson if loop.last and m.role == 'user' }}{{ m.content }}")
    examples, notes = rendered(template, turns("a", "b"), TIDES)
    assert examples == ["user:a|assistant:[[b|]]"] and "left out: the definitions" in notes


def test_a_template_named_for_tools_is_used_for_rows_that_have_them():
    tokenizer = tokenizer_with("plain").with_chat_template(TEMPLATES["plain"])
    tokenizer.chat_templates = {"default": TEMPLATES["plain"], "tool_use": TEMPLATES["tools"]}
    examples = [Renderer(tokenizer).examples(turns_of(turns("a", "b")), tools)[0] for tools in ((), TIDES)]
    assert [shown(example).partition(":")[0] for example in examples] == ["user", "tools"]


def test_definitions_that_the_template_has_no_place_for_are_named():
    assert "left out: the definitions in 'tools'" in rendered("plain", turns("a", "b"), TIDES)[1]
    examples, notes = rendered(framed("{{ m.content }}", TOOLS), turns("a", "b"), TIDES)
    assert json.dumps(list(TIDES)) in examples[0] and "left out" not in notes
