"""Between the event loop, which takes requests, and the thread that decodes them."""

import asyncio
import contextlib
import queue
from collections.abc import Callable, Iterator, Sequence

from snuglm.core.errors import SnugError, first_line
from snuglm.core.events import Notice, Reporter
from snuglm.infer.generator import Generator
from snuglm.infer.request import Request
from snuglm.runtime.host import release_freed_memory
from snuglm.server.errors import ApiError

# Windows delivers Ctrl-C only between waits.
IDLE_SECONDS = 0.5


class Worker:
    """A reply only ever grows, so the loop reads it in place, and a slow client piles nothing up."""

    def __init__(self, generator: Generator, max_queue: int, report: Reporter) -> None:
        self.generator, self.max_queue, self.report = generator, max_queue, report
        self.stopping = False
        self._orders: queue.SimpleQueue[tuple[Callable[[Request], None], Sequence[Request]]]
        self._orders = queue.SimpleQueue()
        self._waiting: dict[Request, asyncio.Event] = {}  # Only the loop changes it.
        self._loop: asyncio.AbstractEventLoop | None = None

    @property
    def taken(self) -> int:
        return len(self._waiting)

    def check_room(self, count: int) -> None:
        if self.stopping:
            raise _stopping()
        if count > self.max_queue:
            raise ApiError(f"This asks for {count:,} replies, and the limit is {self.max_queue:,}.", "n")
        if self.taken + count > self.max_queue:
            text = f"The queue holds {self.taken:,} replies of at most {self.max_queue:,}. Try again shortly."
            raise ApiError(text, code="queue_full", status=429)

    @contextlib.contextmanager
    def decoding(self, requests: Sequence[Request]) -> Iterator[asyncio.Event]:
        """In the loop. The event is set as replies grow or end; on leaving, their places are free."""
        self.check_room(len(requests))
        self._loop, changed = asyncio.get_running_loop(), asyncio.Event()
        self._waiting |= dict.fromkeys(requests, changed)
        self._orders.put((self.generator.add, requests))
        try:
            yield changed
        finally:
            self._orders.put((self.generator.remove, requests))
            for request in requests:
                del self._waiting[request]

    def run(self) -> None:
        """Decode until `stopping`, or a signal. Clients that are still waiting are then told."""
        try:
            while not self.stopping:
                self._follow_orders()
                if self.generator.queue:
                    self._in_loop(self._wake, self._step())
        finally:
            self.stopping = True
            self._in_loop(self._end_all)

    def _follow_orders(self) -> None:
        with contextlib.suppress(queue.Empty):
            while not self.stopping:
                action, requests = self._orders.get(block=not self.generator.queue, timeout=IDLE_SECONDS)
                for request in requests:
                    action(request)
        if not self.generator.queue:
            release_freed_memory()

    def _step(self) -> list[Request]:
        try:
            return self.generator.step()
        except Exception as error:
            cause = (
                str(error) if isinstance(error, SnugError) else f"{type(error).__name__}: {first_line(error)}"
            )
            self.report(Notice(f"Decoding failed: {cause}", warning=True))
            failed = self.generator.queue[: self.generator.decoder.room.sequences]
            for request in failed:
                request.end(SnugError(f"Decoding failed: {cause}"))
                self.generator.remove(request)
            self.generator.forget()
            return failed

    def _in_loop(self, action: Callable[..., None], *arguments: object) -> None:
        if self._loop:
            with contextlib.suppress(RuntimeError):  # It has closed.
                self._loop.call_soon_threadsafe(action, *arguments)

    def _wake(self, moved: list[Request]) -> None:
        for request in moved:
            if changed := self._waiting.get(request):
                changed.set()

    def _end_all(self) -> None:
        for request, changed in self._waiting.items():
            if not request.done:
                request.end(_stopping())
            changed.set()


def _stopping() -> ApiError:
    return ApiError("The server is stopping.", code="server_stopping", status=503)
