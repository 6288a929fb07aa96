"""How long uploads take."""

from collections import deque

from snuglm.config.units import MIB
from snuglm.store.hub.backend import Backend

MARGIN = 1.5
SHOWS_THROUGHPUT = 4 * MIB  # The time of a smaller upload is mostly round trips.


class Speed:
    """Estimates from the slowest of the last few uploads."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._rates: deque[float] = deque(maxlen=3)
        self._latencies: deque[float] = deque(maxlen=3)

    def record(self, nbytes: int, seconds: float) -> None:
        if nbytes >= SHOWS_THROUGHPUT:
            self._rates.append(nbytes / max(seconds, 1e-3))
        else:
            self._latencies.append(seconds)

    def seconds(self, nbytes: int, pushes: int) -> float:
        latency = max([self._backend.latency, *self._latencies])
        return MARGIN * (pushes * latency + nbytes / min(self._rates, default=self._backend.bytes_per_second))
