"""Frozen weights that wait in host memory or in their files, and come to the device a piece at a time."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from snuglm.model.frozen import FrozenWeight
from snuglm.store.tensors import StoredTensor

Piece = tuple[StoredTensor, int, int]


class _Position(threading.local):
    """Where one thread is in its walk through the weights. A GPU's backward has a thread of its own."""

    last: object = None
    fetching: tuple[Piece, Future[Tensor]] | None = None
    turn = 0


class Streamer:
    """Every pass asks for the same pieces in the same order, so while one is used, the next is fetched."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._following: dict[object, Piece] = {}
        self._position, self._pool = _Position(), ThreadPoolExecutor(1, "snug-stream")
        self._copies = torch.cuda.Stream(device) if device.type == "cuda" else None

    def fetch(self, piece: Piece, use: str) -> Tensor:
        """Valid until the next call."""
        at = self._position
        # A block that is recomputed is followed by its own backward, and not by the next block.
        visit = (piece, use, torch._C._current_graph_task_id() != -1)
        self._following[at.last], at.last = piece, visit
        fetching, at.fetching = at.fetching, None
        if fetching and fetching[0] != piece:
            fetching[1].exception()  # It may still be writing to its buffer.
            fetching = None
        rows = (fetching or self._start(piece))[1].result()
        tensor, start, stop = piece
        onward = (tensor, stop, min(2 * stop - start, tensor.rows)) if stop < tensor.rows else None
        if upcoming := self._following.get(visit, onward):
            at.fetching = self._start(upcoming)
        if self._copies is None:
            return rows.to(self.device)
        rows.record_stream(torch.cuda.current_stream(self.device))
        return rows

    def _start(self, piece: Piece) -> tuple[Piece, Future[Tensor]]:
        tensor, start, stop = piece
        buffer = None
        if self.device.type == "cpu":
            self._position.turn ^= 1
            size = (stop - start) * tensor.columns * getattr(torch, tensor.dtype).itemsize
            buffer = self._buffer(size)
        return piece, self._pool.submit(self._read, piece, buffer)

    def _buffer(self, size: int) -> Tensor:
        held = vars(self._position).setdefault("buffers", [torch.empty(0)] * 2)
        if len(held[self._position.turn]) < size:
            with torch.inference_mode(False):
                held[self._position.turn] = torch.empty(size, dtype=torch.uint8)
        return held[self._position.turn]

    def _read(self, piece: Piece, buffer: Tensor | None) -> Tensor:
        tensor, start, stop = piece
        rows = tensor.read(start, stop, buffer)
        if self._copies is None:
            return rows
        with torch.cuda.stream(self._copies):
            rows = rows.pin_memory().to(self.device, non_blocking=True)
        self._copies.synchronize()  # Only this thread waits, and the GPU computes meanwhile.
        return rows


class StreamedWeight(FrozenWeight):
    def __init__(self, tensor: StoredTensor, dtype: torch.dtype, streamer: Streamer) -> None:
        super().__init__((tensor.rows, tensor.columns), dtype, streamer.device)
        self.tensor, self.streamer = tensor, streamer

    def rows(self, start: int, stop: int, use: str) -> Tensor:
        return self.streamer.fetch((self.tensor, start, stop), use)

    def lookup(self, ids: Tensor) -> Tensor:
        if not ids.is_cpu:
            return super().lookup(ids)
        distinct, places = ids.unique(return_inverse=True)
        return self.tensor.rows_at(distinct.tolist()).float().index_select(0, places)
