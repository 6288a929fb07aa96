"""Prepared data stays usable when the same files would now be read another way."""

import functools
import sys

import pytest
from document_support import as_pdf
from reading_support import write, write_tree
from support import prose

from snuglm.config.reading import Preparing
from snuglm.core.errors import UserError
from snuglm.core.events import Notice
from snuglm.data.text import corpus
from snuglm.data.text.prepare import prepare

SMALL = Preparing(vocab_size=300)


@pytest.fixture
def notes(tmp_path):
    files = {f"{at}.txt": prose(at, 20) for at in range(5)}
    return write_tree(tmp_path / "notes", files | {"a.pdf": as_pdf("Printed."), "a.html": "<p>Saved.</p>"})


def run(notes, out):
    events = []
    result = prepare([str(notes)], out, SMALL, events.append)
    return result, "\n".join(event.text for event in events if isinstance(event, Notice) and event.warning)


def test_data_from_before_the_document_formats_is_reused_and_repaired_as_it_was(notes, tmp_path, monkeypatch):
    out = tmp_path / "data"
    with monkeypatch.context() as patch:
        as_released = functools.partial(corpus.read_corpus, document_formats=False)
        patch.setattr("snuglm.data.text.prepare.read_corpus", lambda *given: as_released(*given[:5]))
        before, _ = run(notes, out)
    assert before.documents == 6 and "document_formats" not in (out / "manifest.json").read_text("utf-8")
    again, warnings = run(notes, out)
    assert again.reused and again.fingerprint == before.fingerprint and "(2 here)" in warnings
    (out / "train-00000.bin").unlink()
    assert run(notes, out)[0].fingerprint == before.fingerprint
    assert run(notes, tmp_path / "afresh")[0].documents == 7
    write(notes / "0.txt", "Changed.")
    with pytest.raises(UserError, match="has changed"):
        run(notes, out)


def test_data_is_reused_when_only_the_libraries_have_changed(notes, tmp_path, monkeypatch):
    out = tmp_path / "data"
    before, _ = run(notes, out)
    assert run(notes, out)[1] == ""
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "pypdf", None)
        again, warnings = run(notes, out)
    assert again.reused and again.fingerprint == before.fingerprint and "libraries" in warnings
    write(notes / "a.pdf", as_pdf("Reprinted."))
    with pytest.raises(UserError, match="has changed"):
        run(notes, out)
