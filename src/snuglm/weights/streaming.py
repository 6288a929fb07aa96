"""Frozen weights that wait in host memory or in their files, and come to the device a piece at a time."""

import functools
import mmap
import threading
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import torch
from torch import Tensor

from snuglm.model.frozen import FrozenWeight, cast
from snuglm.runtime.device import send
from snuglm.runtime.host import host_memory
from snuglm.store.tensors import StoredTensor

Piece = tuple[StoredTensor, int, int]
FREE_BESIDE_LOCKED = 0.1  # Of the host's memory.


@dataclass
class _Buffer:
    """Bytes for one piece. A GPU with a stream for copies has some of its own, and the host's are pinned."""

    host: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.uint8, device="cpu"))
    on_gpu: Tensor | None = None
    copied: torch.Event | None = None  # From the host's bytes to the GPU's.


@dataclass
class _Walk:
    """Where one caller is among the weights. One buffer is in use while the other is filled."""

    last: object = None
    fetching: tuple[Piece, Future[Tensor]] | None = None
    buffers: list[_Buffer] = field(default_factory=lambda: [_Buffer(), _Buffer()])


class Streamer:
    """Every pass asks for the same pieces in the same order, so while one is used, the next is fetched."""

    def __init__(self, device: torch.device, locks_pages: bool = False) -> None:
        self.device, self.locks_pages = device, locks_pages
        self._locked = weakref.WeakSet[StoredTensor]()
        self._following: dict[object, Piece] = {}
        self._threads, self._latest = threading.local(), _Walk()
        self._copies = torch.Stream(device) if device.type in ("cuda", "xpu") else None
        # A new thread is on the first GPU, where leaving the stream would make every process a context.
        select = (
            None if self._copies is None else functools.partial(torch.accelerator.set_device_index, device)
        )
        self._pool = ThreadPoolExecutor(1, "snug-stream", select)

    def on_host(self, tensor: StoredTensor) -> StoredTensor:
        """A copy in host memory. If its pages can be locked, a GPU fetches it with no thread's help."""
        dtype, page = getattr(torch, tensor.dtype), mmap.PAGESIZE
        size = tensor.rows * tensor.columns * dtype.itemsize
        # In pages of its own. PyTorch's pinned allocator would round it up to a power of two, and keep it.
        room = torch.empty(size + 2 * page, dtype=torch.uint8, device="cpu")
        rows = room[-room.data_ptr() % page :][:size].view(dtype).view(tensor.rows, tensor.columns)
        held = StoredTensor.of(tensor.read_into(rows))
        # A refusal stays with the thread as its last error, and this thread launches no kernel to report it.
        self.locks_pages = self.locks_pages and self._pool.submit(self._lock, held, rows).result()
        return held

    def _lock(self, held: StoredTensor, rows: Tensor) -> bool:
        total, free = host_memory()  # Locked pages cannot be swapped out.
        if self._copies is None or free < FREE_BESIDE_LOCKED * total or not _register(rows):
            return False
        self._locked.add(held)
        weakref.finalize(held, _unregister, rows, self._copies).atexit = False
        return True

    def fetch(self, piece: Piece, use: str) -> Tensor:
        """Valid until the next call."""
        in_backward = torch._C._current_graph_task_id() != -1
        walk = self._walk(in_backward)
        # A block that is recomputed is followed by its own backward, and not by the next block.
        visit = (piece, use, in_backward)
        self._following[walk.last], walk.last = piece, visit
        fetching, walk.fetching = walk.fetching, None
        if fetching and fetching[0] != piece:
            fetching[1].exception()  # It may still be writing to its buffer.
            fetching = None
        rows = (fetching or self._start(walk, piece))[1].result()
        if copied := walk.buffers[0].copied:  # Only the GPU waits.
            torch.accelerator.current_stream(self.device).wait_event(copied)
        tensor, start, stop = piece
        onward = (tensor, stop, min(2 * stop - start, tensor.rows)) if stop < tensor.rows else None
        if upcoming := self._following.get(visit, onward):
            walk.fetching = self._start(walk, upcoming)
        return rows.to(self.device)

    def _walk(self, in_backward: bool) -> _Walk:
        """Each thread has its own, but a GPU's backward runs in a thread that stands in for the caller's."""
        if in_backward:
            return self._latest
        if not hasattr(self._threads, "walk"):
            self._threads.walk = _Walk()
        self._latest = self._threads.walk
        return self._threads.walk

    def _start(self, walk: _Walk, piece: Piece) -> tuple[Piece, Future[Tensor]]:
        tensor, start, stop = piece
        size = (stop - start) * tensor.columns * getattr(torch, tensor.dtype).itemsize
        walk.buffers.reverse()
        buffer, copies, is_locked = walk.buffers[0], self._copies, tensor in self._locked
        with torch.inference_mode(False):
            if len(buffer.host) < size and not is_locked:
                buffer.host = torch.empty(
                    size, dtype=torch.uint8, device="cpu", pin_memory=copies is not None
                )
            if copies is not None and (buffer.on_gpu is None or len(buffer.on_gpu) < size):
                buffer.on_gpu = torch.empty(size, dtype=torch.uint8, device=self.device)
                buffer.on_gpu.record_stream(copies)  # It may be freed with a copy on its way.
        if copies is None:
            return piece, self._pool.submit(tensor.read, start, stop, buffer.host)
        # All that reads the buffer's last piece has been launched by now, but may not have run.
        released = torch.accelerator.current_stream(self.device).record_event()
        if not is_locked:
            return piece, self._pool.submit(self._read, piece, buffer, released)
        launched = Future[Tensor]()
        launched.set_result(self._copy(tensor.read(start, stop, None), buffer, released))
        return piece, launched

    def _read(self, piece: Piece, buffer: _Buffer, released: torch.Event) -> Tensor:
        tensor, start, stop = piece
        if buffer.copied:
            buffer.copied.synchronize()
        rows = tensor.read(start, stop, buffer.host)
        if rows.data_ptr() != buffer.host.data_ptr():
            rows = _like(rows, buffer.host).copy_(rows)
        return self._copy(rows, buffer, released)

    def _copy(self, rows: Tensor, buffer: _Buffer, released: torch.Event) -> Tensor:
        """Only launches it. Threads share the stream, whose `with` serves one at a time."""
        assert self._copies is not None and buffer.on_gpu is not None
        own = torch.accelerator.current_stream(self.device)
        self._copies.wait_event(released)
        try:
            torch.accelerator.set_stream(self._copies)
            target = _like(rows, buffer.on_gpu).copy_(rows, non_blocking=True)
        finally:
            torch.accelerator.set_stream(own)
        buffer.copied = self._copies.record_event()
        return target


def _like(rows: Tensor, room: Tensor) -> Tensor:
    return room[: rows.nbytes].view(rows.dtype).view(rows.shape)


def _register(rows: Tensor) -> bool:
    return not int(torch.cuda.cudart().cudaHostRegister(rows.data_ptr(), rows.nbytes, 0))


def _unregister(rows: Tensor, copies: torch.Stream) -> None:
    copies.synchronize()
    with torch.cuda.device(copies.device_index):  # Any thread may collect the last reference.
        torch.cuda.cudart().cudaHostUnregister(rows.data_ptr())


class StreamedWeight(FrozenWeight):
    def __init__(self, tensor: StoredTensor, dtype: torch.dtype, streamer: Streamer) -> None:
        super().__init__((tensor.rows, tensor.columns), dtype, streamer.device)
        self.tensor, self.streamer = tensor, streamer

    def rows(self, start: int, stop: int, dtype: torch.dtype, use: str) -> Tensor:
        return cast(self.streamer.fetch((self.tensor, start, stop), use), dtype)

    def lookup(self, ids: Tensor) -> Tensor:
        """Only the rows that are named are read. The host waits for the ids."""
        distinct, places = ids.cpu().unique(return_inverse=True)
        return send(self.tensor.rows_at(distinct.tolist()).index_select(0, places), self.device).float()
