"""The Modelfile, judged by a real Ollama server that the test starts on loopback."""

import pytest
from gguf_models import GEMMA, MISTRAL
from models import reference_model, small_tokenizer
from ollama_server import OLLAMA, running_ollama
from support import snug

from snuglm.data.chat.renderer import CHATML, Renderer
from snuglm.data.chat.turns import turns_of

DEFAULT_SYSTEM = '''{% if messages[0].role != 'system' %}{{ 'Say """{{ hi }}"""<|im_end|>' }}{% endif %}'''
pytestmark = pytest.mark.skipif(OLLAMA is None, reason="ollama is neither on PATH nor in .tools/ollama/bin")


@pytest.fixture
def ollama(tmp_path):
    with running_ollama(tmp_path) as server:
        yield server


def test_the_template_and_the_stop_token_travel_with_the_model(tmp_path, ollama):
    command, chat = ollama
    tokenizer = small_tokenizer().with_chat_template(DEFAULT_SYSTEM + CHATML)
    reference_model(tmp_path / "model", tokenizer=tokenizer)
    result = snug("export", tmp_path / "model", "--out", tmp_path / "my model.gguf", "--json").json
    created = command("create", "m", "-f", result["modelfile"])
    assert created.returncode == 0, created.stderr
    assert b"<|im_end|>" in command("show", "m", "--parameters").stdout
    turns = [{"role": role, "content": f"{role} 🎉"} for role in ("system", "user", "assistant", "user")]
    for messages in (turns, turns[1:], turns[:2]):
        seen = chat({"messages": messages, "_debug_render_only": True})["_debug_info"]["rendered_template"]
        assert seen == Renderer(tokenizer).text(turns_of(messages), prompt=True)
    answered = chat({"messages": turns[:2], "options": {"num_predict": 1}})
    assert answered["prompt_eval_count"] == len(Renderer(tokenizer).prompt(turns_of(turns[:2])))


def test_system_text_goes_where_mistral_and_gemma_2_want_it(tmp_path, ollama):
    command, chat = ollama
    turns = [{"role": role, "content": role[0]} for role in ("system", "user", "assistant", "user")]
    gemma = "<start_of_turn>user\ns\n\nu<|im_end|>\n<start_of_turn>model\na<|im_end|>\n<start_of_turn>user\nu"
    for name, template, wanted in (
        ("mistral", MISTRAL, "[INST]u[/INST]a<|endoftext|>[INST]s\n\nu[/INST]"),
        ("gemma", GEMMA.replace("<end_of_turn>", "<|im_end|>"), f"{gemma}<|im_end|>\n<start_of_turn>model\n"),
    ):
        tokenizer = small_tokenizer().with_chat_template(template.replace("{{ bos_token }}", ""))
        reference_model(tmp_path / name, tokenizer=tokenizer)
        result = snug("export", tmp_path / name, "--out", tmp_path / f"{name}.gguf", "--json").json
        assert command("create", "m", "-f", result["modelfile"]).returncode == 0
        assert (
            chat({"messages": turns, "_debug_render_only": True})["_debug_info"]["rendered_template"]
            == wanted
        )
