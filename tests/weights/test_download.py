"""Model ids, through the real client against a stand-in for the Hub on loopback."""

import hashlib
import http.server
import json
import shutil
import threading

import pytest
from foreign import with_extras, write_foreign
from huggingface_hub import constants
from models import assert_close, edit_json, logits_of, reference_model, small_tokenizer, some_ids
from support import snug

from snuglm.core.cache import cache_folder
from snuglm.infer.model import load
from snuglm.weights.locate import load_tokenizer, model_if_here, open_model


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        _, _, repository, *rest = self.path.split("/")
        folder, body = self.server.root / repository, b""
        path = folder.joinpath(*rest[2:])
        self.server.asked.append(path.name)
        if self.path.startswith("/api/models/") and self.server.lists:
            folder = self.server.root / rest[1]
            files = [{"rfilename": file.relative_to(folder).as_posix()} for file in folder.rglob("*.*")]
            status, headers, body = 200, {}, json.dumps({"id": rest[1], "siblings": files}).encode()
        elif repository == "gated":
            status, headers = 403, {"X-Error-Code": "GatedRepo"}
        elif not path.is_file():
            status, headers = 404, {"X-Error-Code": "EntryNotFound" if folder.is_dir() else "RepoNotFound"}
        else:
            body = path.read_bytes()
            status, headers = 200, {"ETag": f'"{hashlib.sha256(body).hexdigest()}"'}
        self.send_response(status)
        for name, value in (headers | {"X-Repo-Commit": "c" * 40, "Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.root, server.asked, server.lists = tmp_path, [], True
    address = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_a_sharded_model_is_fetched_once(tmp_path, hub):
    reference = reference_model(tmp_path / "source")
    snug("export", tmp_path / "source", "--out", tmp_path / "model", "--max-shard-mb", 0.2)
    assert load_tokenizer("someone/model").fingerprint == small_tokenizer().fingerprint
    assert not [name for name in hub.asked if "safetensors" in name]
    assert_close(load("someone/model").logits(some_ids()), logits_of(reference, some_ids()))
    hub.asked.clear()
    assert open_model("someone/model").fingerprint == open_model(str(tmp_path / "model")).fingerprint
    assert not hub.asked


def test_a_plan_counts_the_shards_that_a_download_left_out_and_fetches_none(tmp_path, hub):
    reference_model(tmp_path / "source")
    snug("export", tmp_path / "source", "--out", tmp_path / "model", "--max-shard-mb", 0.2)

    def to_download():
        flags = "--context", 32, "--gpu", "T4", "--lora-rank", 4, "--lora-layers", 1, "--json"
        return snug("plan", "--init", "someone/model", *flags).json["download_bytes"]

    whole = to_download()
    first, *others = sorted(open_model("someone/model").folder.glob("*.safetensors"))
    assert whole > 0 == to_download()
    size = first.stat().st_size
    first.rename(first.with_name("consolidated.safetensors"))  # Another program's.
    hub.asked.clear()
    assert others and to_download() == pytest.approx(size, rel=0.05)
    assert not hub.asked


def test_a_model_that_gguf_cannot_hold_is_refused_before_its_weights_are_fetched(tmp_path, hub):
    reference_model(tmp_path / "model", "qwen2", head_dim=32)
    outcome = snug("export", "someone/model", "--out", tmp_path / "m.gguf")
    assert outcome.code == 2 and "--format hf" in outcome.err
    assert set(hub.asked) == {"config.json"}


@pytest.mark.parametrize("lists", [True, False])
def test_templates_vocabulary_and_licence_come_too(tmp_path, hub, converts_here, lists):
    hub.lists, folder = lists, with_extras(write_foreign(tmp_path / "model", "tokenizer.model"))
    (folder / "modeling.py").write_text("")
    local = open_model(str(folder))
    assert load_tokenizer("someone/model").fingerprint == local.tokenizer.fingerprint
    fetched = open_model("someone/model")
    assert fetched.tokenizer.chat_templates == local.tokenizer.chat_templates
    assert fetched.inherited == local.inherited
    assert "modeling.py" not in hub.asked


def test_a_model_cached_without_its_licence_opens_offline_and_gets_it_online(tmp_path, hub, monkeypatch):
    reference_model(tmp_path / "model")
    (tmp_path / "model/LICENSE.txt").write_text("Terms")
    (open_model("someone/model").folder / "LICENSE.txt").unlink()
    shutil.rmtree(cache_folder("downloads"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_model("someone/model").inherited.licence_files == {}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert open_model("someone/model").inherited.licence_files == {"LICENSE.txt": b"Terms"}


def test_a_model_that_is_here_gets_its_template_and_one_that_is_not_stays_away(tmp_path, hub):
    reference_model(tmp_path / "model")
    (tmp_path / "model/chat_template.jinja").write_text("{{ messages[0].content }}")
    assert model_if_here("someone/model") is None and set(hub.asked) == {"config.json"}
    whole = open_model("someone/model")
    (whole.folder / "chat_template.jinja").unlink()
    hub.asked.clear()
    assert model_if_here("someone/model").tokenizer.chat_templates == whole.tokenizer.chat_templates
    assert "chat_template.jinja" in hub.asked and "model.safetensors" not in hub.asked


def test_each_failure_names_its_cause(tmp_path, hub, monkeypatch):
    for name in ("pickled", "other"):
        reference_model(tmp_path / name)
    (tmp_path / "pickled/model.safetensors").rename(tmp_path / "pickled/pytorch_model.bin")
    edit_json(tmp_path / "other/config.json", model_type="t5")
    causes = {"other": "t5", "gated": "gated model", "absent": "no such model", "pickled": "pickled ones"}
    for name, cause in causes.items():
        outcome = snug("generate", f"someone/{name}")
        assert outcome.code == 2 and cause in outcome.err
        assert name != "other" or set(hub.asked) == {"config.json"}
    assert "pytorch_model.bin" not in hub.asked
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE" in snug("generate", "someone/new").err
