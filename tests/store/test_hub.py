"""Snapshots: what holds on every kind of hub, then damage, outages and kills on a folder."""

import errno
import json
import ntpath
import os
import posixpath
import random
import shutil
import signal
import subprocess
import sys
import threading
import time

import pytest
from hub_servers import BUCKET, huggingface_server, s3_server, use_here
from hypothesis import given, settings
from hypothesis import strategies as st

from snuglm.config.errors import SnugError, UserError
from snuglm.config.events import Notice
from snuglm.config.files import PARTIAL, Damaged
from snuglm.store.hub import Hub, Snapshot, check_publish, publish
from snuglm.store.hub.folder_backend import FolderBackend
from snuglm.store.hub.locations import backend_for
from snuglm.store.hub.manifest import StoredFile, blob_name, encode, unsafe_path


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setenv("SNUG_HUB_PATIENCE", "0.3")


@pytest.fixture(params=["folder", "memory", "s3", "hf"])
def location(request, tmp_path, monkeypatch):
    if request.param in ("folder", "memory"):
        yield str(tmp_path / "hub") if request.param == "folder" else f"memory://{tmp_path}"
        return
    with s3_server() if request.param == "s3" else huggingface_server() as env:
        use_here(monkeypatch, env)
        yield f"s3://{BUCKET}/some/run" if request.param == "s3" else "hf://someone/run"


@pytest.fixture
def events():
    return []


@pytest.fixture
def hub(tmp_path, events):
    hub = Hub(str(tmp_path / "hub"), events.append)
    hub.check_access()
    yield hub
    hub.close()


@pytest.fixture
def uploads(monkeypatch):
    """Records the paths written to folder hubs; clearing `gate` holds the next write."""

    class Uploads(list):
        gate, waiting = threading.Event(), threading.Event()

    def change(self, put, delete=()):
        if not Uploads.gate.is_set():
            Uploads.waiting.set()
            assert Uploads.gate.wait(20)
        real(self, put, delete)
        written.extend(put)

    real, written = FolderBackend.change, Uploads()
    monkeypatch.setattr(FolderBackend, "change", change)
    written.gate.set()
    yield written
    written.gate.set()


def state(step, size=2000):
    return {
        "run.json": b"{}",
        "empty": b"",
        "metrics.jsonl": b"line\n" * step,
        f"checkpoints/step-{step}/weights": random.Random(step).randbytes(size),
    }


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return list(files)


def read(root):
    return {
        path.relative_to(root).as_posix(): path.read_bytes() for path in root.rglob("*") if path.is_file()
    }


def push(hub, root, *steps, part="run"):
    for step in steps:
        hub.push(part, root, write(root, state(step)), {"step": step}, step)
        assert hub.flush(None)


def warnings(events):
    return [event.text for event in events if isinstance(event, Notice) and event.warning]


def weights_blob(hub, tmp_path):
    snapshot = hub.latest("run")
    file = snapshot.files[f"checkpoints/step-{snapshot.sequence}/weights"]
    return tmp_path / "hub/run" / blob_name(file.sha256)


def flip(path, at=100):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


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


def test_publishing_replaces_only_an_earlier_export(location, tmp_path, events):
    first = {"snug.json": b"1", "config.json": b"1", "model-00001-of-00002.safetensors": b"old"}
    second = {"snug.json": b"2", "config.json": b"1", "model.safetensors": b"new", "more/scores": b"3"}
    write(tmp_path / "first", first)
    write(tmp_path / "second", second)
    check_publish(location)
    assert publish(tmp_path / "first", location) == location
    backend = backend_for(location)
    backend.change({"notes.txt": b"mine"})
    check_publish(location, events.append)
    assert "will be replaced" in events[-1].text
    publish(tmp_path / "second", location)
    names = backend.sizes("").keys() - {".gitattributes", "more"} | {"more/scores"}
    assert {name: backend.read(name) for name in names} == second | {"notes.txt": b"mine"}

    backend.change({}, ["snug.json"])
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
        if source.name == "model.safetensors":
            raise OSError(errno.ENOSPC, "No space left on device")
        copy(source, target)

    with monkeypatch.context() as patch, pytest.raises(SnugError, match=r"No space left.*Free some space"):
        patch.setattr(shutil, "copyfile", full_disk)
        publish(tmp_path / "export", str(tmp_path / "out"))
    assert not (tmp_path / "out/config.json").exists()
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


@pytest.mark.parametrize("damage", ["flipped", "cut", "missing", "link", "cut manifest", "altered manifest"])
def test_damage_falls_back_and_heals_when_the_step_is_redone(hub, tmp_path, events, damage):
    push(hub, tmp_path / "a", 1, 2)
    blob, manifest = weights_blob(hub, tmp_path), tmp_path / "hub/run/snapshot-00000002-1.json"
    {
        "flipped": lambda: flip(blob),
        "cut": lambda: os.truncate(blob, 100),
        "missing": blob.unlink,
        "link": lambda: blob.symlink_to(blob.rename(tmp_path / "elsewhere")),
        "cut manifest": lambda: os.truncate(manifest, 100),
        "altered manifest": lambda: manifest.write_text(
            manifest.read_text().replace('"step": 2', '"step": 3')
        ),
    }[damage]()
    assert hub.restore("run", tmp_path / "b").sequence == 1
    assert read(tmp_path / "b") == state(1)
    assert len(warnings(events)) == 1 and "Using snapshot 1" in warnings(events)[0]

    resumed = Hub(hub.location)
    assert resumed.latest("run").sequence == 1
    push(resumed, tmp_path / "b", 2)
    assert resumed.restore("run", tmp_path / "c").sequence == 2
    assert read(tmp_path / "c") == state(2)


def test_a_hub_with_nothing_sound_never_looks_empty(hub, tmp_path):
    with pytest.raises(UserError, match="holds no run snapshot"):
        hub.restore("run", tmp_path / "b")
    push(hub, tmp_path / "a", 1)
    blob = weights_blob(hub, tmp_path)
    flip(blob)
    with pytest.raises(Damaged, match=r"No run snapshot .* is sound.*weights"):
        hub.restore("run", tmp_path / "b")
    assert not (tmp_path / "b").exists()
    assert hub.latest("run").sequence == 1
    flip(blob)
    assert hub.restore("run", tmp_path / "b").sequence == 1
    assert not list(blob.parent.glob("*.damaged"))
    (tmp_path / "hub/run/snapshot-00000001-1.json").write_text("{")
    with pytest.raises(Damaged):
        hub.latest("run")


def test_a_newer_format_is_refused_and_left_alone(hub, tmp_path, events):
    push(hub, tmp_path / "a", 1, 2)
    manifest = tmp_path / "hub/run/snapshot-00000002-1.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 2}))
    before = read(tmp_path / "hub")
    for action in (lambda: hub.latest("run"), lambda: hub.restore("run", tmp_path / "b")):
        with pytest.raises(UserError, match="Upgrade snuglm"):
            action()
    hub.push("run", tmp_path / "a", ["run.json"], {}, 3)
    assert not hub.flush(None)
    assert "Upgrade snuglm" in warnings(events)[0]
    assert read(tmp_path / "hub") == before


@pytest.mark.parametrize("path", ["../x", "a/../../x", "{tmp}/x", "..\\x", "C:x", "C:/x", ".. /x", "", "a\0"])
def test_a_manifest_cannot_name_a_path_outside_its_run(hub, tmp_path, path):
    push(hub, tmp_path / "a", 1)
    files = {path.format(tmp=tmp_path): hub.latest("run").files["run.json"]}
    (tmp_path / "hub/run/snapshot-00000001-1.json").write_bytes(encode(Snapshot(1, {}, files)))
    before = read(tmp_path)
    with pytest.raises(Damaged, match="outside its run"):
        hub.restore("run", tmp_path / "b")
    assert read(tmp_path) == before


@settings(database=None, deadline=None, derandomize=True)
@given(st.text("a./\\: ", max_size=7))
def test_accepted_paths_stay_inside_on_every_system(path):
    for system, root in ((posixpath, "/run/"), (ntpath, "C:\\run\\")):
        assert unsafe_path([path]) is not None or system.normpath(system.join(root, path)).startswith(root)


def test_a_malformed_checksum_cannot_name_a_file_on_the_hub(hub, tmp_path):
    manifest = encode(Snapshot(1, {}, {"x": StoredFile(1, "../../x")}))
    write(tmp_path / "hub", {"run/snapshot-00000001-1.json": manifest})
    with pytest.raises(Damaged, match="malformed"):
        hub.latest("run")


def test_restoring_follows_no_link_inside_the_destination(hub, tmp_path):
    push(hub, tmp_path / "a", 1)
    for name in ("b", "outside"):
        (tmp_path / name).mkdir()
    (tmp_path / "b/checkpoints").symlink_to(tmp_path / "outside")
    with pytest.raises(UserError, match="link"):
        hub.restore("run", tmp_path / "b")
    assert not read(tmp_path / "outside")
    (tmp_path / "c").symlink_to(tmp_path / "outside")
    hub.restore("run", tmp_path / "c")
    assert read(tmp_path / "outside") == state(1)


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


@pytest.mark.parametrize("leftover", [blob_name("0" * 64), f".x.bin{PARTIAL}{os.getpid()}"])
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


# Kills itself just before its Nth rename or deletion, the only moments at which what is stored changes.
VICTIM = """
import os, signal, sys
from pathlib import Path
from snuglm.store.hub import Hub

action, location, root, left, *files = sys.argv[1:]
left = int(left)

def count(event, arguments):
    global left
    if event == "os.rename" or (event == "os.remove" and os.path.exists(arguments[0])):
        left -= 1
        if left < 0:
            os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(count)
hub = Hub(location)
if action == "push":
    hub.push("run", Path(root), files, {"step": 3}, 3)
    sys.exit(not hub.flush(None))
hub.restore("run", Path(root))
"""


def killed(*arguments):
    code = subprocess.run([sys.executable, "-c", VICTIM, *map(str, arguments)], timeout=60).returncode
    assert code in (0, -signal.SIGKILL)
    return code != 0


def test_a_kill_at_each_point_of_an_upload_loses_nothing(hub, tmp_path):
    push(hub, tmp_path / "a", 1, 2)
    files, survivors = write(tmp_path / "a", state(3)), []
    for point in range(30):
        copy = shutil.copytree(tmp_path / "hub", tmp_path / f"hub{point}")
        if not killed("push", copy, tmp_path / "a", point, *files):
            break
        after = Hub(str(copy))
        survivors.append(after.restore("run", tmp_path / f"b{point}").sequence)
        assert read(tmp_path / f"b{point}") == state(survivors[-1])
        push(after, tmp_path / "a", 4)
        assert len(os.listdir(copy / "run")) == 2 + len({*state(survivors[-1]).values(), *state(4).values()})
        assert not list((tmp_path / "a").glob(f"*{PARTIAL}*"))
        write(tmp_path / "a", state(3))
    assert survivors == sorted(survivors) and min(survivors.count(2), survivors.count(3)) >= 3


def test_a_kill_at_each_point_of_a_restore_loses_nothing(hub, tmp_path):
    push(hub, tmp_path / "a", 2)
    for point in range(30):
        destination = tmp_path / f"b{point}"
        write(destination, state(1))
        if not killed("restore", hub.location, destination, point):
            break
        assert not (destination / "checkpoints/step-2").exists()
        hub.restore("run", destination)
        assert read(destination) == state(1) | state(2)
    assert point == 2
