"""What only a GPU has, done on the CPU."""

import threading
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from snuglm.model import graphs, prefixes, transformer


def causal(q, k, v, bounds, window=0):
    """What both kernels are documented to compute, from (tokens, heads, head size)."""
    assert bounds.dtype == torch.int32 and all(part.stride(-1) == 1 for part in (q, k, v))
    example = torch.bucketize(torch.arange(len(q)), bounds, right=True)
    behind = torch.arange(len(q))[:, None] - torch.arange(len(q))
    mask = (example[:, None] == example) & (behind >= 0) & (behind < (window or len(q)))
    heads_first = (part.transpose(0, 1) for part in (q, k, v))
    return F.scaled_dot_product_attention(*heads_first, mask, enable_gqa=True).transpose(0, 1)


class Tape(TorchDispatchMode):
    """Like a CUDA graph, it repeats the operators on the same memory and with the same Python values."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator is not torch.ops.aten._local_scalar_dense.default, "a recording reads a value"
        result = operator(*args, **kwargs or {})
        if not operator.is_view and torch.Tag.inplace_view not in operator.tags:
            self.calls.append(
                (operator, *tree_map_only(torch.Tensor, torch.detach, (args, kwargs or {}, result)))
            )
        return result

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor):
                    old.copy_(new)


def with_graphs(monkeypatch):
    """Returns the list of recordings."""
    tapes = []

    def record(graph, compute, after):
        with Tape() as graph._graph:
            graph.outputs = compute(*graph.inputs)
        tapes.append(graph._graph)

    def attend_packed(q, k, v, packing, window, kernels):
        if not torch._C._len_torch_dispatch_stack():
            assert packing.bounds.diff().max() <= max(packing.lengths) <= q.shape[2] == packing.bounds[-1]
        parts = (part[0].transpose(0, 1) for part in (q, k, v))
        return causal(*parts, packing.bounds, window).transpose(0, 1)[None]

    monkeypatch.setattr(graphs.Graph, "_record", record)
    for module in (prefixes, transformer):
        monkeypatch.setattr(module, "attend_packed", attend_packed)
    return tapes


class Stream:
    """It runs nothing until it must. An `eager` one runs at once, but for what waits on another."""

    lock = threading.RLock()

    def __init__(self, eager=False):
        self.eager, self.work, self.done = eager, [], 0

    def launch(self, action):
        with self.lock:
            self.work.append(action)
            while self.eager and self.done < len(self.work) and not self._waits():
                self.run_until(self.done + 1)

    def _waits(self):
        return (event := getattr(self.work[self.done], "__self__", None)) and event.stream.done < event.count

    def run_until(self, count):
        with self.lock:
            while self.done < count:
                self.work[self.done]()
                self.done += 1

    def synchronize(self):
        self.run_until(len(self.work))

    def record_event(self):
        return Event(self, len(self.work))

    def wait_event(self, event):
        self.launch(event.synchronize)


@dataclass
class Event:
    stream: Stream
    count: int

    def synchronize(self):
        self.stream.run_until(self.count)


def with_streams(monkeypatch):
    """Returns the stream that every thread begins on. A copy that need not block goes on the current one."""
    usual, chosen, copy, empty = Stream(), threading.local(), torch.Tensor.copy_, torch.empty

    def current(device=None):
        return getattr(chosen, "stream", usual)

    def copy_(target, source, non_blocking=False):
        if not non_blocking:
            return copy(target, source)
        current().launch(lambda: copy(target, source))
        return target

    monkeypatch.setattr(torch.accelerator, "current_stream", current)
    monkeypatch.setattr(torch.accelerator, "set_stream", lambda stream: setattr(chosen, "stream", stream))
    monkeypatch.setattr(torch.Tensor, "copy_", copy_)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
    monkeypatch.setattr(torch, "empty", lambda *size, pin_memory=False, **more: empty(*size, **more))
    return usual
