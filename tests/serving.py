"""A server in this process, on a loopback port of its own."""

import contextlib
import http.client
import json
import threading

import openai

from snuglm.config.serving import ServeJob
from snuglm.config.settings import build
from snuglm.core.events import silent
from snuglm.infer.sampler import Sampler
from snuglm.server.run import Server, listen


class Running:
    def __init__(self, server, port):
        self.server, self.port = server, port
        self.client = self.client_with(server.key or "none")

    def client_with(self, key):
        direct = openai.DefaultHttpxClient(trust_env=False)
        url = f"http://127.0.0.1:{self.port}/v1"
        return openai.OpenAI(base_url=url, api_key=key, max_retries=0, http_client=direct)

    def chat(self, text="Who sells bread?", **options):
        options = {"messages": [{"role": "user", "content": text}], "max_tokens": 8} | options
        return self.client.chat.completions.create(**{"model": "m"} | options)

    def complete(self, prompt, **options):
        return self.client.completions.create(model="m", prompt=prompt, **options)

    def raw(self, path, body=None, **headers):
        return fetch(self.port, path, body, **headers)


def fetch(port, path, body=None, **headers):
    """The status and the JSON."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("GET" if body is None else "POST", path, body, headers)
        response = connection.getresponse()
        return response.status, json.load(response)


@contextlib.contextmanager
def serving(model, **flags):
    job = build(ServeJob, {"model": model, "name": "m", "device": "cpu", "dtype": "fp32"} | flags)
    with listen("127.0.0.1", 0) as listener:
        port, server = listener.getsockname()[1], Server(job, listener, silent)
        thread = threading.Thread(target=server.run)
        thread.start()
        try:
            yield Running(server, port)
        finally:
            server.stop()
            thread.join()


def dictate(monkeypatch, tokenizer, text):
    """The next reply is this text, whatever the model would say."""
    tokens = iter(tokenizer.backend.encode(text, add_special_tokens=False).ids)
    monkeypatch.setattr(Sampler, "draw", lambda *_: next(tokens))
