"""Whatever way a template writes calls, they are read back."""

import pytest
from chat_support import END, TOOLS, framed, tokenizer_with
from hypothesis import given, settings
from hypothesis import strategies as st

from snuglm.data.chat.call_format import call_format
from snuglm.data.chat.conversations import Message, ToolCall
from snuglm.data.chat.renderer import Renderer, stop_ids

NAME, ARGUMENTS = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
PAIRS = "{% for k, v in c.function.arguments | items %}BODY{% endfor %}"
CALLS = {
    "an object": f'<call>\n{{"name": "{NAME}", "arguments": {ARGUMENTS}}}\n</call>',
    "a bare object": f'{{"name": "{NAME}", "parameters": {ARGUMENTS}}}',
    "a name": f"[TOOL_CALLS]{NAME}[ARGS]{ARGUMENTS}",
    "tags": f"<call>\n<function={NAME}>\n"
    + PAIRS.replace("BODY", "<parameter={{ k }}>\n{{ v if v is string else v | tojson }}\n</parameter>\n")
    + "</function>\n</call>",
    "Python": f"<call>{NAME}("
    + PAIRS.replace("BODY", "{{ k }}={{ v | tojson }}{{ '' if loop.last else ', ' }}")
    + ")</call>",
}
SCHEMA = {"properties": {"city": {"type": "string"}, "days": {"type": "array"}}}
OFFERED = ({"type": "function", "function": {"name": "weather", "parameters": SCHEMA}},)


def learned(way):
    body = "{{ m.content }}{% for c in m.tool_calls %}" + CALLS[way] + "{% endfor %}"
    renderer = Renderer(tokenizer_with(framed(body, TOOLS)))
    return renderer, call_format(renderer, stop_ids(renderer.tokenizer))


@pytest.mark.parametrize("way", CALLS)
def test_written_calls_are_read_back(way):
    renderer, found = learned(way)

    @settings(max_examples=25, derandomize=True, deadline=None)
    @given(
        st.lists(
            st.tuples(st.text("aé1 ,)}\"'=", min_size=1), st.lists(st.integers())), min_size=1, max_size=2
        )
    )
    def check(values):
        calls = [ToolCall("weather", {"city": city, "days": days}) for city, days in values]
        text = renderer.for_tools.text(
            [Message("user", "?"), Message("assistant", "", calls=tuple(calls))], ()
        )
        assert found.read(text.split("assistant\n")[1].split(END)[0], OFFERED) == ("", calls)

    check()


@pytest.mark.parametrize(
    "text",
    [
        'Use {"name": "weather", "arguments": {}} for that.',
        '<call>\n{"name": "unknown", "arguments": {}}\n</call>',
        '<call>\n{"name": "weather", "arguments": {"city": ',
        '<call>\n{"name": "weather", "arguments": [1]}\n</call>',
    ],
)
def test_what_is_no_sound_call_stays_text(text):
    for way in ("an object", "a bare object"):
        assert learned(way)[1].read(text, OFFERED) == (text, [])


def test_a_template_without_calls_has_no_format():
    renderer = Renderer(tokenizer_with("plain"))
    assert call_format(renderer, stop_ids(renderer.tokenizer)) is None
