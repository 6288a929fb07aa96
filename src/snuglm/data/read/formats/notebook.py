"""The source of a Jupyter notebook's cells, without their outputs."""

import re
from collections.abc import Iterator

from snuglm.data.read.files import JSON_LINES_SUFFIXES
from snuglm.data.read.open_file import OpenFile

_PASTED_IMAGE = re.compile(r"data:[\w.+-]+/[\w.+-]+;base64,[A-Za-z0-9+/=]+")


def is_notebook(file: OpenFile) -> bool:
    if file.suffix in JSON_LINES_SUFFIXES:
        return False
    return file.suffix == "ipynb" or {"cells[].cell_type", "cells[].source"} <= file.json_keys


def read_notebook(file: OpenFile) -> Iterator[str]:
    sources = []
    # Before version 4, cells lay in worksheets and their code was called input.
    for number, (cell, _) in enumerate(file.json_values("cells[]", "worksheets[].cells[]"), start=1):
        source, pasted = "".join(cell.get("source") or cell.get("input") or ""), 0
        if cell.get("cell_type") != "code":
            source, pasted = _PASTED_IMAGE.subn("", source)
        if pasted or cell.get("attachments"):
            file.leave_out(f"cell {number}", "an image in a document")
        if cell.get("outputs"):
            file.leave_out(f"cell {number}", "the output of a notebook's cell")
        if source.strip():
            sources.append(source)
    yield "\n\n".join(sources)
