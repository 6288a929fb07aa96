"""Spreading a model over processes, and moving whole tensors in and out of it one at a time."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from snuglm.model.causal_lm import CausalLM
from snuglm.optim.exchange import rows_of
from snuglm.runtime.group import Group


def shard(model: CausalLM, device: torch.device, group: Group) -> None:
    """FSDP2, a block at a time. The embedding and the head stay with the root, so they can be tied."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(device.type, (group.size,))
    # Gathering in the products' type halves the traffic. The residual stream must stay fp32.
    narrow = None if model.dtype == torch.float32 else model.dtype
    policy = MixedPrecisionPolicy(narrow, torch.float32, cast_forward_inputs=False)
    for block in model.blocks:
        fully_shard(block, mesh=mesh, mp_policy=policy)
    fully_shard(model, mesh=mesh)


def replicate(model: CausalLM) -> nn.Module:
    """DDP. The copies are equal already, so nothing is broadcast."""
    # The argument that replaces broadcast_buffers is not in PyTorch 2.11.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return nn.parallel.DistributedDataParallel(
            model,
            init_sync=False,
            gradient_as_bucket_view=True,
            broadcast_buffers=False,
            find_unused_parameters=model.spec.foreign is not None,
        )


def syncing(model: nn.Module, last: bool) -> contextlib.AbstractContextManager[Any]:
    """DDP averages only after the last pass. FSDP2 does after each, or it would hold whole gradients."""
    if isinstance(model, nn.parallel.DistributedDataParallel) and not last:
        return model.no_sync()
    return contextlib.nullcontext()


def fill(own: Tensor, shape: torch.Size, read: Callable[[], Tensor], group: Group, sharded: bool) -> None:
    """Set this process's part of a tensor. Only the leader reads, since only it may have the files."""
    if group.size == 1:
        own.copy_(read())
        return
    whole = read().to(own.dtype).contiguous() if group.leads else torch.empty(shape, dtype=own.dtype)
    own.copy_(own_rows(group.broadcast(whole), group, sharded))


def own_rows(whole: Tensor, group: Group, sharded: bool) -> Tensor:
    return whole[rows_of(len(whole), group.rank, group.size)] if sharded and whole.ndim else whole


def gather(own: Tensor, shape: torch.Size, group: Group, sharded: bool) -> Tensor | None:
    """The whole tensor on the leader's CPU; None on the others."""
    if not sharded or not own.ndim:
        return own.cpu() if group.leads else None
    padded = torch.empty(-(-shape[0] // group.size), *shape[1:], dtype=own.dtype)
    padded[: len(own)] = own
    whole = torch.empty(group.size, *padded.shape, dtype=own.dtype) if group.leads else None
    dist.gather(padded, None if whole is None else list(whole), dst=0)
    return None if whole is None else whole.flatten(0, 1)[: shape[0]]


def gradient_norm(grads: list[Tensor], shards: Group) -> Tensor:
    norms = torch.stack(torch._foreach_norm(grads)).float()
    return shards.sum(norms.square_().sum()).sqrt_()
