"""Damaged snapshots, paths that leave the run, and kills."""

import json
import ntpath
import os
import posixpath
import shutil
import signal
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from store.hub.snapshots import push, read, state, warnings, write

from snuglm.core.errors import UserError
from snuglm.core.files import PARTIAL, Damaged, sha256_of_json
from snuglm.store.hub import Hub, Snapshot
from snuglm.store.hub.manifest import StoredFile, blob_name, encode, unsafe_path


def weights_blob(hub, tmp_path):
    snapshot = hub.latest("run")
    file = snapshot.files[f"checkpoints/step-{snapshot.sequence}/weights"]
    return tmp_path / "hub/run" / blob_name(file.sha256)


def flip(path, at=100):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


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


@pytest.mark.parametrize(
    "fields",
    [
        {"sequence": "1"},
        {"meta": []},
        {"files": None},
        {"files": {"x": {"size": 1}}},
        {"files": {"x": {"size": 1.5, "sha256": "0" * 64}}},
        {"files": {"x": {"size": 1, "sha256": "0" * 64 + "\n"}}},
        {"files": {"x": {"size": 1, "sha256": "\ud800"}}},
        {"files": {"\ud800": {"size": 1, "sha256": "0" * 64}}},
    ],
)
def test_a_manifest_with_a_wrong_field_is_damaged_despite_its_checksum(hub, tmp_path, fields):
    content = {"sequence": 1, "meta": {}, "files": {}} | fields
    record = {"format": "snuglm-hub-snapshot", "version": 1, "sha256": sha256_of_json(content)} | content
    write(tmp_path / "hub", {"run/snapshot-00000001-1.json": json.dumps(record).encode()})
    with pytest.raises(Damaged, match=r"malformed|not a plain relative path"):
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


# For each line it reads, forks a child that kills itself just before its Nth rename or deletion,
# the only moments at which what is stored changes. Forking saves the imports.
VICTIMS = """
import json, os, signal, sys
from pathlib import Path
import fsspec.implementations.local
from snuglm.store.hub import Hub

def victim(action, location, root, left, *files):
    def count(event, arguments):
        nonlocal left
        if event == "os.rename" or (event == "os.remove" and os.path.exists(arguments[0])):
            left -= 1
            if left < 0:
                os.kill(os.getpid(), signal.SIGKILL)

    signal.alarm(60)
    sys.addaudithook(count)
    hub = Hub(location)
    if action == "push":
        hub.push("run", Path(root), files, {"step": 3}, 3)
        sys.exit(not hub.flush(None))
    hub.restore("run", Path(root))
    sys.exit(0)

for line in sys.stdin:
    if os.fork() == 0:
        victim(*json.loads(line))
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


@pytest.fixture
def killed():
    def run(*arguments):
        print(json.dumps(arguments, default=str), file=parent.stdin, flush=True)
        code = int(parent.stdout.readline())
        assert code in (0, -signal.SIGKILL)
        return code != 0

    command = [sys.executable, "-c", VICTIMS]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as parent:
        yield run


def test_a_kill_at_each_point_of_an_upload_loses_nothing(hub, tmp_path, killed):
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


def test_a_kill_at_each_point_of_a_restore_loses_nothing(hub, tmp_path, killed):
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
