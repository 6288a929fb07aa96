"""The faults that `faults.py` draws."""

import contextlib
import errno
import functools
import itertools
import json
import os
import random
import re
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil
from fault_scenarios import PAUSE, STEPS, Workspace

DAMAGES = ("cut", "emptied", "flipped", "zeroed", "deleted")
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


@dataclass(frozen=True)
class Fault:
    kind: str
    what: str
    apply: Callable[[Workspace], str | None]  # Gives what went wrong at once, if anything did.
    has_copy: bool = True  # Whether a sound copy of all that the run needs is left.
    spares_hub: bool = True


def drawn(draw: random.Random, space: Workspace) -> Fault:
    kinds = {_damage: 55, _kill: 15, _signal: 10}
    if space.scenario.launcher == "fork":
        kinds |= {_full_disk: 10, _failed_rename: 10}
    if "half" in space.scenario.inputs:
        kinds[lambda *_: BASE_GOES_ON] = 20
    return draw.choices(list(kinds), list(kinds.values()))[0](draw, space)


def _damage(draw: random.Random, space: Workspace) -> Fault:
    """Every kind of file is as likely, however many there are of it."""
    places = ["run", "run", *(["hub"] if space.hub else []), draw.choice(space.scenario.inputs or ("run",))]
    place = space.folder / draw.choice(places)
    by_kind: dict[str, list[Path]] = {}
    for path in [place] if place.is_file() else sorted(place.rglob("*")):
        if path.is_file() and path.stat().st_size:
            by_kind.setdefault(
                re.sub(r"[0-9a-f]{32,}|\d+", "N", str(path.relative_to(space.folder))), []
            ).append(path)
    kind, how = draw.choice(sorted(by_kind)), draw.choice(DAMAGES)
    path, at, bit = draw.choice(by_kind[kind]), draw.random(), draw.randrange(8)
    # What the user brought has no other copy, unless it is prepared data and the run has a hub.
    has_copy = place.name in ("run", "hub", "cache", "half") or (
        place.name == "data" and (space.hub or "half" in space.scenario.inputs)
    )
    return Fault(
        f"{how} file", f"{how} {kind}", lambda _: damage(path, how, at, bit), has_copy, place.name != "hub"
    )


def damage(path: Path, how: str, at: float = 0.5, bit: int = 0) -> None:
    content = bytearray(path.read_bytes())
    place = int(at * len(content))
    if how == "flipped":
        content[place] ^= 1 << bit
    elif how == "zeroed":
        content[place // 2 : place + 1] = bytes(place + 1 - place // 2)
    if how == "deleted":
        path.unlink()
    else:
        path.write_bytes({"cut": content[:place], "emptied": b""}.get(how, content))


def _steps_logged(space: Workspace) -> int:
    with contextlib.suppress(OSError):
        return (space.folder / "run/metrics.jsonl").read_bytes().count(b"\n")
    return 0


def _send(space: Workspace, number: int, step: int, delay: float, pids: list[int]) -> None:
    """Once a step is logged, and a little later. A kill takes the workers too."""
    with contextlib.suppress(psutil.Error):
        processes = list(map(psutil.Process, pids))
        while _steps_logged(space) < step and processes[0].status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.001)
        time.sleep(delay)
        workers = processes[0].children(recursive=True) if number == signal.SIGKILL else []
        for process in (*processes, *workers):
            process.send_signal(number)


def _kill(draw: random.Random, space: Workspace) -> Fault:
    step = draw.randint(PAUSE, STEPS)
    delay = draw.random() * (space.seconds / 2 if step in (PAUSE, STEPS) else 0.03)

    def apply(space: Workspace) -> None:
        space.run(meanwhile=functools.partial(_send, space, signal.SIGKILL, step, delay))

    return Fault("kill", f"a kill after step {step}", apply)


def _signal(draw: random.Random, space: Workspace) -> Fault:
    # torchrun passes on only some signals.
    number = draw.choice(SIGNALS[:4] if space.scenario.launcher == "torchrun" else SIGNALS)
    step, delay = draw.randint(PAUSE + 1, STEPS - 1), draw.random() * 0.01

    def apply(space: Workspace) -> str | None:
        space.run(meanwhile=functools.partial(_send, space, number, step, delay))
        saved = int(max(space.folder.glob("run/checkpoints/step-*")).name[5:])
        return None if saved == _steps_logged(space) else f"NOT SAVED: step {saved} after {number.name}"

    return Fault("signal", f"{number.name} after step {step}", apply)


def _fail(name: str, first: int, count: int, code: int) -> None:
    """In the run's process: some calls of a function of `os` fail."""
    real, calls = getattr(os, name), itertools.count()

    def failing(*arguments: object, **options: object) -> object:
        if first <= next(calls) < first + count:
            raise OSError(code, os.strerror(code))
        return real(*arguments, **options)

    setattr(os, name, failing)


def _limit_files(size: int) -> None:
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def _with_trouble(kind: str, what: str, trouble: tuple) -> Fault:
    def apply(space: Workspace) -> str | None:
        said = space.run(trouble)[1]
        # The second of two processes can only say that the first has gone.
        return f"CRASHED: {said[-300:]}" if "add --debug" in said and space.scenario.processes == 1 else None

    return Fault(kind, what, apply)


def _full_disk(draw: random.Random, space: Workspace) -> Fault:
    if draw.random() < 0.4:
        size = int(2 ** draw.uniform(11, 19))
        return _with_trouble("full disk", f"no file above {size} bytes", (_limit_files, (size,)))
    first = draw.randrange(40)
    return _with_trouble(
        "full disk", f"no room from sync {first} on", (_fail, ("fsync", first, 10**9, errno.ENOSPC))
    )


def _failed_rename(draw: random.Random, space: Workspace) -> Fault:
    first, count = draw.randrange(20), draw.choice((1, 2, 10**9))
    return _with_trouble(
        "failed rename", f"{count} renames from {first} fail", (_fail, ("replace", first, count, errno.EIO))
    )


def _drop_a_layer(space: Workspace) -> None:
    path = space.folder / "run/run.json"
    record = json.loads(path.read_text())
    record["spec"]["layers"] -= 1
    path.write_text(json.dumps(record))


BASE_GOES_ON = Fault(
    "base goes on", "the base run goes on", lambda space: space.succeed(space.base_command())
)
# Each with its scenario, and whether the run has a hub.
KNOWN = (
    (
        "pretrain",
        True,
        Fault(
            "emptied file",
            "an emptied tokenizer",
            lambda space: damage(space.folder / "run/tokenizer/tokenizer.json", "emptied"),
        ),
    ),
    (
        "pretrain",
        True,
        Fault(
            "zeroed file",
            "a zeroed shard",
            lambda space: damage(space.folder / "data/train-00000.bin", "zeroed", 0.8),
        ),
    ),
    ("pretrain", False, Fault("edited record", "an edited run.json", _drop_a_layer)),
    ("lora-of-a-live-run", False, BASE_GOES_ON),
)
