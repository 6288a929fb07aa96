"""Getting a model's 4-bit weights, through kills, full disks and damage."""

import os
import shutil
import signal
import threading

import pytest
import torch
from frozen_support import in_child, write_model
from huggingface_hub import constants
from models import some_ids
from runs import finish, limit_file_size, signal_at, snug_main, start
from weights.test_download import Handler, hub  # noqa: F401

import snuglm
from snuglm.core.errors import SnugError

pytestmark = pytest.mark.skipif(os.name == "nt", reason="needs SIGKILL and a limit on files' size")


def logits(model, report=None):
    return snuglm.load(model, device="cpu", dtype="nf4", offload="disk", report=report).logits(some_ids(8))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    write_model(folder, "llama")
    return folder, logits(folder)


@pytest.fixture
def cache(original, tmp_path, monkeypatch):
    monkeypatch.setenv("SNUG_CACHE", str(tmp_path / "snug"))
    return tmp_path / "snug"


def files(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*.bin")}


def generating(model, cache, log, *trouble, hub_settings=None):
    line = ["generate", model, "--dtype", "nf4", "--device", "cpu", "--max-tokens", 1]
    return start(snug_main, line, log, in_child, cache, hub_settings or {}, *trouble)


def test_it_is_made_once_wherever_the_model_is_and_anew_for_other_weights(original, cache, tmp_path):
    logits(original[0])
    made = files(cache)
    assert torch.equal(logits(shutil.copytree(original[0], tmp_path / "copy")), original[1])
    assert files(cache) == made and len(made) == 14
    write_model(tmp_path / "copy", "llama", torch.float16)
    assert not torch.equal(logits(tmp_path / "copy"), original[1]) and len(files(cache)) == 28


def test_only_damaged_files_are_made_again(original, cache):
    logits(original[0])
    ups = sorted(cache.rglob("*up_proj*"))
    flipped, cut, longer, gone, *_ = sorted(files(cache).keys() - set(ups))
    content = bytearray(flipped.read_bytes())
    content[100] ^= 1
    flipped.write_bytes(content)
    os.truncate(cut, 500)
    longer.write_bytes(longer.read_bytes() + b"\0")
    gone.unlink()
    shutil.copy(*ups)
    before, events = files(cache), []
    assert torch.equal(logits(original[0], events.append), original[1])
    assert sum("is damaged" in getattr(event, "text", "") for event in events) == 4
    assert dict(files(cache).items() - before.items()).keys() == {flipped, cut, longer, gone, ups[1]}


def test_a_kill_loses_only_the_tensor_in_hand(original, cache):
    killed = generating(original[0], cache, None, signal_at, "snuglm.core.files:rename", 5)
    assert finish(killed) == -signal.SIGKILL
    kept = files(cache)
    assert len(kept) == 4 and list(cache.rglob("*partial*"))
    assert torch.equal(logits(original[0]), original[1])
    assert kept.items() < files(cache).items() and not list(cache.rglob("*partial*"))


def test_a_full_disk_is_named_and_what_was_made_is_kept(original, cache, tmp_path):
    assert finish(generating(original[0], cache, tmp_path / "log", limit_file_size, 10000)) == 1
    said, kept = (tmp_path / "log").read_text(), files(cache)
    assert "Free some space" in said and "SNUG_CACHE" in said and "Traceback" not in said
    assert kept and not list(cache.rglob("*partial*"))
    assert torch.equal(logits(original[0]), original[1]) and kept.items() < files(cache).items()


def test_a_cache_that_cannot_be_made_names_the_variable(original, cache):
    cache.write_text("mine")
    with pytest.raises(SnugError, match="SNUG_CACHE"):
        logits(original[0])
    assert cache.read_text() == "mine"


def test_a_download_survives_a_full_disk_and_a_kill(original, cache, tmp_path, hub, monkeypatch):  # noqa: F811
    shutil.copytree(original[0], tmp_path / "model")
    names = ("ENDPOINT", "HUGGINGFACE_CO_URL_TEMPLATE", "HF_HUB_CACHE", "HF_HUB_OFFLINE")
    names += ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "HF_HUB_DISABLE_TELEMETRY")
    settings, log = {name: getattr(constants, name) for name in names}, tmp_path / "log"
    assert finish(generating("someone/model", cache, log, limit_file_size, 10**5, hub_settings=settings)) == 2
    assert "no room" in log.read_text() and "HF_HOME" in log.read_text()

    halfway, killed, whole = threading.Event(), threading.Event(), Handler.do_GET

    def stalling(handler):
        write = handler.wfile.write

        def half(body):
            write(body[: 10**5])
            if len(body) > 10**5:
                halfway.set()
                killed.wait(60)

        handler.wfile.write = half
        whole(handler)

    with monkeypatch.context() as patch:
        patch.setattr(Handler, "do_GET", stalling)
        child = generating("someone/model", cache, log, None, hub_settings=settings)
        assert halfway.wait(60)
        child.kill()
        assert finish(child) == -signal.SIGKILL
        killed.set()
    assert torch.equal(logits("someone/model"), original[1])
