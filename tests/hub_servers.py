"""An S3 server and a Hugging Face stand-in on loopback.

Each context manager yields the environment variables that point a child process at it:

    with s3_server() as env:
        subprocess.run([..., "--hub", f"s3://{BUCKET}/run"], env=os.environ | env)

`use_here` does the same for the test's own process.
"""

import base64
import contextlib
import hashlib
import json
import logging
import os
import re
import tempfile
import threading
import urllib.request
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

BUCKET = "snug-test"
WRITE_TOKEN = "hf_dummyWriteTokenForLoopbackOnly"
READ_TOKEN = "hf_dummyReadTokenForLoopbackOnly"
SIGNATURE = "dummy-signature-of-an-upload-url"
NO_PROXY = {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}


def use_here(monkeypatch, env):
    """Point this process at a server until the test ends."""
    if "HF_ENDPOINT" in env:
        # The client reads these once, at import, which therefore comes before the environment changes.
        from huggingface_hub import constants

        monkeypatch.setattr(constants, "ENDPOINT", env["HF_ENDPOINT"])
        template = env["HF_ENDPOINT"] + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        for name in ("HF_HOME", "HF_HUB_CACHE", "HF_TOKEN_PATH"):
            monkeypatch.setattr(constants, name, env[name])
        for name in ("HF_HUB_DISABLE_XET", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_OFFLINE"):
            monkeypatch.setattr(constants, name, env[name] == "1")
    for name, value in env.items():
        monkeypatch.setenv(name, value)


@contextlib.contextmanager
def _serving(server):
    thread = threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True)
    thread.start()
    try:
        yield f"http://127.0.0.1:{server.server_address[1]}"
    finally:
        server.shutdown()
        server.server_close()
        thread.join()


@contextlib.contextmanager
def s3_server():
    """moto's S3 server, with an empty bucket named BUCKET."""
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    with _serving(make_server("127.0.0.1", 0, create_backend_app("s3"), threaded=True)) as url:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        direct.open(urllib.request.Request(f"{url}/{BUCKET}", method="PUT")).close()
        try:
            yield NO_PROXY | {
                "AWS_ENDPOINT_URL": url,
                "AWS_ENDPOINT_URL_S3": url,
                "AWS_ACCESS_KEY_ID": "dummy-access-key",
                "AWS_SECRET_ACCESS_KEY": "dummy-secret-key",
                "AWS_SESSION_TOKEN": "dummy-session-token",
                "AWS_DEFAULT_REGION": "us-east-1",
                "AWS_EC2_METADATA_DISABLED": "true",
                "AWS_CONFIG_FILE": os.devnull,
                "BOTO_CONFIG": os.devnull,
                "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            }
        finally:
            from moto.s3.models import s3_backends

            for account in s3_backends.values():  # moto keeps its buckets in the process, not the server.
                for backend in account.values():
                    backend.reset()


@dataclass
class Repository:
    private: bool = True
    # Each commit maps a path to its bytes, or to the checksum of a large file.
    commits: list = field(default_factory=lambda: [{".gitattributes": b"*.bin filter=lfs\n"}])
    large: dict = field(default_factory=dict)  # Checksum to bytes. This is what uses quota.
    first_names: dict = field(default_factory=dict)

    @property
    def head(self):
        return f"{len(self.commits):040x}"

    def tree(self, revision="main"):
        return self.commits[-1 if revision == "main" else int(revision, 16) - 1]

    def content(self, item):
        return item if isinstance(item, bytes) else self.large[item]

    @property
    def files(self):
        return {path: self.content(item) for path, item in self.tree().items()}


@dataclass
class Fault:
    status: int
    times: float
    on: str
    landed: bool
    headers: dict


class HuggingFace(dict):
    """The environment variables, with the stand-in's state and controls as attributes."""

    def __init__(self):
        self.repositories = {}
        self.requests = []  # "METHOD /path"
        self.faults = []
        self.lock = threading.Lock()

    def fail(self, status, times=1, on="", landed=False, headers=None):
        """Answer the next requests whose "METHOD /path" holds `on` with an error.

        With `landed` the request takes effect all the same. `faults.clear()` ends an outage.
        """
        self.faults.append(Fault(status, times, on, landed, headers or {}))


@contextlib.contextmanager
def huggingface_server():
    """As much of the Hub's HTTP API as commits, listings and downloads use, with LFS and without Xet."""
    state = HuggingFace()
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.state = state
    with _serving(server) as url, tempfile.TemporaryDirectory() as home:
        state.update(
            NO_PROXY,
            HF_ENDPOINT=url,
            HF_TOKEN=WRITE_TOKEN,
            HF_HOME=home,
            HF_HUB_CACHE=os.path.join(home, "hub"),
            HF_TOKEN_PATH=os.path.join(home, "token"),
            HF_HUB_DISABLE_XET="1",
            HF_HUB_DISABLE_TELEMETRY="1",
            HF_HUB_OFFLINE="0",
        )
        yield state


class _Refusal(Exception):
    def __init__(self, status, message, code=None, headers=None):
        headers = {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {}) | (headers or {})
        self.reply = status, {"error": message}, headers


def _oid(item):
    return item if isinstance(item, str) else hashlib.sha1(b"blob %d\0" % len(item) + item).hexdigest()


NAME = r"([\w.-]+/[\w.-]+)"
ROUTES = {  # Pattern: (method of _Handler, whether it needs write access to the repository).
    rf"GET /api/models/{NAME}(?:/revision/\w+)?": ("info", False),
    rf"GET /api/models/{NAME}/tree/(\w+)/?(.*)": ("tree", False),
    rf"GET /api/models/{NAME}/lfs-files": ("large_files", False),
    rf"(?:GET|HEAD) /{NAME}/resolve/(\w+)/(.+)": ("resolve", False),
    rf"POST /api/models/{NAME}/preupload/main": ("preupload", True),
    rf"POST /api/models/{NAME}/commit/main": ("commit", True),
    rf"POST /api/models/{NAME}/lfs-files/batch": ("purge", True),
    rf"POST /{NAME}\.git/info/lfs/objects/batch": ("batch", True),
}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        """Requests are recorded in the state instead."""

    def do_GET(self):
        self.state, self.url = self.server.state, self.server.state["HF_ENDPOINT"]
        length = int(self.headers.get("Content-Length", 0))
        self.body = self.rfile.read(length)
        if len(self.body) < length:  # The client was killed.
            return
        request = f"{self.command} {unquote(urlsplit(self.path).path)}"
        with self.state.lock:
            self.state.requests.append(request)
            fault = next((f for f in self.state.faults if f.times > 0 and f.on in request), None)
            try:
                if fault:
                    fault.times -= 1
                    if fault.landed:
                        self.route(request)
                    raise _Refusal(fault.status, "Failing on demand", headers=fault.headers)
                status, body, headers = self.route(request)
            except _Refusal as refusal:
                status, body, headers = refusal.reply
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": str(len(body))}).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

    do_HEAD = do_POST = do_PUT = do_GET

    def route(self, request):
        if upload := re.fullmatch(rf"PUT /upload/{NAME}/(\w+)", request):
            if hashlib.sha256(self.body).hexdigest() != upload[2]:
                raise _Refusal(400, "The content does not match its checksum")
            self.state.repositories[upload[1]].large[upload[2]] = self.body
            return 200, b"", {}
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if token not in (WRITE_TOKEN, READ_TOKEN):
            raise _Refusal(401, "Invalid credentials in Authorization header" if token else "Log in")
        if request == "POST /api/validate-yaml":
            return 200, {"errors": [], "warnings": []}, {}
        if request == "POST /api/repos/create":
            return self.create(token)
        for pattern, (method, writes) in ROUTES.items():
            if match := re.fullmatch(pattern, request):
                self.name, *arguments = match.groups()
                if self.name not in self.state.repositories:
                    raise _Refusal(404, "Repository not found", "RepoNotFound")
                if writes and token != WRITE_TOKEN:
                    raise _Refusal(403, "You must use a write token")
                self.repository = self.state.repositories[self.name]
                reply = getattr(self, method)(*arguments)
                return reply if isinstance(reply, tuple) else (200, reply, {})
        raise _Refusal(404, "No such route")

    def create(self, token):
        if token != WRITE_TOKEN:
            raise _Refusal(403, "You don't have the rights to create a model")
        asked = json.loads(self.body)
        name = f"{asked['organization']}/{asked['name']}"
        status = 409 if name in self.state.repositories else 200
        private = asked.get("private") is True or asked.get("visibility") == "private"
        self.state.repositories.setdefault(name, Repository(private))
        return status, {"url": f"{self.url}/{name}"}, {}

    def info(self):
        siblings = [{"rfilename": path} for path in self.repository.tree()]
        return {"id": self.name, "sha": self.repository.head, "private": self.repository.private} | {
            "siblings": siblings
        }

    def tree(self, revision, folder):
        prefix, entries = f"{folder}/" if folder else "", {}
        for path, item in self.repository.tree(revision).items():
            if not path.startswith(prefix):
                continue
            child, nested, _ = path.removeprefix(prefix).partition("/")
            if nested and "recursive=true" not in self.path.lower():
                entries[child] = {"type": "directory", "path": prefix + child, "oid": "0" * 40}
                continue
            size = len(self.repository.content(item))
            entries[path] = {"type": "file", "path": path, "size": size, "oid": _oid(item)[:40]}
            if isinstance(item, str):
                entries[path]["lfs"] = {"oid": item, "size": size, "pointerSize": 130}
        if folder and not entries:
            raise _Refusal(404, "Entry not found", "EntryNotFound")
        return list(entries.values())

    def resolve(self, revision, path):
        headers = {"X-Repo-Commit": self.repository.head if revision == "main" else revision}
        item = self.repository.tree(revision).get(path)
        if item is None:
            raise _Refusal(404, "Entry not found", "EntryNotFound", headers)
        return 200, self.repository.content(item), headers | {"ETag": f'"{_oid(item)}"'}

    def preupload(self):
        files = []
        for file in json.loads(self.body)["files"]:
            path, item = file["path"], self.repository.tree().get(file["path"])
            mode = "lfs" if path.endswith((".bin", ".safetensors", ".gguf")) else "regular"
            oid = None if item is None else _oid(item)
            files.append({"path": path, "uploadMode": mode, "shouldIgnore": False, "oid": oid})
        return {"files": files}

    def batch(self):
        objects = json.loads(self.body)["objects"]
        for item in objects:
            if item["oid"] not in self.repository.large:
                href = f"{self.url}/upload/{self.name}/{item['oid']}?X-Amz-Signature={SIGNATURE}"
                item["actions"] = {"upload": {"href": href}}
        return {"transfer": "basic", "objects": objects}

    def commit(self):
        tree = dict(self.repository.tree())
        for line in map(json.loads, self.body.splitlines()):
            key, value = line["key"], line["value"]
            if key == "header":
                if value.get("parentCommit", self.repository.head) != self.repository.head:
                    raise _Refusal(412, "A commit has happened since")
            elif key == "file":
                tree[value["path"]] = base64.b64decode(value["content"])
            elif key == "lfsFile":
                if value["oid"] not in self.repository.large:
                    raise _Refusal(400, "An LFS pointer points to a file that does not exist")
                tree[value["path"]] = value["oid"]
                self.repository.first_names.setdefault(value["oid"], value["path"])
            elif tree.pop(value["path"], None) is None:
                raise _Refusal(404, "A file with this name doesn't exist", "EntryNotFound")
        self.repository.commits.append(tree)
        head = self.repository.head
        return {"commitOid": head, "commitUrl": f"{self.url}/{self.name}/commit/{head}"}

    def large_files(self):
        common = {"oid": "0" * 40, "pushedAt": "2025-01-01T00:00:00.000Z"}
        return [
            common | {"fileOid": oid, "filename": path, "size": len(self.repository.large[oid])}
            for oid, path in self.repository.first_names.items()
        ]

    def purge(self):
        for oid in json.loads(self.body)["deletions"]["sha"]:
            del self.repository.large[oid], self.repository.first_names[oid]
        return {}
