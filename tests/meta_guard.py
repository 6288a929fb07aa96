"""Running real code for a GPU that is not here: on the meta device, failing on what the GPU would not take.

It cannot see which attention kernel PyTorch would choose, pinned memory or collectives.
"""

import dataclasses
from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from snuglm.runtime.cards import named
from snuglm.runtime.hardware import Hardware

aten = torch.ops.aten
# On macOS 14 some operators write nothing to a view that starts inside its tensor. These are safe.
TAKE_OFFSETS = (aten.copy_, aten._foreach_copy_, aten.add_)
# In inference mode the first is not yet turned into the second.
COPIES = (aten.to, aten._to_copy)
# They only describe or reserve memory.
NO_LAUNCH = (
    aten.empty,
    aten.empty_like,
    aten.new_empty,
    aten.empty_strided,
    aten._unsafe_view,
    aten.unsqueeze_,
)


class OnMeta(Hardware):
    device = "meta"


def absent(card, **changes):
    return OnMeta(**vars(dataclasses.replace(named(card), graphs=False, **changes)))


class Guard(TorchDispatchMode):
    """`launches` counts the operations on the device that are not views; `shapes` has the inputs of each.

    `readings` is how many tensors the host may copy back. They read as zeros.
    """

    def __init__(self, hardware, readings=0):
        super().__init__()
        self.readings = readings
        self.hardware, self.launches, self.shapes = hardware, Counter(), set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, kind = kwargs or {}, operator.overloadpacket
        inputs = _tensors((args, kwargs))
        if kind in COPIES and args[0].is_meta and kwargs.get("device") == torch.device("cpu"):
            assert self.readings, "the host waits for a tensor"
            self.readings -= 1
            return torch.zeros(args[0].shape, dtype=args[0].dtype)
        if any(each.is_meta for each in inputs):
            self._check(operator, inputs, args, kwargs)
        result = operator(*args, **kwargs)
        on_device = [each for each in inputs + _tensors(result) if each.is_meta]
        assert not any(each.dtype == torch.float64 for each in on_device), f"{operator} uses float64"
        if on_device and not operator.is_view and kind not in NO_LAUNCH:
            self.launches[kind.__name__] += 1
            self.shapes.add((kind.__name__, *(tuple(each.shape) for each in inputs)))
        return result

    def _check(self, operator, inputs, args, kwargs):
        kind = operator.overloadpacket
        assert kind is not aten._local_scalar_dense, "the host waits for a value"
        assert kind is not aten._fused_adamw_ or self.hardware.fp64, f"{operator} computes in float64"
        on_host = [each for each in inputs if each.ndim and not each.is_meta]
        assert kind is aten.copy_ or not on_host, f"{operator} is given a tensor that is on the CPU"
        schema = operator._schema.arguments
        given = dict(zip((each.name for each in schema), args, strict=False)) | kwargs
        written = _tensors([given.get(each.name) for each in schema if each.is_write])
        assert kind in TAKE_OFFSETS or not any(each.storage_offset() for each in written), (
            f"{operator} writes into a view with an offset"
        )


def _tensors(tree):
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor)]
