"""Watching a step through the engine's phase hook: a clock, Nsight's marks, and memory by kind."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from snuglm.engine.engine import Engine, Phase
from snuglm.optim.base import local
from snuglm.perf.synthetic_run import SyntheticRun
from snuglm.runtime import tracing
from snuglm.runtime.device import synchronise

PHASES = {"fwd": "forward", "bwd": "backward", "opt": "optimizer"}


@dataclass(frozen=True)
class MemorySpan:
    """One entry into a phase, with the bytes of tensors on the device."""

    phase: str
    before: int
    peak: int
    after: int


@dataclass
class Watched:
    """What one step showed. Only devices with memory counters have spans."""

    ms: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PHASES.values(), 0.0))
    spans: list[MemorySpan] = field(default_factory=list)
    gradient_bytes: int = 0


@contextlib.contextmanager
def hooked(engine: Engine, phase: Phase) -> Iterator[None]:
    engine.phase = phase
    try:
        yield
    finally:
        engine.phase = contextlib.nullcontext


def watch_step(run: SyntheticRun, capture: str | None = None) -> Watched:
    """`capture` is the phase to give to Nsight, in its first micro-batch, or "all" for the whole step."""
    engine, device, watched = run.engine, run.engine.device, Watched()
    counted = tracing.has_counters(device)

    def captured(name: str, first: bool = True) -> contextlib.AbstractContextManager[object]:
        return tracing.captured(device) if name == capture and first else contextlib.nullcontext()

    @contextlib.contextmanager
    def phase(name: str) -> Iterator[None]:
        if name == "optimizer":
            watched.gradient_bytes = _gradient_bytes(engine)
        synchronise(device)
        if counted:
            torch.accelerator.reset_peak_memory_stats(device)
            before = torch.accelerator.memory_allocated(device)
        with captured(name, first=not watched.ms[name]), tracing.named_range(device, name):
            started = time.perf_counter()
            yield
            # Inside the range, or the phase's last kernels would run after it has ended.
            synchronise(device)
            watched.ms[name] += 1000 * (time.perf_counter() - started)
        if counted:
            peak = torch.accelerator.max_memory_allocated(device)
            watched.spans.append(MemorySpan(name, before, peak, torch.accelerator.memory_allocated(device)))

    with hooked(engine, phase), captured("all"):
        run.step()
    return watched


def _gradient_bytes(engine: Engine) -> int:
    if engine.execution.in_backward:  # Each is freed as soon as it is made.
        return max(local(parameter).nbytes for parameter in engine.parameters.values())
    return sum(local(p.grad).nbytes for p in engine.parameters.values() if p.grad is not None)


def resting_bytes(engine: Engine) -> dict[str, int]:
    """What this process holds between steps."""
    states = (state for optimizer in engine.optimizers for state in optimizer.state.values())
    return {
        "weights": sum(local(parameter).nbytes for parameter in engine.model.parameters()),
        "optimizer": sum(tensor.nbytes for state in states for tensor in state.values()),
    }


def activation_bytes(engine: Engine, spans: list[MemorySpan]) -> int:
    """What one forward pass leaves for backward, less the head's gradient, which the loss takes early."""
    return max(
        0, spans[0].after - spans[0].before - 4 * engine.model.spec.vocab_size * engine.model.spec.width
    )
