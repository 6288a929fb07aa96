"""Conversations are tokenized once, and again whenever anything that decides the tokens changes."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from chat_support import load
from models import write_rows

from snuglm.core.cache import cache_folder
from snuglm.core.errors import UserError
from snuglm.core.events import Progress
from snuglm.data.chat import encoding
from snuglm.data.chat.renderer import Renderer


@pytest.fixture
def rendered(tmp_path, monkeypatch):
    """The conversations that have been rendered."""
    monkeypatch.setenv("SNUG_CACHE", str(tmp_path / "cache"))
    seen, examples = [], Renderer.examples
    monkeypatch.setattr(Renderer, "examples", lambda *arguments: seen.append(1) or examples(*arguments))
    return seen


@pytest.fixture
def rows(tmp_path):
    return write_rows(
        tmp_path / "rows.jsonl", [{"prompt": f"q{n}", "response": "a", "id": n} for n in range(50)]
    )


def everything(data):
    examples = [(each.tokens.tolist(), each.trained.tolist()) for each in [*data.train, *data.val]]
    return examples, data.fingerprint, data.summary, data.notices


def entries():
    return list(cache_folder("conversations").glob("*.examples"))


def test_a_rerun_gives_the_same_without_rendering(rows, rendered):
    first = everything(load(rows))
    os.utime(rows, (0, 0))
    assert everything(load(rows)) == first and len(rendered) == 50


def test_whatever_decides_the_tokens_is_in_the_key(rows, rendered):
    changes = [
        {},
        {"context": 99},
        {"system": "S"},
        {"reply_field": "id"},
        {"template": "plain"},
        {"template": "trims"},
    ]
    for count, change in enumerate(changes, start=1):
        load(rows, **change)
        assert len(rendered) == 50 * count
    before, status = load(rows).fingerprint, rows.stat()
    rows.write_text(rows.read_text().replace('"a"', '"b"'))
    os.utime(rows, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert load(rows).fingerprint != before


@pytest.mark.parametrize("damage", [lambda raw: b"", lambda raw: raw[:-99], lambda raw: b"\xff" + raw[1:]])
def test_a_damaged_entry_is_made_again(rows, rendered, damage):
    first, notices = everything(load(rows)), []
    (entry,) = entries()
    entry.write_bytes(damage(entry.read_bytes()))
    assert everything(load(rows, report=notices.append)) == first and "damaged" in notices[0].text
    load(rows)
    assert len(rendered) == 100


def test_a_newer_entry_is_refused_and_left_alone(rows, rendered):
    load(rows)
    (entry,) = entries()
    body = entry.read_bytes()[:-32].replace(b'"version": 1', b'"version": 9')
    entry.write_bytes(newer := body + hashlib.sha256(body).digest())
    with pytest.raises(UserError, match=r"version 9.*Upgrade"):
        load(rows)
    assert entry.read_bytes() == newer


def test_an_interrupted_or_overtaken_reading_leaves_no_entry(rows, rendered, monkeypatch):
    monkeypatch.setattr(encoding, "ROWS_BETWEEN_REPORTS", 20)

    def interrupt(event):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        load(rows, report=interrupt)
    with pytest.raises(UserError, match="changed while it was read"):
        load(rows, report=lambda event: rows.write_text(rows.read_text().replace("q", "Q")))
    assert {path.suffix for path in cache_folder("conversations").iterdir()} <= {".lock"}
    events = []
    load(rows, report=events.append)
    assert [event.fraction == 1 for event in events if isinstance(event, Progress)] == [False, False, True]


def test_of_several_that_want_an_entry_one_makes_it(rows, rendered):
    with ThreadPoolExecutor(3) as pool:
        assert len({data.fingerprint for data in pool.map(load, [rows] * 3)}) == 1
    assert len(rendered) == 50


def test_entries_unused_for_a_month_go(rows, rendered):
    load(rows)
    (old,) = entries()
    os.utime(old, (0, 0))
    load(rows, context=99)
    assert len(entries()) == 1 and not old.exists()


def test_without_a_cache_the_examples_are_the_same(rows, rendered, monkeypatch):
    first, notices = everything(load(rows)), []
    monkeypatch.setenv("SNUG_CACHE", str(rows))
    assert everything(load(rows, report=notices.append)) == first and "SNUG_CACHE" in notices[0].text
