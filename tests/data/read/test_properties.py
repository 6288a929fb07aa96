"""Seeded round trips, splitting and fuzzing."""

import bz2
import gzip
import json
import lzma
import random

import pytest
import zstandard
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from reading_support import ROWS, as_csv, as_jsonl, as_parquet, as_tar, as_xlsx, as_zip, records, texts, write

from snuglm.core.errors import UserError
from snuglm.data.read.formats import streams
from snuglm.data.read.splitting import split_document

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
awkward = st.sampled_from(
    [*",;|\t\"'\n\\ {}[]", "\r\n", "\r", "\u2028", "é", "猫", "😀", "word", "12", "text"]
)
any_text = st.lists(awkward | st.characters(exclude_categories=["Cs", "Cc"]), max_size=30).map("".join)
documents = st.lists(any_text.map("A b{}".format), min_size=1, max_size=6)
WRITERS = {
    "a.jsonl": lambda rows: as_jsonl(rows, ensure_ascii=False),
    "a.json": lambda rows: json.dumps({"data": rows}, indent=1),
    "a.csv": as_csv,
    "semicolons.csv": lambda rows: as_csv(rows, delimiter=";"),
    "a.tsv": lambda rows: as_csv(rows, delimiter="\t"),
}


def plain_line_ends(text):
    return text.replace("\r\n", "\n").replace("\r", "\n")


@pytest.mark.parametrize("name", WRITERS)
@seeded
@given(
    documents,
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from([bytes, gzip.compress]),
    st.integers(32, 99),
)
def test_records_round_trip_wherever_the_chunks_end(
    tmp_path, monkeypatch, name, originals, encoding, pack, chunk
):
    monkeypatch.setattr(streams, "CHUNK_BYTES", chunk)
    rows = [{"id": number, "text": text} for number, text in enumerate(originals)]
    path = write(tmp_path / name, pack(WRITERS[name](rows).encode(encoding)))
    assert texts(path) == [plain_line_ends(text) for text in originals]


@seeded
@given(any_text, st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]), st.integers(4, 40))
def test_text_round_trips_wherever_the_chunks_end(tmp_path, monkeypatch, text, encoding, chunk):
    monkeypatch.setattr(streams, "CHUNK_BYTES", chunk)
    assert texts(write(tmp_path / "a.md", f"A{text}".encode(encoding))) == [plain_line_ends(f"A{text}")]


@seeded
@given(st.lists(any_text, max_size=12), st.integers(1, 40))
def test_pieces_are_bounded_lose_nothing_and_ignore_the_chunks(chunks, size):
    chunks = ["A", *chunks]
    pieces = list(split_document(chunks, size))
    assert pieces == list(split_document(["".join(chunks)], size))
    assert "".join(piece.text for piece in pieces) == "".join(chunks)
    assert [piece.continues for piece in pieces] == [False] + [True] * (len(pieces) - 1)
    assert all(0 < len(piece.text) <= 2 * size for piece in pieces)


JSONL = as_jsonl(ROWS).encode()
SEEDS = {name: writer(ROWS).encode() for name, writer in WRITERS.items()} | {
    "a.txt": as_csv(ROWS).encode("utf-16"),
    "b.txt": as_csv(ROWS).encode("cp1252"),
    "b.json": json.dumps({"columns": ["text"], "data": [["a b"]], "x": {"0": {"role": "user"}}}).encode(),
    "a.gz": gzip.compress(JSONL, mtime=0),
    "a.bz2": bz2.compress(JSONL),
    "a.xz": lzma.compress(JSONL),
    "a.zst": zstandard.compress(JSONL),
    "a.zip": as_zip({"d/a.jsonl": JSONL, ".gitignore": "*.log\n[a-z]x"}),
    "a.tar": as_tar({"d/a.jsonl": JSONL, ".gitignore": "*.log\n[a-z]x"})[:3072],
    "a.parquet": as_parquet(ROWS),
    "a.xlsx": as_xlsx(data=[["text"], ["some words"]]),
}
SPLICES = [
    *(bytes([byte]) for byte in b'"\\{}[],:\n\r\t\0\xff\xe9'),
    b"null",
    b"1e999",
    b"\\ud800",
    b"[]",
    b"{}",
]


def mutated(content, pick):
    for _ in range(pick.randint(1, 4)):
        at = pick.randrange(len(content) + 1)
        middle = pick.choice(
            [b"", pick.randbytes(1), pick.choice(SPLICES), content[pick.randrange(at + 1) :][:40]]
        )
        content = content[:at] + middle + content[at + pick.choice([0, len(middle), len(middle), 9, 10**6]) :]
    return content


@pytest.mark.parametrize("name", SEEDS)
def test_fuzzed_files_fail_only_with_our_own_errors(tmp_path, name, rounds=100):
    pick, refused = random.Random(name), 0
    for _ in range(rounds):
        path = write(tmp_path / name, mutated(SEEDS[name], pick))
        for read in (texts, records):
            try:
                json.dumps(read(path), ensure_ascii=False, default=repr).encode()
            except UserError as error:
                assert name in str(error)
                refused += 1
    assert refused
