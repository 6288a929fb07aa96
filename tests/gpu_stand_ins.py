"""What only a GPU has, done on the CPU."""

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
