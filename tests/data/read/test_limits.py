"""Past a stated limit the refusal is quick and clear, and below it memory stays flat."""

import bz2
import gzip
import json
import tracemalloc

import pytest
import zstandard
from reading_support import as_parquet, as_zip, refusal, texts, write

from snuglm.data.read.formats import base
from snuglm.data.read.readers import read_documents

MEGABYTE = b"all work and no play " * 50_000


@pytest.mark.parametrize(("name", "opening"), [("a.jsonl", b'{"text": "'), ("a.csv", b'id,text\n1,"')])
def test_a_record_over_the_limit(tmp_path, name, opening):
    path = write(tmp_path / name, opening + MEGABYTE * (base.RECORD_CHARS // len(MEGABYTE) + 2))
    message = refusal(path)
    path.unlink()
    assert f"{name} line" in message and f"{base.RECORD_CHARS:,} characters" in message


@pytest.mark.parametrize("depth", [base.JSON_DEPTH, 100_000])
def test_json_nested_too_deeply(tmp_path, depth):
    def nested(levels):
        return write(
            tmp_path / "a.jsonl", f'{{"text": "a b"}}\n{{"text": "c d", "x": {"[" * levels}{"]" * levels}}}'
        )

    assert f"line 2 nests JSON more than {base.JSON_DEPTH}" in refusal(nested(depth))
    assert texts(nested(base.JSON_DEPTH - 1)) == ["a b", "c d"]


def test_a_bomb_is_refused_long_before_its_end(tmp_path):
    path = write(tmp_path / "a.txt.zst", zstandard.compress(MEGABYTE * 20) * 500)
    size = 0
    with pytest.raises(base.UserError, match=f"{base.EXPANSION_RATIO} times"):
        for document in read_documents([str(path)]):
            size += len(document.text)
    assert size <= 3 * base.EXPANSION_FLOOR


BOMBS = {
    "a.bz2": lambda: bz2.compress(b"a" * 10**6) * 8,
    "a.gz.gz": lambda: gzip.compress(gzip.compress(MEGABYTE) * 8),
    "a.zip": lambda: as_zip({"a.txt": b"a" * 8 * 10**6}),
    "many.zip": lambda: as_zip({f"{number}.zst": zstandard.compress(MEGABYTE) for number in range(8)}),
    "a.parquet": lambda: as_parquet([{"text": "a b " * 10_000}] * 200, compression="zstd"),
}


@pytest.mark.parametrize("name", BOMBS)
def test_every_kind_of_packing_is_limited(tmp_path, monkeypatch, name):
    monkeypatch.setattr("snuglm.data.read.formats.streams.EXPANSION_FLOOR", 2 * 10**6)
    assert "decompression limit" in refusal(write(tmp_path / name, BOMBS[name]()))


def test_packing_without_end(tmp_path):
    content = b"words"
    for _ in range(base.CONTAINER_DEPTH + 1):
        content = as_zip({"a.zip": content})
    assert "layers" in refusal(write(tmp_path / "a.zip", content))


LARGE = {
    "one_line.txt": lambda: MEGABYTE * 40,
    "no_spaces.txt": lambda: b"x" * 12 * 10**6,
    "wrapped.json": lambda: json.dumps({"data": [{"text": "some words " * 900}] * 6000}),
    "a.csv": lambda: "text\n" + ("some words " * 900 + "\n") * 2000,
}


@pytest.mark.parametrize("name", LARGE)
def test_large_files_stream(tmp_path, name):
    path = write(tmp_path / name, LARGE[name]())
    tracemalloc.start()
    size = sum(len(document.text) for document in read_documents([str(path)]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert size > 0.99 * path.stat().st_size and peak < 0.7 * size
    path.unlink()
