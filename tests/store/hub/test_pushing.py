"""Pushes: what holds on every kind of hub, then order, outages and full drives."""

import errno
import os
import shutil
import threading
import time

import pytest
from store.hub.snapshots import push, read, state, warnings, write

from snuglm.core.errors import SnugError, UserError
from snuglm.core.files import PARTIAL
from snuglm.store.hub import Hub
from snuglm.store.hub.folder_backend import FolderBackend
from snuglm.store.hub.locations import backend_for
from snuglm.store.hub.manifest import blob_name
from snuglm.store.hub.retrying import BACK_OFF


@pytest.fixture
def uploads(monkeypatch):
    """Records the paths written to folder hubs; clearing `gate` holds the next write."""

    class Uploads(list):
        gate, waiting = threading.Event(), threading.Event()

    def commit(self, put=None, delete=()):
        put = put or {}
        if not Uploads.gate.is_set():
            Uploads.waiting.set()
            assert Uploads.gate.wait(20)
        real(self, put, delete)
        written.extend(put)

    real, written = FolderBackend.commit, Uploads()
    monkeypatch.setattr(FolderBackend, "commit", commit)
    written.gate.set()
    yield written
    written.gate.set()


def test_a_run_travels_through_every_kind_of_hub(location, tmp_path, events):
    hub = Hub(location, events.append)
    assert hub.latest("run") is None
    hub.check_access()
    assert hub.latest("run") is None
    push(hub, tmp_path / "data", 7, part="data")
    push(hub, tmp_path / "a", 1, 2, 3)
    more = state(3) | {"export/model": b"done"}
    hub.push("run", tmp_path / "a", write(tmp_path / "a", more), {"done": True}, 3)
    assert hub.flush(None)
    hub.close()

    blank = Hub(location)
    assert (blank.latest("run").sequence, blank.latest("run").meta) == (3, {"done": True})
    assert blank.restore("run", tmp_path / "b").files.keys() == more.keys()
    assert read(tmp_path / "b") == more
    assert blank.latest("data").sequence == 7
    stored = backend_for(location).sizes("run")
    manifests = sorted(name for name in stored if name.endswith(".json"))
    assert manifests == ["snapshot-00000002-1.json", "snapshot-00000003-2.json"]
    assert len(stored) - len(manifests) == len({*state(2).values(), *more.values()})
    assert not warnings(events)
    assert not list(tmp_path.rglob(f"*{PARTIAL}*"))


@pytest.mark.parametrize("links", [True, False])
def test_a_push_captures_files_as_they_were_at_the_call(hub, tmp_path, uploads, monkeypatch, links):
    def no_links(*arguments):
        raise OSError(errno.EPERM, "Operation not permitted")

    if not links:
        monkeypatch.setattr(os, "link", no_links)
    root, files, meta = tmp_path / "a", state(1, 2**21) | {"metrics.jsonl": b"x" * 2**21}, {"step": 1}
    uploads.gate.clear()
    hub.push("run", root, write(root, files), meta, 1)
    assert (root / "checkpoints/step-1/weights").stat().st_nlink == 1 + links
    shutil.rmtree(root / "checkpoints")
    with (root / "metrics.jsonl").open("ab") as metrics:
        metrics.write(b"later")
    (root / "run.json").write_text("changed")
    meta["step"] = 2
    assert not hub.flush(0.05)
    uploads.gate.set()
    assert hub.flush(None)
    assert hub.restore("run", tmp_path / "b").meta == {"step": 1}
    assert read(tmp_path / "b") == files


def test_waiting_pushes_are_superseded_and_parts_keep_their_order(hub, tmp_path, uploads):
    uploads.gate.clear()
    asked = [("run", 1), ("data", 1), ("run", 2), ("run", 3), ("chat", 1), ("data", 2), ("data", 3)]
    for part, step in asked:
        hub.push(part, tmp_path / part, write(tmp_path / part, state(step)), {}, step)
        assert uploads.waiting.wait(20)
    uploads.gate.set()
    assert hub.flush(None)
    landed = [(path.split("/")[0], int(path.split("-")[1])) for path in uploads if "snapshot" in path]
    assert landed == [("run", 1), ("data", 1), ("run", 3), ("chat", 1), ("data", 3)]
    assert not list(tmp_path.rglob(f"*{PARTIAL}*"))


def test_unchanged_files_move_in_neither_direction(hub, tmp_path, uploads, monkeypatch):
    push(hub, tmp_path / "a", 1)
    hub.restore("run", tmp_path / "b")
    uploads.clear()
    push(Hub(hub.location), tmp_path / "a", 1, 2)
    assert [path.rpartition(".")[2] for path in uploads] == ["bin", "bin", "json"]

    fetched, real = [], FolderBackend.download
    monkeypatch.setattr(FolderBackend, "download", lambda *call: (fetched.append(call[2].name), real(*call)))
    hub.restore("run", tmp_path / "b")
    assert sorted(fetched) == ["metrics.jsonl", "weights"]
    assert read(tmp_path / "b") == state(1) | state(2)


def test_other_files_and_newer_snapshots_are_never_dropped(hub, tmp_path):
    write(tmp_path / "hub", {"run/notes.json": b"mine"})
    push(hub, tmp_path / "a", 8, 9, 1, 2)
    assert hub.restore("run", tmp_path / "b").sequence == 9
    kept = sorted(path.name for path in (tmp_path / "hub/run").glob("*.json"))
    assert kept == ["notes.json", *(f"snapshot-0000000{step}-1.json" for step in (2, 8, 9))]


def test_a_vanished_drive_is_an_outage_reported_once(hub, tmp_path, events):
    push(hub, tmp_path / "a", 1)
    (tmp_path / "hub").rename(tmp_path / "unplugged")
    (tmp_path / "hub").mkdir()  # The mount point stays.
    for step in (2, 3):
        hub.push("run", tmp_path / "a", write(tmp_path / "a", state(step)), {}, step)
        assert not hub.flush(None)
    assert len(warnings(events)) == 1 and "Training goes on" in warnings(events)[0]
    with pytest.raises(SnugError, match="Could not reach"):
        hub.latest("run")
    assert not read(tmp_path / "hub")
    (tmp_path / "unplugged").replace(tmp_path / "hub")
    assert hub.flush(20)
    assert hub.latest("run").sequence == 3
    assert "work again" in events[-1].text


def test_a_flush_cuts_short_the_pause_of_a_long_outage(hub, tmp_path, monkeypatch):
    def unplugged(*arguments):
        monkeypatch.setattr(FolderBackend, "_write", real)
        failed.set()
        raise OSError(errno.EIO, "Input/output error")

    real, failed = FolderBackend._write, threading.Event()
    monkeypatch.setattr(FolderBackend, "_write", unplugged)
    monkeypatch.setattr(BACK_OFF, "min", 60)
    hub.push("run", tmp_path / "a", write(tmp_path / "a", state(1)), {}, 1)
    assert failed.wait(20)
    assert hub.flush(20)


def test_patience_starts_at_the_first_failure(hub, tmp_path, monkeypatch):
    def breaks_late(*arguments):
        if faults:
            time.sleep(0.15)  # Longer than the patience.
            raise faults.pop()
        real(*arguments)

    push(hub, tmp_path / "a", 1)
    real, faults = FolderBackend.download, [OSError(errno.EIO, "Input/output error")]
    monkeypatch.setattr(FolderBackend, "download", breaks_late)
    hub.restore("run", tmp_path / "b")
    assert read(tmp_path / "b") == state(1)


def test_a_folder_name_is_not_read_as_a_pattern_or_a_chain_of_urls(tmp_path):
    hub = Hub(str(tmp_path / "a::b [1]*%20é"))
    push(hub, tmp_path / "a", 1, 2, 3)
    hub.restore("run", tmp_path / "b")
    assert read(tmp_path / "b") == state(3)
    assert (tmp_path / "a::b [1]*%20é/snug-hub.json").is_file()


def full_drive(*arguments):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_a_full_drive_keeps_what_it_has_and_names_the_cause(hub, tmp_path, events, monkeypatch):
    push(hub, tmp_path / "a", 1, 2)
    before = read(tmp_path / "hub")
    monkeypatch.setattr(FolderBackend, "_write", full_drive)
    hub.push("run", tmp_path / "a", write(tmp_path / "a", state(3)), {}, 3)
    assert not hub.flush(None)
    assert "No space left" in warnings(events)[0]
    hub.close()
    assert read(tmp_path / "hub") == before
    assert not list(tmp_path.rglob(f"*{PARTIAL}*"))


@pytest.mark.parametrize(
    "leftover", [blob_name("0" * 64), f".x.bin{PARTIAL}{os.getpid()}"], ids=["blob", "partial"]
)
def test_what_a_cut_off_upload_left_does_not_fill_the_drive(hub, tmp_path, monkeypatch, leftover):
    def limited(self, target, source):
        if sum(map(len, read(tmp_path / "hub").values())) > 20_000:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(self, target, source)

    push(hub, tmp_path / "a", 1, 2)
    (tmp_path / "hub/run" / leftover).write_bytes(bytes(20_000))
    real = FolderBackend._write
    monkeypatch.setattr(FolderBackend, "_write", limited)
    # The last process's id may be a live one's on this machine.
    push(Hub(hub.location), tmp_path / "a", 3)
    assert hub.restore("run", tmp_path / "b").sequence == 3


def test_files_of_an_unreadable_manifest_stay_until_a_push_is_confirmed(hub, tmp_path, monkeypatch):
    push(hub, tmp_path / "a", 1)
    (tmp_path / "hub/run/snapshot-00000001-1.json").write_text("{")
    before = read(tmp_path / "hub")
    monkeypatch.setattr(FolderBackend, "_write", full_drive)
    hub.push("run", tmp_path / "a", write(tmp_path / "a", state(2)), {}, 2)
    assert not hub.flush(None)
    assert read(tmp_path / "hub") == before


def test_a_push_that_cannot_be_pinned_warns_and_is_not_confirmed(hub, tmp_path, events):
    hub.push("run", tmp_path, ["absent"], {}, 1)
    assert not hub.flush(None)
    assert "absent" in warnings(events)[0]
    push(hub, tmp_path / "a", 2)


def test_flush_gives_up_on_a_drive_that_hangs(hub, tmp_path, uploads, monkeypatch):
    monkeypatch.setattr(FolderBackend, "latency", 0.001)
    uploads.gate.clear()
    hub.push("run", tmp_path / "a", write(tmp_path / "a", state(1)), {}, 1)
    started = time.monotonic()
    assert not hub.flush(None)
    assert time.monotonic() - started < 10


def test_the_estimate_follows_measured_speed_and_the_queue(hub, tmp_path, uploads):
    size, root = 2**22, tmp_path / "a"
    idle = hub.seconds_needed(size)
    uploads.gate.clear()
    hub.push("run", root, write(root, state(1, size)), {}, 1)
    assert hub.seconds_needed(size) >= 2 * idle
    assert uploads.waiting.wait(20)
    time.sleep(0.5)
    uploads.gate.set()
    assert hub.flush(None)
    assert hub.seconds_needed(100 * size) > 100 * 0.5 > 100 * size / FolderBackend.bytes_per_second


def test_access_errors_name_the_remedy(tmp_path, events):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(UserError, match="Choose a location that is a folder"):
        Hub(str(tmp_path / "file")).check_access()
    Hub(str(tmp_path / "drive/hub"), events.append).check_access()
    assert "not mounted" in warnings(events)[0]
