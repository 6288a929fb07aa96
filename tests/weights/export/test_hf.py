import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from models import (
    AWKWARD,
    KINDS,
    assert_close,
    in_transformers,
    logits_of,
    reference_model,
    small_tokenizer,
    some_ids,
)
from safetensors.torch import load_file
from support import snug

from snuglm.core.files import read_versioned, write_versioned
from snuglm.data.tokenizer.tokenizer import Tokenizer
from snuglm.infer.model import load
from snuglm.weights.export import destination, hf
from snuglm.weights.export.destination import MARKER, MARKER_VERSION


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def model(tmp_path):
    reference_model(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize("kind", KINDS)
def test_transformers_loads_the_export_with_equal_logits_and_ids(tmp_path, kind):
    reference = reference_model(tmp_path / "model", kind)
    result = snug("export", tmp_path / "model", "--out", tmp_path / "out", "--json").json
    assert result["bytes"] > 4 * reference.num_parameters()
    assert_close(logits_of(in_transformers(result["path"]), some_ids()), logits_of(reference, some_ids()))
    assert_close(load(result["path"]).logits(some_ids()), logits_of(reference, some_ids()))
    tokenizer = transformers.AutoTokenizer.from_pretrained(result["path"])
    assert tokenizer(AWKWARD)["input_ids"] == small_tokenizer().encode(AWKWARD)
    assert str(tmp_path).encode() not in b"".join(contents(tmp_path / "out").values())


@pytest.mark.parametrize(("dtype", "stored"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_half_precision_shards(tmp_path, model, dtype, stored):
    out = tmp_path / "out"
    assert snug("export", model, "--out", out, "--dtype", dtype, "--max-shard-mb", 0.06).code == 0
    shards = list(out.glob("*.safetensors"))
    assert len(shards) > 3 and max(path.stat().st_size for path in shards) <= 60_000
    written = {name: tensor for path in shards for name, tensor in load_file(path).items()}
    assert all(
        written[name].equal(tensor.to(stored))
        for name, tensor in load_file(model / "model.safetensors").items()
    )
    assert_close(load(out).logits(some_ids()), logits_of(in_transformers(out), some_ids()))


def test_weights_that_overflow_fp16_are_refused(tmp_path):
    reference = reference_model(tmp_path / "model")
    reference.lm_head.weight[0, 0] = 1e6
    reference.save_pretrained(tmp_path / "model")
    outcome = snug("export", tmp_path / "model", "--out", tmp_path / "out", "--dtype", "fp16")
    assert outcome.code == 2 and "lm_head" in outcome.err and os.listdir(tmp_path) == ["model"]


def test_a_repeat_does_nothing_and_a_stale_or_damaged_export_is_replaced(tmp_path, model):
    out = tmp_path / "out"
    snug("export", model, "--out", out, "--max-shard-mb", 0.1)
    (out / "notes.txt").write_text("mine")
    assert snug("export", model, "--out", out).code == 0
    assert [path.name for path in out.glob("model*")] == ["model.safetensors"]
    whole, written = contents(out), (out / "model.safetensors").stat().st_mtime_ns
    assert "up to date" in snug("export", model, "--out", out).err
    assert (out / "model.safetensors").stat().st_mtime_ns == written
    os.truncate(out / "model.safetensors", 1000)
    assert snug("export", model, "--out", out).code == 0
    assert contents(out) == whole and whole["notes.txt"] == b"mine"


def test_a_marker_with_the_tokenizers_fingerprint_is_up_to_date_too(tmp_path, model):
    snug("export", model, "--out", out := tmp_path / "out")
    marker = read_versioned(path := out / MARKER, "export", MARKER_VERSION)
    for fingerprint, is_same in ((Tokenizer.load(model).fingerprint, True), ("another's", False)):
        marker["request"]["source"][2] = fingerprint
        write_versioned(path, "export", MARKER_VERSION, marker)
        assert ("up to date" in snug("export", model, "--out", out).err) == is_same


def test_nothing_else_is_replaced_without_overwrite(tmp_path, model):
    reference = reference_model(tmp_path / "other", "llama")
    for name in ("exported", "edited"):
        snug(
            "export",
            model if name == "exported" else tmp_path / "other",
            "--out",
            tmp_path / name,
            "--dtype",
            "bf16",
        )
    (tmp_path / "edited/README.md").write_text("My own card")
    shutil.copytree(model, tmp_path / "foreign")
    for out in (tmp_path / "exported", tmp_path / "edited", tmp_path / "foreign"):
        (out / "notes.txt").write_text("mine")
        before = contents(out)
        outcome = snug("export", tmp_path / "other", "--out", out)
        assert outcome.code == 2 and "--overwrite" in outcome.err and contents(out) == before
        assert snug("export", tmp_path / "other", "--out", out, "--overwrite").code == 0
        assert (out / "notes.txt").read_text() == "mine"
        assert_close(load(out).logits(some_ids()), logits_of(reference, some_ids()))


def test_the_model_itself_or_a_file_is_never_the_target(model):
    before = contents(model)
    for out in (model, model / "config.json", model / "config.json/below"):
        assert snug("export", model, "--out", out, "--overwrite").code == 2
    assert contents(model) == before


@pytest.mark.parametrize(
    "flags",
    [
        ("--dtype", "q8_0"),
        ("--dtype", "q4_k_m"),
        ("--format", "peft"),
        ("--format", "gguf", "--max-shard-mb", 1),
    ],
)
def test_flags_that_do_not_go_together(tmp_path, model, flags):
    assert snug("export", model, "--out", tmp_path / "out", *flags).code == 2
    assert not (tmp_path / "out").exists()


def test_a_full_disk_leaves_the_earlier_export_whole(tmp_path, model, monkeypatch):
    snug("export", model, "--out", tmp_path / "out")
    before = contents(tmp_path / "out")

    def fail(path, *_):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(hf, "write_safetensors", fail)
    outcome = snug("export", model, "--out", tmp_path / "out", "--dtype", "bf16")
    assert outcome.code == 1 and f"{tmp_path / 'out'}: No space left" in outcome.err
    monkeypatch.setattr(destination.shutil, "disk_usage", lambda _: type("Usage", (), {"free": 10}))
    assert "Not enough disk space" in snug("export", model, "--out", tmp_path / "out", "--dtype", "bf16").err
    assert contents(tmp_path / "out") == before


# Forks a real process for each export, and kills it before its n-th change to the disk, for every n.
KILLER = """
import itertools, json, os, pathlib, shutil, signal, sys
import torch, snuglm.pipeline.export, snuglm.weights.export.gguf_file, snuglm.cli.export
from snuglm.cli.main import run

torch.set_num_threads(1)
model, root = sys.argv[1], pathlib.Path(sys.argv[2])

def export(out, dtype, fatal=0):
    if child := os.fork():
        return os.waitpid(child, 0)[1]
    calls = itertools.count(1)
    def hook(event, arguments):
        if event in ("os.rename", "os.remove") and os.path.exists(arguments[0]) and next(calls) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)
    sys.addaudithook(hook)
    os._exit(run(["export", model, "--out", str(out), "--dtype", dtype]))

def state(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}

kills = {}
for case, name in (("fresh", "out"), ("again", "out"), ("gguf", "m.gguf")):
    assert export(root / case / "old" / name, "bf16") == export(root / case / "new" / name, "fp32") == 0
    old, new = state(root / case / "old"), state(root / case / "new")
    for fatal in itertools.count(1):
        work = root / case / str(fatal)
        work.mkdir() if case == "fresh" else shutil.copytree(root / case / "old", work)
        if export(work / name, "fp32", fatal) == 0:
            break
        left = {key: value for key, value in state(work).items() if "snug-partial" not in key}
        assert "out/config.json" not in left or left in (old, new), (case, fatal)
        assert left.get("m.gguf") in (None, old.get("m.gguf"), new.get("m.gguf")), (case, fatal)
        assert export(work / name, "fp32") == 0 and state(work) == new, (case, fatal)
    kills[case] = fatal - 1
print(json.dumps(kills))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_killed_at_any_point_there_is_no_half_model_and_a_rerun_finishes(tmp_path, model):
    done = subprocess.run([sys.executable, "-c", KILLER, model, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-1000:]
    assert min(json.loads(done.stdout.splitlines()[-1]).values()) >= 6
