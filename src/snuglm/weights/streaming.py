"""Frozen weights that wait in host memory or in their files, and come to the device a piece at a time."""

import functools
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import torch
from torch import Tensor

from snuglm.model.frozen import FrozenWeight, cast
from snuglm.runtime.device import send
from snuglm.store.tensors import StoredTensor

Piece = tuple[StoredTensor, int, int]


@dataclass
class _Buffer:
    """Bytes for one piece. A GPU with a stream for copies has some of its own, and the host's are pinned.

    A read holds its buffer until the copy has ended, so the allocator needs no `record_stream`.
    """

    host: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.uint8, device="cpu"))
    on_gpu: Tensor | None = None


@dataclass
class _Walk:
    """Where one caller is among the weights. One buffer is in use while the other is filled."""

    last: object = None
    fetching: tuple[Piece, Future[Tensor]] | None = None
    buffers: list[_Buffer] = field(default_factory=lambda: [_Buffer(), _Buffer()])


class Streamer:
    """Every pass asks for the same pieces in the same order, so while one is used, the next is fetched."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._following: dict[object, Piece] = {}
        self._threads, self._latest = threading.local(), _Walk()
        self._copies = torch.Stream(device) if device.type in ("cuda", "xpu") else None
        # A new thread is on the first GPU, where leaving the stream would make every process a context.
        select = (
            None if self._copies is None else functools.partial(torch.accelerator.set_device_index, device)
        )
        self._pool = ThreadPoolExecutor(1, "snug-stream", select)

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
        buffer, on_gpu = walk.buffers[0], self._copies is not None
        if len(buffer.host) < size:
            with torch.inference_mode(False):
                buffer.host = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=on_gpu)
                buffer.on_gpu = torch.empty(size, dtype=torch.uint8, device=self.device) if on_gpu else None
        # All that reads the buffer's last piece has been launched by now, but may not have run.
        released = torch.accelerator.current_stream(self.device).record_event() if on_gpu else None
        return piece, self._pool.submit(self._read, piece, buffer, released)

    def _read(self, piece: Piece, buffer: _Buffer, released: torch.Event | None) -> Tensor:
        tensor, start, stop = piece
        rows = tensor.read(start, stop, buffer.host)
        if self._copies is None or buffer.on_gpu is None or released is None:
            return rows
        pinned, target = (
            each[: rows.nbytes].view(rows.dtype).view(rows.shape) for each in (buffer.host, buffer.on_gpu)
        )
        if pinned.data_ptr() != rows.data_ptr():
            pinned.copy_(rows)
        with self._copies:
            self._copies.wait_event(released)
            target.copy_(pinned, non_blocking=True)
        self._copies.synchronize()  # Only this thread waits, and the GPU computes meanwhile.
        return target


class StreamedWeight(FrozenWeight):
    def __init__(self, tensor: StoredTensor, dtype: torch.dtype, streamer: Streamer) -> None:
        super().__init__((tensor.rows, tensor.columns), dtype, streamer.device)
        self.tensor, self.streamer = tensor, streamer

    def rows(self, start: int, stop: int, dtype: torch.dtype, use: str) -> Tensor:
        return cast(self.streamer.fetch((self.tensor, start, stop), use), dtype)

    def lookup(self, ids: Tensor) -> Tensor:
        """Only the rows that are named are read. The host waits for the ids, as it does for every piece."""
        distinct, places = ids.cpu().unique(return_inverse=True)
        return send(self.tensor.rows_at(distinct.tolist()).index_select(0, places), self.device).float()
