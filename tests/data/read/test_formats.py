"""The same texts, saved in every way, come back the same."""

import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import sys

import openpyxl
import pyarrow
import pyarrow.ipc
import pytest
import zstandard
from reading_support import (
    ROWS,
    TEXTS,
    as_csv,
    as_jsonl,
    as_parquet,
    as_tar,
    as_xlsx,
    as_zip,
    records,
    refusal,
    survey,
    texts,
    write,
)

from snuglm.core.errors import UserError
from snuglm.data.read import unpacking
from snuglm.data.read.formats import json_records
from snuglm.data.read.formats.base import Record
from snuglm.data.read.formats.registry import Format
from snuglm.data.read.readers import read_records

JSONL, CSV, TSV = as_jsonl(ROWS), as_csv(ROWS), as_csv(ROWS, delimiter="\t")
CELLS = [list(ROWS[0]), *(list(row.values()) for row in ROWS)]
PARQUET, XLSX = as_parquet(ROWS, row_group_size=3), as_xlsx(data=CELLS)
TURNS = [{"role": "user", "content": "Say hello."}, {"role": "assistant", "content": "Hello there."}]


def as_arrow(open_writer):
    table = pyarrow.Table.from_pylist(ROWS)
    with open_writer(out := io.BytesIO(), table.schema) as writer:
        writer.write_table(table)
    return out.getvalue()


FORMS = {
    "lines.jsonl": JSONL,
    "lines.json": JSONL,
    "lines.txt": JSONL,
    "lines.csv": JSONL,
    "no_extension": JSONL,
    "CAPITALS.JSONL": JSONL,
    "mark.jsonl": "\ufeff" + JSONL,
    "joined.jsonl": "".join("\ufeff" + as_jsonl([row]) for row in ROWS),
    "blank_lines.jsonl": "\n" + JSONL.replace("\n", "\r\n  \r\n"),
    "utf16.jsonl": as_jsonl(ROWS, ensure_ascii=False).encode("utf-16"),
    "keys.jsonl": as_jsonl({" Text ": text} for text in TEXTS),
    "nulls.jsonl": as_jsonl([{"text": None}, *ROWS, {"text": ""}, {"id": 9}, {"text": float("nan")}, None]),
    "crlf_within.jsonl": as_jsonl({"text": text.replace("\n", "\r\n")} for text in TEXTS),
    "strings.jsonl": as_jsonl(TEXTS),
    "other_name.jsonl": as_jsonl(
        {"url": "https://example.org/" + "a" * 99, "wording": text} for text in TEXTS
    ),
    "title_and_body.jsonl": as_jsonl({"title": "A title of some length", "body": text} for text in TEXTS),
    "array.json": json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS),
    "strings.json": json.dumps(TEXTS),
    "last_comma.json": json.dumps(ROWS)[:-1] + ",]",
    "objects.json": "".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": 2, "tags": ["a", "b"], "posts": ROWS}),
    "search.json": json.dumps({"query": "cats", "content": "A summary.", "results": ROWS}),
    "wrapped_twice.json": json.dumps({"response": {"count": 4, "docs": ROWS}}),
    "viewer.json": json.dumps({"features": [{"name": "text"}], "rows": [{"row": row} for row in ROWS]}),
    "by_id.json": json.dumps({f"post-{row['id']}": row for row in ROWS}),
    "by_column.json": json.dumps({"id": [0, 1, 2, 3], "text": TEXTS}),
    "pandas_columns.json": json.dumps({"text": dict(enumerate(TEXTS)), "n": dict(enumerate(range(4)))}),
    "pandas_split.json": json.dumps({"columns": CELLS[0], "index": [0, 1, 2, 3], "data": CELLS[1:]}),
    "plain.csv": CSV,
    "table.txt": CSV,
    "tabs.txt": TSV,
    "tabs.tsv": TSV,
    "tabs.csv": TSV,
    "export.xls": TSV,
    "unicode_text.txt": TSV.encode("utf-16"),
    "excel.csv": CSV.encode("utf-8-sig"),
    "windows.csv": CSV.encode("cp1252"),
    "old_mac.csv": CSV.replace("\r\n", "\r"),
    "dos.csv": CSV + "\x1a",
    "semicolons.csv": as_csv(ROWS, delimiter=";"),
    "pipes.csv": as_csv(ROWS, delimiter="|"),
    "sep_line.csv": "sep=;\r\n" + as_csv(ROWS, delimiter=";"),
    "quoted.csv": as_csv(ROWS, quoting=csv.QUOTE_ALL),
    "spaced.csv": as_csv(ROWS, quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "title.csv": "Text,,\r\nExported on,2024-05-01,\r\n,,\r\n" + CSV,
    "title.txt": "Survey export\n\n" + TSV,
    "fenced.csv": "```csv\n" + as_csv([{"text": text, "id": "x"} for text in TEXTS]) + "```\n",
    "header_case.csv": CSV.replace("id,text,lang", "ID, TEXT ,Lang"),
    "empty_rows.csv": CSV.replace("en\r\n", "en\r\n\r\n,,\r\n  \r\n"),
    "last_separator.csv": CSV.replace("\r\n", ",\r\n"),
    "joined.csv": as_csv(ROWS[:2]) + as_csv(ROWS[2:]),
    "index_column.csv": CSV.replace("id,text,lang", ",wording,lang"),
    "no_header.csv": CSV.partition("\r\n")[2],
    "one_column.csv": as_csv([{"text": text} for text in TEXTS]),
    "book.xlsx": XLSX,
    "book_misnamed.csv": XLSX,
    "title.xlsx": as_xlsx(data=[["Reviews, May"], [], *CELLS[:2], [None], *CELLS[2:]]),
    "sheets.xlsx": as_xlsx(about=[["Read me first"]], a=CELLS[:3], hidden=CELLS, b=[CELLS[0], *CELLS[3:]]),
    "table.parquet": PARQUET,
    "bytes.parquet": as_parquet([{"text": text.encode(), "image": b"\xff\xd8"} for text in TEXTS]),
    "stream.arrow": as_arrow(pyarrow.ipc.new_stream),
    "file.arrow": as_arrow(pyarrow.ipc.new_file),
    "a.jsonl.gz": gzip.compress(JSONL.encode()),
    "a.csv.bz2": bz2.compress(CSV.encode()),
    "a.tsv.xz": lzma.compress(TSV.encode()),
    "a.jsonl.zst": zstandard.compress(JSONL.encode()),
    "frames.jsonl.zst": b"".join(zstandard.compress(as_jsonl([row]).encode()) for row in ROWS),
    "members.jsonl.gz": b"".join(gzip.compress(as_jsonl([row]).encode()) for row in ROWS),
    "compressed_misnamed.jsonl": gzip.compress(JSONL.encode()),
    "not_compressed.jsonl.gz": JSONL,
    "a.parquet.gz": gzip.compress(PARQUET),
    "a.zip": as_zip(
        {"data/b.csv": as_csv(ROWS[2:]), "data/a.jsonl": as_jsonl(ROWS[:2]), "__MACOSX/._a": "x"}
    ),
    "book.zip": as_zip({"book.xlsx": XLSX}),
    "texts.tar": as_tar({f"./{number}.txt": text for number, text in enumerate(TEXTS)}),
    "a.tgz": gzip.compress(as_tar({"a.parquet": PARQUET})),
    "nested.tar.zst": zstandard.compress(as_tar({"a.zip": as_zip({"a.tar": as_tar({"a.csv": CSV})})})),
    "odd [1] *? é 表 #%.csv": CSV,
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_texts(tmp_path, name):
    assert texts(write(tmp_path / name, FORMS[name])) == TEXTS


@pytest.mark.parametrize("name", ["wrapped.json", "wrapped_twice.json", "viewer.json", "array.json"])
def test_long_json_streams_to_the_same_texts(tmp_path, monkeypatch, name):
    monkeypatch.setattr(json_records, "WHOLE_CHARS", 100)
    monkeypatch.setattr("snuglm.data.read.formats.streams.CHUNK_BYTES", 16)
    assert texts(write(tmp_path / name, FORMS[name])) == TEXTS


@pytest.mark.parametrize(
    "text",
    [
        "Well, she said, come in.\nNo, he said, not today.\nThen, at last, he left.\n",
        "Text, like music, takes practice.\nSo, they say, does cooking.\n",
        "text\nis a word that stands alone on the first line\n",
        "Question, answer\nand question again: that is how the evening went.\nNobody minded.\n",
        "| question | answer |\n|---|---|\n| why | because |\n",
        "[1] Smith, 1990.\n[2] Jones, 1991.\n",
        '{"status": "ok"} is what the server answers.\n',
        '["Hello"] she typed.\n',
        "BZh9 is how bzip2 files start.\n",
        "PAR1 is a receptor.\n",
    ],
)
def test_prose_stays_prose(tmp_path, text):
    assert texts(write(tmp_path / "notes.txt", text)) == [text]


@pytest.mark.parametrize("form", [as_csv, as_jsonl, as_parquet])
def test_very_long_cells(tmp_path, form):
    rows = [{"text": 'A "long" cell, with lines.\n' * 40_000, "id": 1}, {"text": "A short one.", "id": 2}]
    name = form.__name__.replace("_", ".")
    assert texts(write(tmp_path / name, form(rows))) == [row["text"] for row in rows]


def test_tsv_and_single_columns_that_were_written_without_quoting(tmp_path):
    lines = ['"Stop," he said.', '"An open quote', 'A 5" nail, and more.']
    tsv = "id\ttext\n" + "".join(f"1\t{line}\n" for line in lines)
    assert texts(write(tmp_path / "a.tsv", tsv)) == lines
    assert texts(write(tmp_path / "a.csv", "text\n" + "\n".join(lines))) == lines
    late = "id\ttext\n" + "1\tplain words\n" * 100 + tsv.partition("\n")[2]
    assert texts(write(tmp_path / "late.tsv", late))[100:] == lines


def test_several_candidate_columns_are_listed_and_a_flag_settles_it(tmp_path):
    path = write(tmp_path / "a.csv", "Id,English,French\n1,Good morning all,Bonjour tout le monde\n")
    message = refusal(path)
    assert "a.csv" in message and "id, english, french" in message and "--text-field" in message
    assert texts(path, text_field=" FRENCH") == ["Bonjour tout le monde"]
    assert texts(path, text_field="english,french") == ["Good morning all\nBonjour tout le monde"]
    assert texts(path, records=False) == [path.read_text()]
    assert "id, english, french" in refusal(path, text_field="german")


def test_chat_data_is_not_half_read(tmp_path):
    pairs = write(tmp_path / "a.jsonl", as_jsonl([{"question": "What is six times seven?", "answer": 42}]))
    assert "snug sft" in refusal(pairs)
    assert texts(pairs, text_field="question,answer") == ["What is six times seven?\n42"]
    assert "snug sft" in refusal(write(tmp_path / "b.json", json.dumps({"messages": TURNS})))


def test_several_lists_are_named_and_a_flag_settles_it(tmp_path):
    path = write(tmp_path / "a.json", json.dumps({"train": ROWS[:3], "test": ROWS[3:]}))
    assert "train, test" in refusal(path) and "--json-key" in refusal(path)
    assert texts(path, json_key="test") == TEXTS[3:]


def test_details_are_not_mistaken_for_the_text(tmp_path):
    paper = {"abstract": "Many words here. " * 9, "authors": [{"name": "Ann Lee"}]}
    assert texts(write(tmp_path / "a.json", json.dumps(paper))) == [paper["abstract"]]
    squad = {"data": [{"title": "A title", "paragraphs": [{"context": "Many words here. " * 9}]}]}
    assert "title, paragraphs" in refusal(write(tmp_path / "b.json", json.dumps(squad)))


def test_choices_and_empty_records_are_reported(tmp_path):
    _, _, notices = survey(write(tmp_path / "a.jsonl", as_jsonl([{"story": "Once upon"}, {"story": None}])))
    assert "column 'story'" in notices and "a.jsonl line 2" in notices


def test_half_a_surrogate_pair_is_replaced(tmp_path):
    assert texts(write(tmp_path / "a.jsonl", '{"text": "cut \\ud83d, whole \\ud83d\\ude00"}')) == [
        "cut \ufffd, whole 😀"
    ]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", JSONL + '{"text": "open\n' + JSONL, "a.jsonl line 5"),
        ("a.jsonl", JSONL + '{"text": "no brace"\n' + JSONL, "a.jsonl line 5"),
        ("a.txt", JSONL + "{'text': 'Python'}\n", "a.txt line 5"),
        ("a.jsonl", JSONL * 5000 + "oops\n", "a.jsonl line 20001"),
        ("a.jsonl", JSONL + '{"text": {"a": [{}]}}\n', "a.jsonl line 5"),
        ("a.json", json.dumps(ROWS, indent=1)[:-2], "a.json line 21"),
        ("a.json", "Just some words.", "--no-records"),
        ("a.csv", 'id,text\n1,"two\nlines"\n2,"never closed\n3,more\n', "a.csv line 4"),
        ("a.csv", "id,text\n1,one cell\n2,a comma, unquoted\n3,fine\n", "a.csv line 3"),
        ("a.csv", "x,y\n1,2\n", "x, y"),
        ("a.csv", "text,Text\nsome words,other words\n", "text (2)"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-9], "not a whole gzip"),
        ("a.jsonl.zst", zstandard.compress(JSONL.encode())[:-9], "not a whole zstd"),
        ("a.tar", FORMS["texts.tar"][:520], "not a whole tar"),
        ("a.zip", FORMS["a.zip"][:-30], "not a whole zip"),
        ("a.parquet", PARQUET[:-9], "not a whole Parquet"),
    ],
    ids=range(16),
)
def test_faults_name_the_file_and_the_place(tmp_path, name, content, expected):
    message = refusal(write(tmp_path / name, content))
    assert name in message and expected in message


@pytest.mark.parametrize(
    "content",
    [
        as_jsonl([{"Messages": TURNS}]),
        json.dumps({"data": [{"messages": TURNS}]}),
        json.dumps([TURNS]),
        json.dumps(TURNS),
    ],
    ids=["alone", "wrapped", "lists", "bare"],
)
def test_a_conversation_is_one_record(tmp_path, content):
    assert records(write(tmp_path / "a.json", content)) == [{"messages": TURNS}]


def test_records_have_folded_keys_plain_line_ends_and_places(tmp_path):
    path = write(tmp_path / "a.csv", 'Title\n\n Question ,ANSWER\n"One\r\ntwo?",="007"\nShort\n')
    assert [(record.fields, record.place) for record in read_records([str(path)])] == [
        ({"question": "One\ntwo?", "answer": "007"}, f"{path} line 4"),
        ({"question": "Short", "answer": ""}, f"{path} line 6"),
    ]
    nested = write(tmp_path / "a.jsonl", as_jsonl([{"a": [{"b": "x\r\ny"}]}] * 2))
    assert records(nested) == [{"a": [{"b": "x\ny"}]}] * 2
    with pytest.raises(UserError, match="no records"):
        records(write(tmp_path / "a.txt", "Only prose, with a comma.\n"))


def test_workbook_cells_read_as_excel_shows_them(tmp_path):
    book = openpyxl.Workbook()
    values = [42, 42.0, 0.1 + 0.2, True, datetime.datetime(2024, 1, 31), "#N/A", "a_x000D_\nb", 0.25]
    for row in [["Question", "Answer"], *(["What?", value] for value in values)]:
        book.active.append(row)
    book.active["B9"].number_format = "0%"
    book.save(tmp_path / "a.xlsx")
    answers = [row["answer"] for row in records(tmp_path / "a.xlsx")]
    assert answers == ["42", "42", "0.3", "TRUE", "2024-01-31", "", "a\nb", "25%"]


def test_a_missing_library_is_named_with_its_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    assert "pip install" in refusal(write(tmp_path / "a.parquet", PARQUET))


def test_a_new_format_is_a_function_and_a_line_in_the_table(tmp_path, monkeypatch):
    def read_shouting(file):
        yield Record({"text": "".join(file.text().chunks).upper()}, file.name)

    table = [*unpacking.FORMATS, Format(read_shouting, suffixes=("shout",))]
    monkeypatch.setattr(unpacking, "FORMATS", table)
    packed = as_tar({"a.shout.gz": gzip.compress(b"come in"), "b.txt": "go out"})
    assert texts(write(tmp_path / "a.tar", packed)) == ["COME IN", "go out"]
