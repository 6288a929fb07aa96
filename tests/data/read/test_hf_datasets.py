"""hf://datasets/... through the real client, against a stand-in on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from chat_support import load, save, turns
from reading_support import ROWS, TEXTS, as_jsonl, as_parquet, refusal, texts

from snuglm.core.errors import SnugError

FILES = {
    ".gitattributes": b"*.parquet filter=lfs\n",
    "data/test.jsonl": as_jsonl(ROWS[:1]).encode(),
    "data/train-0.parquet": as_parquet(ROWS[1:3]),
    "data/train-1.parquet": as_parquet(ROWS[3:]),
}
ROOT = "hf://datasets/ann/notes"


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        path = unquote(url.path)
        if "/ann/notes" not in path:
            self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        elif listing := re.search(r"/tree/main/?(.*)", path):
            self.reply_with_tree(listing[1], "recursive=true" in url.query.lower())
        elif "/resolve/main/" in path:
            content = FILES[path.partition("/resolve/main/")[2]]
            first, last = map(int, re.findall(r"\d+", self.headers.get("Range", f"0-{len(content)}")))
            self.reply(400 if self.server.broken else 206, content[first : last + 1])
        else:
            self.reply(200, b'{"id": "ann/notes"}')

    def reply_with_tree(self, folder, recursive):
        entries = [{"type": "directory", "path": "data", "oid": "0"}]
        for name, content in FILES.items():
            entries.append(
                {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
            )
        entries = [
            entry
            for entry in entries
            if entry["path"].rpartition("/")[0] == folder or (recursive and not folder)
        ]
        if entries:
            self.reply(200, json.dumps(entries).encode())
        else:
            self.reply(404, b"{}", {"X-Error-Code": "EntryNotFound"})

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch):
    from huggingface_hub import constants

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.broken = False
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("path", "expected"),
    [("", TEXTS), ("/data/", TEXTS), ("/data/test.jsonl", TEXTS[:1]), ("/data/train-*.parquet", TEXTS[1:])],
)
def test_a_dataset_a_folder_a_file_and_a_pattern(hub, path, expected):
    assert texts(ROOT + path) == expected


def test_wrong_addresses(hub):
    assert "hf auth login" in refusal("hf://datasets/ann/other/a.jsonl")
    assert "not found" in refusal(f"{ROOT}/data/missing.jsonl")
    assert "hf://datasets/OWNER" in refusal("hf://ann/notes")


def test_a_failed_download_stops_the_work_and_skips_nothing(hub):
    hub.broken = True
    with pytest.raises(SnugError, match=r"Could not download .*test\.jsonl"):
        texts(ROOT)


def test_conversations_are_downloaded_once(hub, monkeypatch, tmp_path):
    rows = [{"messages": turns(text, "Yes.")} for text in TEXTS]
    monkeypatch.setitem(FILES, "data/chats.parquet", as_parquet(rows))
    expected = load(save(tmp_path / "rows.jsonl", rows)).fingerprint
    assert load(f"{ROOT}/data/chats*").fingerprint == expected
    hub.broken = True
    assert load(f"{ROOT}/data/chats*").fingerprint == expected
