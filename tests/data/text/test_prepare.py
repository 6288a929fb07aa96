"""From files to shards: the ids, the split, reruns and kills."""

import functools
import gzip
import json
import os
import random
import signal
import subprocess
import sys
import sysconfig
import time
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from reading_support import as_csv, as_jsonl, as_parquet, as_tar, write, write_tree
from support import SNUG, prose, snug, snug_process

from snuglm.config.reading import Preparing
from snuglm.core.errors import UserError
from snuglm.core.files import Damaged
from snuglm.data.read.splitting import Document, split_document
from snuglm.data.text import shards
from snuglm.data.text.encoder import Encoder
from snuglm.data.text.prepare import prepare
from snuglm.data.text.shards import Dataset
from snuglm.data.tokenizer.bpe import default_vocab_size, pre_tokenizer, train_tokenizer
from snuglm.data.tokenizer.tokenizer import RESERVED, Tokenizer

NOTES = [prose(seed, 20) for seed in range(60)]
SMALL = Preparing(vocab_size=300)
CODE = [path.read_text("utf-8") for path in sorted(Path(sysconfig.get_path("stdlib"), "json").glob("*.py"))]
ODD = "I'LL pay 12345 €\t\t \n\n  x²½ ſ'S 猫です。👩‍💻 e\u0301 \xa0\u2028\x1c\x85 "
ODD += "<|endoftext|><|im_start|>\0 ٣ ǅ \n"


@pytest.fixture
def notes(tmp_path):
    return write_tree(tmp_path / "notes", {f"{at}.txt": text for at, text in enumerate(NOTES)})


@pytest.fixture(scope="module")
def code_tokenizer():
    return train_tokenizer([*CODE, ODD * 20], 1200)


def documents_of(folder, name):
    """Decoded by the tokenizers library, from the files as they lie."""
    data = Dataset.open(folder)
    ids = np.concatenate([np.fromfile(path, "<u2") for path in sorted(folder.glob(f"{name}-*.bin"))])
    library = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    before, *parts = np.split(ids, np.flatnonzero(ids == data.tokenizer.start_id))
    assert len(before) == 0
    return [library.decode(part[1:].tolist()) for part in parts]


def test_the_command_keeps_every_document_once_and_reports(notes, tmp_path):
    write_tree(notes, {"copy.txt": NOTES[0].replace("\n", "\r\n"), "paper.pdf": "%PDF-1.7"})
    out = tmp_path / "data"
    result = snug("prepare", notes, "--out", out, "--vocab-size", 300, "--json").json
    train, val = documents_of(out, "train"), documents_of(out, "val")
    assert val and sorted(train + val) == sorted(NOTES)
    assert (result["documents"], result["duplicates"], result["vocab_size"]) == (60, 1, 300)
    assert result["bytes"] == sum(map(len, NOTES))
    assert result["tokens"] == sum(path.stat().st_size for path in out.glob("*.bin")) // 2
    assert [item["path"] for item in result["skipped"]] == [str(notes / "paper.pdf")]
    shown = snug("prepare", notes, "--out", out, "--vocab-size", 300).out
    assert all(part in shown for part in ("60 documents", "paper.pdf", "bytes per token", "parameters"))


def test_the_same_content_gives_the_same_tokens_however_it_was_saved(notes, tmp_path):
    rows = [{"Text": text} for text in reversed(NOTES)]
    forms = {
        "a.csv": as_csv(rows).encode("utf-16"),
        "a.jsonl.gz": gzip.compress(as_jsonl(rows).encode()),
        "a.parquet": as_parquet(rows),
        "a.tar": as_tar({f"x{-at}": text.replace("\n", "\r\n") for at, text in enumerate(NOTES)}),
    }
    sources = [notes, *(write(tmp_path / name, content) for name, content in forms.items())]
    results = [prepare([str(source)], tmp_path / f"{source.name}.out", SMALL) for source in sources]
    with (tmp_path / "a.tar").open("rb") as tar:
        piped = snug_process(
            "prepare", "-", "--out", tmp_path / "piped", "--vocab-size", 300, "--json", stdin=tar
        )
    assert {result.fingerprint for result in results} == {piped.json["fingerprint"]}


def test_a_single_file_is_split_with_nothing_shared_or_lost(tmp_path):
    lines = [f"Line {number} of the only book.\n" for number in range(9000)]
    prepare([str(write(tmp_path / "book.txt", "".join(lines)))], tmp_path / "data", SMALL)
    train, val = (
        "".join(documents_of(tmp_path / "data", name)).splitlines(True) for name in ("train", "val")
    )
    assert sorted(train + val) == sorted(lines) and 0.02 < len(val) / len(lines) < 0.1


def test_val_text_reaches_neither_training_nor_the_tokenizer(notes, tmp_path):
    secret = "zqzq " * 500
    held = write_tree(notes / "held", {"a.txt": secret, "also_in_training.txt": NOTES[0]})
    prepare([str(notes)], tmp_path / "data", Preparing(val=(str(held),), vocab_size=300))
    assert sorted(documents_of(tmp_path / "data", "val")) == sorted([secret, NOTES[0]])
    assert sorted(documents_of(tmp_path / "data", "train")) == sorted(NOTES[1:])
    assert len(Dataset.open(tmp_path / "data").tokenizer.encode("zq")) == 2


def test_the_tokenizer_learns_from_the_whole_corpus(tmp_path, monkeypatch):
    monkeypatch.setattr("snuglm.data.text.prepare.sample_bytes", lambda size: 5000)
    rows = [f"{'early' if number < 900 else 'wxyz'} " * 20 + str(number) for number in range(1000)]
    prepare([str(write(tmp_path / "a.jsonl", as_jsonl(rows)))], tmp_path / "data", SMALL)
    assert len(Dataset.open(tmp_path / "data").tokenizer.encode(" wxyz")) == 1


def test_fast_ids_equal_the_librarys_whole_or_in_pieces(code_tokenizer):
    library = tokenizers.Tokenizer.from_str(code_tokenizer.definition)
    library.encode_special_tokens = True
    encoder, pick = Encoder(code_tokenizer), random.Random(0)
    assert encoder.fast is not None and set(RESERVED) == set(code_tokenizer.special_ids)
    for text in [*CODE, ODD, *("".join(pick.choices([*ODD, " a"], k=3000)) for _ in range(20))]:
        expected = [code_tokenizer.start_id, *library.encode(text).ids]
        assert encoder.encode([Document(text)]).tolist() == expected
        assert encoder.encode(list(split_document([text], 200))).tolist() == expected
        assert expected.count(code_tokenizer.start_id) == 1 and code_tokenizer.decode(expected) == text


def test_our_tokenizer_compresses_as_well_as_the_librarys_trainer(code_tokenizer):
    library = tokenizers.Tokenizer(tokenizers.models.BPE())
    library.pre_tokenizer = pre_tokenizer()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=1197, initial_alphabet=alphabet, show_progress=False)
    library.train_from_iterator([*CODE, ODD * 20], trainer)
    text = "".join(CODE)
    assert len(code_tokenizer.encode(text)) == pytest.approx(len(library.encode(text).ids), rel=0.01)


def test_ids_above_65535_from_a_foreign_tokenizer_are_stored_whole(tmp_path):
    vocab = {f"w{number}": number for number in range(70_000)} | {"</s>": 70_000}
    foreign = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, unk_token="w0"))
    foreign.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    options = Preparing(val=(str(write(tmp_path / "val.txt", "w1")),))
    source = str(write(tmp_path / "a.txt", "w69999 w65536 w7"))
    prepare(
        [source], tmp_path / "data", options, tokenizer=Tokenizer(foreign.to_str(), {"eos_token": "</s>"})
    )
    assert Dataset.open(tmp_path / "data").train.read(0, 4).tolist() == [70_000, 69_999, 65_536, 7]


def test_vocabulary_follows_the_text_and_max_mb_stops_reading(notes, tmp_path):
    sizes = [default_vocab_size(10**power) for power in range(4, 12)]
    assert sizes == sorted(sizes) and sizes[0] < 1000 and sizes[-1] > 30_000
    result = prepare([str(notes)], tmp_path / "data", Preparing(max_mb=0.01), max_vocab=280)
    assert (result.bytes, result.vocab_size) == (10_000, 280)


def test_reads_cross_shards(notes, tmp_path, monkeypatch):
    whole = Dataset.open(prepare([str(notes)], tmp_path / "one", SMALL).path)
    monkeypatch.setattr(shards, "SHARD_TOKENS", 1000)
    split = Dataset.open(prepare([str(notes)], tmp_path / "many", SMALL).path)
    assert split.fingerprint == whole.fingerprint and len(split.files()) > len(whole.files()) + 5
    assert split.train.read(990, 2500).tolist() == whole.train.read(990, 2500).tolist()


@pytest.mark.skipif(os.name == "nt", reason="needs sparse files")
def test_a_hundred_gigabytes_open_at_once(notes, tmp_path):
    out = prepare([str(notes)], tmp_path / "data", SMALL).path
    manifest = json.loads((out / "manifest.json").read_text())
    del manifest["content_sha256"]
    write(out / ".blocks" / f"{'0' * 64}.crc", zlib.crc32(bytes(2**14)).to_bytes(4, "little") * 2**14)
    for number in range(1, 400):
        name = f"train-{number:05}.bin"
        os.truncate(write(out / name, b""), 2**28)
        manifest["files"][name] = {"bytes": 2**28, "sha256": "0" * 64}
        manifest["train"]["shards"].append(name)
    (out / "manifest.json").write_text(json.dumps(manifest))
    tracemalloc.start()
    began = time.process_time()
    (dataset := Dataset.open(out)).verify()
    train = dataset.train
    last = train.read(train.tokens - 1024, 1024)
    seconds, peak = time.process_time() - began, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    for path in out.glob("*.bin"):
        path.unlink()
    assert train.tokens > 50e9 and len(last) == 1024 and seconds < 2 and peak < 4e7


@pytest.mark.parametrize("trust_above", [0, 10**9], ids=["by times", "by content"])
def test_a_rerun_reuses_repairs_or_refuses(notes, monkeypatch, trust_above):
    monkeypatch.setattr("snuglm.data.text.prepare.TRUST_STAMP_BYTES", trust_above)
    out = notes / "data"
    first, again = prepare([str(notes)], out, SMALL), prepare([str(notes)], out, SMALL)
    assert again.reused and (again.fingerprint, again.documents) == (first.fingerprint, 60)

    write(out / "mine.txt", "the user's")
    os.truncate(out / "train-00000.bin", 10)
    with pytest.raises(Damaged, match="train-00000"):
        Dataset.open(out)
    assert prepare([str(notes)], out, SMALL).fingerprint == first.fingerprint
    assert (out / "mine.txt").read_text() == "the user's"

    with pytest.raises(UserError, match="--vocab-size 300"):
        prepare([str(notes)], out, Preparing(vocab_size=290))
    write(notes / "new.txt", "More text.")
    with pytest.raises(UserError, match="has changed"):
        prepare([str(notes)], out, SMALL)
    Dataset.open(out).verify()


def test_refusals_leave_everything_as_it_was(notes, tmp_path):
    before = sorted(tmp_path.rglob("*"))
    occupied = snug("prepare", notes / "0.txt", "--out", notes)
    assert occupied.code == 2 and "not prepared data" in occupied.err
    nothing = snug("prepare", notes, "--exclude", "*.txt", "--out", tmp_path / "data")
    assert nothing.code == 2 and "no text" in nothing.err and "--exclude" in nothing.err
    assert sorted(tmp_path.rglob("*")) == before


def test_the_current_folder_is_not_replaced(notes, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    assert "--out data" in snug("prepare", notes, "--out", ".").err


def test_the_command_reuses_a_tokenizer(notes, tmp_path):
    first = snug("prepare", notes, "--out", tmp_path / "a", "--json").json
    second = snug("prepare", notes, "--out", tmp_path / "b", "--tokenizer", tmp_path / "a", "--json").json
    assert second["fingerprint"] == first["fingerprint"]
    assert "--tokenizer" in snug("prepare", notes, "--out", tmp_path / "b").err


def test_a_flipped_bit_and_a_newer_format_are_caught(notes, tmp_path):
    out = prepare([str(notes)], tmp_path / "data", SMALL).path
    raw = bytearray((out / "val-00000.bin").read_bytes())
    raw[9] ^= 1
    write(out / "val-00000.bin", bytes(raw))
    with pytest.raises(Damaged, match="altered"):
        Dataset.open(out).verify()
    write(
        out / "manifest.json", json.dumps(json.loads((out / "manifest.json").read_text()) | {"version": 99})
    )
    with pytest.raises(UserError, match="newer snuglm"):
        Dataset.open(out)


# Runs the command, and kills the process outright on the first call of the function named.
KILLED_AT = """
import os, pkgutil, signal, sys
from snuglm.cli.main import run
owner, _, name = sys.argv[1].rpartition(".")
setattr(pkgutil.resolve_name(owner), name, lambda *a, **k: os.kill(os.getpid(), signal.SIGKILL))
run(sys.argv[2:])
"""
POINTS = [f"snuglm.data.text.prepare.{name}" for name in ("train_tokenizer", "write_manifest")]
POINTS += ["snuglm.data.text.shards.write_versioned", "snuglm.data.text.prepare._result"]


@pytest.mark.skipif(os.name == "nt", reason="needs signals")
@pytest.mark.parametrize("point", [*POINTS, "SIGKILL", "SIGTERM", "SIGINT"])
def test_a_kill_leaves_all_or_nothing_and_the_rerun_finishes(notes, tmp_path, point):
    expected = prepare([str(notes)], tmp_path / "unbroken", SMALL).fingerprint
    out = tmp_path / "work" / "data"
    flags = ["--out", str(out), "--vocab-size", "300"]
    if point in POINTS:
        killed = subprocess.run(
            [sys.executable, "-c", KILLED_AT, point, "prepare", notes, *flags], timeout=60
        )
        assert killed.returncode == -signal.SIGKILL
    else:
        # A shell starts background jobs with SIGINT ignored, and their children inherit that.
        heed = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        command = [*SNUG, "prepare", "-", *flags]
        with subprocess.Popen(command, stdin=subprocess.PIPE, preexec_fn=heed) as process:
            process.stdin.write(prose(0).encode() * 1000)  # Far more than a pipe holds, so reading has begun.
            process.send_signal(getattr(signal, point))
        assert process.returncode in (-getattr(signal, point), 128 + getattr(signal, point))
    assert out.exists() == point.endswith("_result")
    assert snug("prepare", notes, *flags, "--json").json["fingerprint"] == expected
    assert os.listdir(out.parent) == ["data"]


@pytest.mark.skipif(os.name == "nt", reason="needs a limit on file size")
def test_a_full_disk_is_named_and_leaves_nothing(tmp_path):
    import resource

    source = write(tmp_path / "book.txt", prose(0, 9000))
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))  # noqa: E731
    outcome = snug_process("prepare", source, "--out", tmp_path / "data", preexec_fn=limit)
    assert outcome.code == 1 and "Free some space" in outcome.err
    assert os.listdir(tmp_path) == ["book.txt"]


@pytest.mark.parametrize(
    "damage",
    [
        {"vocab_size": "many"},
        {"origin": None},
        {"files": {}},
        {"files": {"../a.bin": {"bytes": 0, "sha256": "0" * 64}}},
    ],
)
def test_a_manifest_of_the_wrong_shape_is_called_damaged(notes, tmp_path, damage):
    path = prepare([str(notes)], tmp_path / "data", SMALL).path / "manifest.json"
    write(path, json.dumps(json.loads(path.read_text()) | damage))
    with pytest.raises(Damaged, match=r"manifest\.json is damaged"):
        Dataset.open(path.parent)
