"""The Modelfile, judged by a real Ollama server that the test starts on loopback."""

import http.client
import json
import os
import shutil
import socket
import subprocess
import time

import pytest
from llama_cpp import TOOLS
from models import reference_model, small_tokenizer
from support import snug

from snuglm.data.chat.renderer import CHATML, Renderer
from snuglm.data.chat.turns import turns_of

OLLAMA = shutil.which(
    "ollama", path=f"{os.environ.get('PATH', '')}{os.pathsep}{TOOLS.parents[1] / 'ollama/bin'}"
)
DEFAULT_SYSTEM = '''{% if messages[0].role != 'system' %}{{ 'Say """{{ hi }}"""<|im_end|>' }}{% endif %}'''
pytestmark = pytest.mark.skipif(OLLAMA is None, reason="ollama is neither on PATH nor in .tools/ollama/bin")


@pytest.fixture
def ollama(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    own = {"HOME": str(tmp_path), "OLLAMA_MODELS": str(tmp_path / "store"), "OLLAMA_NO_CLOUD": "1"}
    environment = os.environ | own | {"OLLAMA_HOST": f"127.0.0.1:{port}"}

    def command(*arguments):
        return subprocess.run([OLLAMA, *arguments], env=environment, capture_output=True, timeout=60)

    def chat(request):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
        connection.request("POST", "/api/chat", json.dumps(request | {"model": "m", "stream": False}))
        with connection.getresponse() as response:
            return json.load(response)

    with subprocess.Popen([OLLAMA, "serve"], env=environment, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None and b"could not connect" in command("--version").stdout:
                time.sleep(0.1)
            yield command, chat
        finally:
            server.terminate()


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
