"""What the server refuses, and that it goes on afterwards."""

import json
import re
import socket
import threading

import openai
import pytest
from models import reference_model
from runs import finish, snug_main, start, wait_for
from serving import fetch, serving
from support import snug

from snuglm.infer.generator import Generator
from snuglm.server.run import exposure

KEY = {"Authorization": "Bearer sesame"}
JSON = {"Content-Type": "application/json"}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    reference_model(folder)
    return folder


@pytest.fixture(scope="module")
def served(model):
    with serving(model, api_key="sesame", max_body=20_000, max_queue=4) as running:
        yield running


@pytest.mark.parametrize(
    ("options", "status", "param"),
    [
        ({"response_format": {"type": "json_object"}}, 400, "response_format"),
        ({"tool_choice": "required"}, 400, "tool_choice"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, 400, "tools"),
        ({"reasoning_effort": "low"}, 400, "reasoning_effort"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, 400, "messages"),
        ({"messages": [{"role": "wizard", "content": "a"}]}, 400, "messages"),
        ({"messages": []}, 400, "messages"),
        ({"temperature": -1}, 400, "temperature"),
        ({"logit_bias": {"99999": 1}}, 400, "logit_bias"),
        ({"n": 5}, 400, "n"),
        ({"max_tokens": 500}, 400, "messages"),
        ({"text": "word " * 200}, 400, "messages"),
        ({"text": "word " * 5000}, 413, None),
        ({"model": "other"}, 404, "model"),
    ],
)
def test_what_cannot_be_honoured_is_refused(served, options, status, param):
    with pytest.raises(openai.APIStatusError) as refusal:
        served.chat(**options)
    assert (refusal.value.status_code, refusal.value.param) == (status, param)
    assert refusal.value.type == "invalid_request_error" and served.chat().choices


@pytest.mark.parametrize("body", [b"{", b"[]", b"\xff", b'{"prompt": [-1]}', b'{"prompt": ["a", 1]}', b"{}"])
def test_a_bad_body_gets_an_error_body(served, body):
    status, answer = served.raw("/v1/completions", body, **KEY, **JSON)
    assert status == 400 and set(answer["error"]) == {"message", "type", "param", "code"}


def test_a_body_of_no_stated_length_is_limited_too(served):
    assert served.raw("/v1/completions", iter([b" " * 15_000] * 2), **KEY, **JSON)[0] == 413


def test_only_health_needs_no_key(served):
    with pytest.raises(openai.AuthenticationError):
        served.client_with("wrong").models.list()
    assert served.raw("/v1/completions", b'{"prompt": "a"}')[0] == 401
    assert served.raw("/health")[0] == 200 and served.raw("/v1/embeddings", b"{}", **KEY)[0] == 404


def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place(served, monkeypatch):
    gate, step = threading.Event(), Generator.step
    monkeypatch.setattr(Generator, "step", lambda self: step(self) if gate.wait(0.01) else [])
    stream = served.chat(n=4, stream=True)
    with pytest.raises(openai.RateLimitError):
        served.chat()
    stream.close()
    wait_for(lambda: not served.server.worker.generator.queue and not served.server.worker.taken)
    gate.set()
    assert len(served.chat(n=4).choices) == 4


def test_a_failed_pass_fails_its_requests_and_no_later_ones(served, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(openai.InternalServerError, match="ZeroDivisionError"):
        patch.setattr(Generator, "step", lambda self: 1 / 0)
        served.chat()
    assert served.chat().choices


def test_an_open_address_without_a_key_is_warned_of():
    assert [notice.warning for notice in exposure("0.0.0.0", "")] == [True]
    assert not exposure("0.0.0.0", "key") + exposure("127.0.0.1", "") + exposure("::1", "")


def test_a_taken_port_and_an_empty_key_are_named(model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Give another --port" in snug("serve", model, "--port", taken.getsockname()[1]).err
    assert "--api-key is empty" in snug("serve", model, "--api-key", "").err


def test_the_command_listens_on_loopback_until_a_signal(model, tmp_path):
    log = tmp_path / "log"
    process = start(snug_main, ["serve", model, "--port", 0], log)
    try:
        wait_for(lambda: log.exists() and "until Ctrl-C" in " ".join(log.read_text().split()))
        port = int(re.search(r"http://127\.0\.0\.1:(\d+)/v1", log.read_text())[1])
        status, answer = fetch(port, "/v1/completions", json.dumps({"prompt": "A"}), **JSON)
        assert status == 200 and answer["usage"]["completion_tokens"]
        for page, expected in (("https://example.com", 403), ("null", 403), ("http://localhost:3000", 200)):
            assert fetch(port, "/v1/completions", b'{"prompt": "A"}', Origin=page)[0] == expected
    finally:
        process.terminate()
    finish(process)
    assert "Traceback" not in log.read_text()
