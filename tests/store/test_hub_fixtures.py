"""Fixtures and helpers that the hub tests share."""

import random

import pytest
from hub_servers import BUCKET, huggingface_server, s3_server, use_here

from snuglm.config.events import Notice
from snuglm.store.hub import Hub


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setenv("SNUG_HUB_PATIENCE", "0.3")


@pytest.fixture(params=["folder", "memory", "s3", "hf"])
def location(request, tmp_path, monkeypatch):
    if request.param in ("folder", "memory"):
        yield str(tmp_path / "hub") if request.param == "folder" else f"memory://{tmp_path}"
        return
    with s3_server() if request.param == "s3" else huggingface_server() as env:
        use_here(monkeypatch, env)
        yield f"s3://{BUCKET}/some/run" if request.param == "s3" else "hf://someone/run"


@pytest.fixture
def events():
    return []


@pytest.fixture
def hub(tmp_path, events):
    hub = Hub(str(tmp_path / "hub"), events.append)
    hub.check_access()
    yield hub
    hub.close()


def state(step, size=2000):
    return {
        "run.json": b"{}",
        "empty": b"",
        "metrics.jsonl": b"line\n" * step,
        f"checkpoints/step-{step}/weights": random.Random(step).randbytes(size),
    }


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return list(files)


def read(root):
    return {
        path.relative_to(root).as_posix(): path.read_bytes() for path in root.rglob("*") if path.is_file()
    }


def push(hub, root, *steps, part="run"):
    for step in steps:
        hub.push(part, root, write(root, state(step)), {"step": step}, step)
        assert hub.flush(None)


def warnings(events):
    return [event.text for event in events if isinstance(event, Notice) and event.warning]
