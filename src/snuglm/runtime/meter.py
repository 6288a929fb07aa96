"""The time and memory of each step, for any model on any device."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from snuglm.runtime.device import synchronise
from snuglm.runtime.host import resident_sizes
from snuglm.runtime.tracing import has_counters


@dataclass
class StepReading:
    """Filled in when the step ends. On a CPU all three sizes are resident sizes."""

    step_ms: float = 0.0
    allocated_bytes: int = 0
    reserved_bytes: int = 0
    peak_bytes: int = 0


class StepMeter:
    """Use as `with meter.step() as reading:` around one training step."""

    def __init__(self, device: torch.device | str = "cpu") -> None:
        self._device = torch.device(device)
        self._counted = has_counters(self._device)
        self._step_peak = 0
        self._peak = 0

    @contextlib.contextmanager
    def step(self) -> Iterator[StepReading]:
        reading = StepReading()
        synchronise(self._device)
        peak_before = self.peak_memory_bytes
        self._step_peak = 0
        if self._counted:
            torch.accelerator.reset_peak_memory_stats(self._device)
        started = time.perf_counter()
        yield reading
        synchronise(self._device)
        reading.step_ms = (time.perf_counter() - started) * 1000
        reading.allocated_bytes, reading.reserved_bytes = self._now()
        if self._counted:
            reading.peak_bytes = torch.accelerator.max_memory_allocated(self._device)
        else:
            peak = self.peak_memory_bytes
            reading.peak_bytes = peak if peak > peak_before else max(self._step_peak, reading.allocated_bytes)

    def sample(self) -> None:
        """Note the memory in use. CPUs and Macs have no peak counter to reset, so call this inside a step."""
        if not self._counted:
            self._step_peak = max(self._step_peak, self._now()[0])

    @property
    def peak_memory_bytes(self) -> int:
        """The most so far: on a GPU, of the memory taken from the card; on a CPU, of the resident size."""
        if self._device.type == "cpu":
            return resident_sizes()[1]
        taken = torch.accelerator.max_memory_reserved(self._device) if self._counted else self._now()[1]
        self._peak = max(self._peak, taken)
        return self._peak

    def _now(self) -> tuple[int, int]:
        if self._counted:
            return torch.accelerator.memory_allocated(self._device), torch.accelerator.memory_reserved(
                self._device
            )
        if self._device.type == "mps":
            return torch.mps.current_allocated_memory(), torch.mps.driver_allocated_memory()
        resident = resident_sizes()[0]
        return resident, resident
