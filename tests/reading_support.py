"""Helpers for the tests of the readers."""

import csv
import io
import json
import tarfile
import zipfile

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from snuglm.config.reading import Reading
from snuglm.core.errors import UserError
from snuglm.data.read.log import ReadLog
from snuglm.data.read.readers import read_documents, read_records

TEXTS = [
    "The café opens at nine, and closes at five.",
    'She said "no";\tthen she left.\nA second line – it’s longer.',
    "  Spaces at both ends stay.  ",
    "Prices: 5 €, £4 | and so on.",
]
ROWS = [{"id": number, "text": text, "lang": "en"} for number, text in enumerate(TEXTS)]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_tree(root, files):
    for name, content in files.items():
        write(root / name, content)
    return root


def survey(*sources, **reading):
    """The whole documents of some sources, the reasons for skipping by file name, and the notices."""
    notices, documents = [], []
    log = ReadLog(notices.append)
    for text, continues in read_documents(list(map(str, sources)), Reading(**reading), log=log):
        documents.append(documents.pop() + text if continues else text)
    skipped = {item.path.removeprefix(f"{sources[0]}/"): item.reason for item in log.skipped}
    return documents, skipped, "\n".join(notice.text for notice in notices)


def texts(*sources, **reading):
    return survey(*sources, **reading)[0]


def records(source, **reading):
    return [record.fields for record in read_records([str(source)], Reading(**reading))]


def refusal(*sources, **reading):
    with pytest.raises(UserError) as caught:
        texts(*sources, **reading)
    return str(caught.value)


def as_jsonl(rows, **options):
    return "".join(json.dumps(row, **options) + "\n" for row in rows)


def as_csv(rows, **options):
    out = io.StringIO()
    writer = csv.DictWriter(out, list(rows[0]), **options)
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


def as_xlsx(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
    book.save(out := io.BytesIO())
    return out.getvalue()


def as_parquet(rows, **options):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), out := io.BytesIO(), **options)
    return out.getvalue()


def as_zip(files):
    with zipfile.ZipFile(out := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return out.getvalue()


def as_tar(files):
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            raw = content.encode() if isinstance(content, str) else content
            entry = tarfile.TarInfo(name)
            entry.size = len(raw)
            archive.addfile(entry, io.BytesIO(raw))
    return out.getvalue()
