"""Every size that a user or a model's files can set is refused at once beyond its limit."""

import json

import pytest
from models import edit_json, reference_model
from runs import command
from support import snug

from snuglm.cli.main import _command, all_commands
from snuglm.config.settings import settings_of
from snuglm.core.errors import UserError
from snuglm.data.chat.conversations import Message
from snuglm.data.chat.template import QUESTION, Template


@pytest.mark.parametrize("name", all_commands())
def test_every_number_has_a_limit(name):
    numbers = [each for each in settings_of(_command(name)[1].Settings) if each.kind in (int, float)]
    for setting in numbers:
        with pytest.raises(UserError, match="must be at most"):
            setting.convert(10**40 if setting.kind is int else 1e308)


@pytest.mark.parametrize("flags", ["--batch-size 1000000000", "--stop-after 1e308", "--mlp 1000000000"])
def test_a_vast_flag_is_refused_with_its_limit(prose_data, tmp_path, flags):
    found = snug(*command(prose_data, tmp_path, *flags.split()))
    assert found.code == 2 and f"{flags.split()[0]} must be at most" in found.err


@pytest.mark.parametrize(
    "changes",
    [
        {"num_hidden_layers": 10**9},
        {"model_type": "gpt2", "n_layer": 10**9},
        {"model_type": "qwen3_moe", "num_experts": 10**9},
        {"text_config": {"num_hidden_layers": 10**9}},
        {"head_dim": 10**12},
        {"nested": json.loads("[" * 100 + "]" * 100)},
    ],
)
def test_a_vast_model_is_refused_with_its_limit(tmp_path, changes):
    reference_model(tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    found = snug("info", tmp_path)
    assert found.code == 2 and "config.json" in found.err and "the limit" in found.err


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% set n = 'x' * 99999 %}{% for a in n %}{% for b in n %}{% endfor %}{% endfor %}",
        "{% macro m(n) %}{% if n %}{{ m(n - 1) }}{{ m(n - 1) }}{% endif %}{% endmacro %}{{ m(40) }}",
        "{% set ns = namespace(s='ab') %}{% for a in range(60) %}{% set ns.s = ns.s ~ ns.s %}{% endfor %}",
        "{% set ns = namespace(n=9) %}{% for a in range(60) %}{% set ns.n = ns.n * ns.n %}{% endfor %}",
        "{% set n = namespace(s='ab') %}{% for a in range(60) %}{% set n.s %}{{ n.s }}{{ n.s }}{% endset %}"
        "{% endfor %}",
        "{{ '{:99999999999}'.format('x') }}",
        "{{ 'x' * 10**11 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'x' | center(99999999999) }}",
        "{{ 'x'.ljust(99999999999) }}",
        "{{ '%99999999999s' % 'x' }}",
        "{{ range(99999) | join('x' * 999999) }}",
    ],
)
def test_a_template_that_would_never_end_is_refused_with_its_limit(source):
    with pytest.raises(UserError, match="which is the limit"):
        Template(source, {}).text([QUESTION])


def test_ordinary_formatting_is_within_the_limits():
    source = """{{ 'Name: {}'.format('x') }} {{ '{"name": "%s", "arguments": {}}' % 'f' }} """
    source += "{{ '%5.1f' | format(2) }}"
    assert Template(source, {}).text([QUESTION]) == 'Name: x {"name": "f", "arguments": {}}   2.0'


def test_a_long_conversation_is_within_the_limits():
    looks_back = "{% for m in messages %}{% for other in messages %}{% endfor %}{{ m.content }}{% endfor %}"
    assert len(Template(looks_back, {}).text([Message("user", "x" * 10**4)] * 1500)) == 15 * 10**6
