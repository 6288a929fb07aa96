"""CUDA graphs: kernels that are recorded once and replayed by one launch."""

import functools
import gc
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Graph:
    """`compute` must depend on nothing but its inputs and tensors that stay where they are.

    It must have run once in this thread, if on other sizes, since libraries cannot start in a recording.
    A graph that is always replayed `after` another may use that one's memory.
    """

    def __init__(
        self, compute: Callable[..., Any], inputs: Sequence[Tensor], after: "Graph | None" = None
    ) -> None:
        self.inputs = [each.detach().clone() for each in inputs]
        collects = gc.isenabled()
        gc.disable()  # Destroying a forgotten graph would spoil the recording.
        try:
            self._record(compute, after)
        finally:
            if collects:
                gc.enable()

    def __call__(self, *inputs: Tensor) -> Any:
        """What `compute` returned, with new values. They last until the next call."""
        with torch.no_grad():
            for own, given in zip(self.inputs, inputs, strict=True):
                own.copy_(given)
        self._graph.replay()
        return self.outputs

    def _record(self, compute: Callable[..., Any], after: "Graph | None") -> None:
        self._graph: torch.cuda.CUDAGraph = torch.cuda.CUDAGraph()
        pool, stream = after._graph.pool() if after else None, _stream(self.inputs[0].device)
        # Or cuBLAS would use a workspace in another graph's memory, which goes when that graph does.
        torch._C._cuda_clearCublasWorkspaces()
        # The outer one restores the stream even if the recording fails.
        with torch.cuda.stream(stream), torch.cuda.graph(self._graph, pool, stream, "thread_local"):
            self.outputs = compute(*self.inputs)
