"""One step under PyTorch's profiler: its operators, its allocations and its trace."""

import bisect
import contextlib
import gzip
import itertools
import os
import shutil
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.autograd import DeviceType

from snuglm.core.errors import SnugError, UserError
from snuglm.core.files import partial_path, remove, written_aside
from snuglm.perf.profile.phases import PHASES, MemorySpan, hooked
from snuglm.perf.synthetic_run import SyntheticRun
from snuglm.runtime import tracing
from snuglm.runtime.device import synchronise

# Functions of ours that stand for one kernel, and so are listed with all that they call.
WHOLES = {"_ByProducts": "attention by products", "_ByProductsBackward": "attention by products, backward"}
WHOLES |= {"_Attended": "fused attention", "_AttendedBackward": "fused attention, backward"}
WHOLES |= {"_Opening": "block before attention", "_OpeningBackward": "block before attention, backward"}
WHOLES |= {"_Closing": "block after attention", "_ClosingBackward": "block after attention, backward"}


@dataclass(frozen=True)
class Operator:
    name: str
    calls: int
    ms: float  # Without the operators that it calls, but see WHOLES; on a GPU, the time of its kernels.
    share: float


class Recording:
    def __init__(self, run: SyntheticRun) -> None:
        self.device = device = run.engine.device

        @contextlib.contextmanager
        def phase(name: str) -> Iterator[None]:
            with torch.profiler.record_function(name):
                yield
                synchronise(device)

        # Kineto otherwise logs each start and stop to standard error.
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")
        self.profiler: Any = torch.profiler.profile(
            activities=tracing.activities(device), profile_memory=True
        )
        with hooked(run.engine, phase), self.profiler:
            run.step()

    def operators(self, phase: str | None = None) -> list[Operator]:
        """Costliest first. A GPU's backward has its own thread, so phases are told apart by time."""
        events = [event for event in self.profiler.events() if event.device_type == DeviceType.CPU]
        ranges = [event.time_range for event in events if event.name == phase]
        on_device = tracing.has_counters(self.device)
        calls: Counter[str] = Counter()
        micros: Counter[str] = Counter()
        for event in events:
            if event.is_user_annotation or event.name == "[memory]":
                continue
            if phase is None or any(each.start <= event.time_range.start <= each.end for each in ranges):
                whole = _part_of(event)
                name = whole or ("compiled kernels" if "CompiledFxGraph" in event.name else event.name)
                calls[name] += not whole or event.name in WHOLES
                micros[name] += event.self_device_time_total if on_device else event.self_cpu_time_total
        total = micros.total()
        return [
            Operator(name, calls[name], us / 1000, us / total) for name, us in micros.most_common() if us > 0
        ]

    def spans(self, resting: int) -> list[MemorySpan]:
        """For devices without counters: `resting` bytes plus the running sum of allocations and frees."""
        events = self.profiler.profiler.kineto_results.events()
        kind = getattr(DeviceType, self.device.type.upper())
        changes = [each for each in events if each.name() == "[memory]" and each.device_type() == kind]
        changes.sort(key=lambda each: each.start_ns())
        times = [each.start_ns() for each in changes]
        levels = list(itertools.accumulate((each.nbytes() for each in changes), initial=resting))
        spans = []
        for mark in sorted((e for e in events if e.name() in PHASES.values()), key=lambda e: e.start_ns()):
            during = levels[bisect.bisect(times, mark.start_ns()) : bisect.bisect(times, mark.end_ns()) + 1]
            spans.append(MemorySpan(mark.name(), during[0], max(during), during[-1]))
        return spans

    def write_trace(self, path: Path) -> None:
        with written_aside(path) as partial:
            plain = partial_path(partial) if path.suffix == ".gz" else partial
            try:
                self.profiler.export_chrome_trace(str(plain))
                if not plain.exists():  # Kineto only logs its failures.
                    raise SnugError(f"Could not write {path}. Choose another --trace.")
                if plain != partial:
                    with plain.open("rb") as source, gzip.open(partial, "wb", compresslevel=3) as target:
                        shutil.copyfileobj(source, target)
            finally:
                if plain != partial:
                    remove(plain)


def _part_of(event: Any) -> str | None:
    while event is not None and event.name not in WHOLES:
        event = event.cpu_parent
    return None if event is None else WHOLES[event.name]


def check_trace_path(path: Path, overwrite: bool) -> None:
    """An earlier trace may be replaced; any other file only if asked."""
    if path.exists() and not path.is_file():
        raise UserError(f"--trace {path} is not a file. Name one, such as {path / 'trace.json'}.")
    if overwrite or not path.exists() or not path.stat().st_size:
        return
    opener: Any = gzip.open if path.suffix == ".gz" else open
    with contextlib.suppress(OSError, EOFError, zlib.error), opener(path, "rb") as file:
        if b'"traceEvents"' in file.read(2**16):
            return
    raise UserError(f"{path} exists and is not a trace. Choose another --trace, or add --overwrite.")
