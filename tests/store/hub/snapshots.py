"""Small runs for the hub tests to push and compare."""

import random

from snuglm.core.events import Notice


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
