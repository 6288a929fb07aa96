"""Uploading a finished export."""

import errno
import os
import shutil

import pytest
from store.hub.snapshots import read, write

from snuglm.core.errors import SnugError, UserError
from snuglm.core.files import PARTIAL
from snuglm.store.hub import check_publish, publish
from snuglm.store.hub.locations import backend_for


def test_publishing_replaces_only_an_earlier_export(location, tmp_path, events):
    first = {"snug.json": b"1", "config.json": b"1", "model-00001-of-00002.safetensors": b"old"}
    second = {"snug.json": b"2", "config.json": b"1", "model.safetensors": b"new", "more/scores": b"3"}
    write(tmp_path / "first", first)
    write(tmp_path / "second", second)
    check_publish(location)
    assert publish(tmp_path / "first", location) == location
    backend = backend_for(location)
    backend.commit({"notes.txt": b"mine"})
    check_publish(location, events.append)
    assert "will be replaced" in events[-1].text
    publish(tmp_path / "second", location)
    names = backend.sizes("").keys() - {".gitattributes", "more"} | {"more/scores"}
    assert {name: backend.read(name) for name in names} == second | {"notes.txt": b"mine"}

    backend.commit(delete=["snug.json"])
    with pytest.raises(UserError, match="not a snuglm export"):
        check_publish(location)
    with pytest.raises(UserError, match="not a snuglm export"):
        publish(tmp_path / "first", location)
    assert backend.read("model.safetensors") == b"new"


def test_an_interrupted_publication_does_not_load_and_can_be_finished(tmp_path, monkeypatch):
    files = {"snug.json": b"1", "config.json": b"1", "model.safetensors": b"1", "README.md": b"1"}
    write(tmp_path / "out", files)
    write(tmp_path / "export", dict.fromkeys(files, b"2"))
    copy = shutil.copyfile

    def full_disk(source, target):
        if os.path.basename(source) == "model.safetensors":
            raise OSError(errno.ENOSPC, "No space left on device")
        copy(source, target)

    with monkeypatch.context() as patch, pytest.raises(SnugError, match=r"No space left.*Free some space"):
        patch.setattr(shutil, "copyfile", full_disk)
        publish(tmp_path / "export", str(tmp_path / "out"))
    assert not (tmp_path / "out/config.json").exists()
    publish(tmp_path / "export", str(tmp_path / "out"))
    assert read(tmp_path / "out") == read(tmp_path / "export")


def test_what_a_killed_publication_left_is_not_somebody_elses(tmp_path):
    write(tmp_path / "export", {"snug.json": b"1"})
    write(tmp_path / "out", {f".snug.json{PARTIAL}{os.getpid()}": b""})
    publish(tmp_path / "export", str(tmp_path / "out"))
    assert read(tmp_path / "out") == read(tmp_path / "export")


def test_publishing_needs_an_export_and_another_place(tmp_path):
    with pytest.raises(UserError, match="snug export"):
        publish(tmp_path, str(tmp_path / "out"))
    write(tmp_path, {"snug.json": b"{}", "config.json": b"{}"})
    with pytest.raises(UserError, match="inside the export"):
        publish(tmp_path, str(tmp_path / "out"))
    publish(tmp_path, str(tmp_path))
    assert read(tmp_path) == {"snug.json": b"{}", "config.json": b"{}"}
