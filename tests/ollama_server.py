"""The real Ollama, from PATH or from .tools/ollama/bin, on a loopback port and in a folder of its own."""

import contextlib
import http.client
import json
import os
import shutil
import socket
import subprocess
import time

from llama_cpp import TOOLS

OLLAMA = shutil.which(
    "ollama", path=f"{os.environ.get('PATH', '')}{os.pathsep}{TOOLS.parents[1] / 'ollama/bin'}"
)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def post(port, path, request):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=300)) as connection:
        connection.request("POST", path, json.dumps(request))
        return json.load(connection.getresponse())


@contextlib.contextmanager
def running_ollama(folder):
    """Gives a function that runs a command, and one that chats with the model named `m`."""
    port = free_port()
    own = {"HOME": str(folder), "OLLAMA_MODELS": str(folder / "store"), "OLLAMA_NO_CLOUD": "1"}
    environment = os.environ | own | {"OLLAMA_HOST": f"127.0.0.1:{port}"}

    def command(*arguments):
        return subprocess.run([OLLAMA, *arguments], env=environment, capture_output=True, timeout=300)

    def chat(request):
        return post(port, "/api/chat", request | {"model": "m", "stream": False})

    with (
        (folder / "ollama.log").open("w") as log,
        subprocess.Popen([OLLAMA, "serve"], env=environment, stdout=log, stderr=log) as server,
    ):
        try:
            while server.poll() is None and b"could not connect" in command("--version").stdout:
                time.sleep(0.1)
            yield command, chat
        finally:
            server.terminate()
