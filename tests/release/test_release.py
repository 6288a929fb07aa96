"""What the release stored still opens and continues alike, and every name it offered is still there.

A failure here is a broken promise: mend the code, and leave stored/ and expected.json as they are.
"""

import json
import os
import shutil

import pytest
from release.scenarios import COMMANDS, SCENARIOS, STORED, OwnModel, observe
from support import snug

import snuglm

EXPECTED = json.loads(STORED.with_name("expected.json").read_text())
# Other CPU kernels use a thirtieth of this; a lost optimizer state or data order exceeds it 40 times over.
TOLERANCE = {"rel": 1e-4, "abs": 2e-5}


def leaves(place, value):
    if isinstance(value, list):
        yield f"{place} length", len(value)
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, item in value.items():
            yield from leaves(f"{place}[{key!r}]", item)
    else:
        yield place, value


@pytest.mark.parametrize("name", sorted(EXPECTED | SCENARIOS))
def test_as_in_the_release(name, tmp_path):
    if name == "signals" and os.name == "nt":
        pytest.skip("needs POSIX signals")
    seen = observe(name, tmp_path)
    assert sorted(set(EXPECTED[name]["names"]) - seen.names) == []
    today = dict(leaves("", seen.values))
    for place, value in leaves("", EXPECTED[name]["values"]):
        assert today[place] == (pytest.approx(value, **TOLERANCE) if type(value) is float else value), place


@pytest.fixture
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))
    return tmp_path / "copy"


def make_newer(folder, pattern):
    (path,) = folder.glob(pattern)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 999}))
    return path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("pattern", "line"),
    [
        ("data/manifest.json", COMMANDS["data"]),
        ("data/manifest.json", COMMANDS["paused"]),
        ("paused/run.json", COMMANDS["paused"]),
        ("paused/run.json", "info paused"),
        ("paused/checkpoints/*/manifest.json", COMMANDS["paused"]),
        ("lora/checkpoints/*/manifest.json", "generate lora"),
        ("finished/samples.json", "report finished"),
        ("finished/export/snug.json", "generate finished/export"),
        ("finished/export/snug.json", "export finished --out finished/export"),
        ("hub/run/snapshot-*.json", COMMANDS["restored"]),
        ("hub/snug-hub.json", COMMANDS["restored"]),
    ],
    ids=lambda value: value.split()[0],
)
def test_a_newer_format_is_refused_and_left_alone(copy, pattern, line):
    path = make_newer(copy, pattern)
    before = contents(copy)
    outcome = snug(*line.split())
    assert outcome.code == 2
    assert all(words in outcome.err for words in (path.name, "version 999", "Upgrade snuglm"))
    assert before.items() <= contents(copy).items()


def test_a_newer_checkpoint_store_is_refused_and_left_alone(copy):
    make_newer(copy, "own/*/manifest.json")
    before = contents(copy)
    with pytest.raises(snuglm.UserError, match=r"manifest\.json .*version 999.*Upgrade snuglm"):
        OwnModel("own").store.load()
    assert contents(copy) == before
