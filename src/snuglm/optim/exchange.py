"""Sharing Muon's orthogonalisation among processes: in a round, each takes one stack of matrices."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

Transform = Callable[[Tensor], Tensor]


def rows_of(rows: int, rank: int, size: int) -> slice:
    """The rows that FSDP2 gives a process; the last ones may get few or none."""
    each = -(-rows // size)
    return slice(min(rows, rank * each), min(rows, (rank + 1) * each))


def among_copies(stacks: Sequence[Tensor], transform: Transform, dtype: torch.dtype) -> list[Tensor]:
    """Every process holds all the stacks whole. Process n transforms stack n and sends it to the rest."""
    rank = dist.get_rank()
    results = [
        transform(stack).contiguous() if owner == rank else torch.empty_like(stack, dtype=dtype)
        for owner, stack in enumerate(stacks)
    ]
    for owner, result in enumerate(results):
        dist.broadcast(result, owner)
    return results


def among_shards(
    stacks: Sequence[Tensor], rows: Sequence[int], transform: Transform, dtype: torch.dtype
) -> list[Tensor]:
    """Every process holds some rows of each stack. Process n gathers stack n and hands the rows back."""
    rank, size = dist.get_rank(), dist.get_world_size()
    held = [stack.numel() for stack in stacks] + [0] * (size - len(stacks))
    shapes = []
    if rank < len(stacks):
        count, _, columns = stacks[rank].shape
        spans = [rows_of(rows[rank], other, size) for other in range(size)]
        shapes = [(count, span.stop - span.start, columns) for span in spans]
    owned = [a * b * c for a, b, c in shapes] or [0] * size

    parts = _swap(torch.cat([stack.flatten() for stack in stacks]), held, owned)
    outgoing = stacks[0].new_empty(0, dtype=dtype)
    if shapes:
        whole = torch.cat([part.view(shape) for part, shape in zip(parts, shapes, strict=True)], dim=1)
        del parts
        pieces = transform(whole).split([shape[1] for shape in shapes], dim=1)
        outgoing = torch.cat([piece.flatten() for piece in pieces])
    returned = _swap(outgoing, owned, held)
    return [part.view(stack.shape) for part, stack in zip(returned, stacks, strict=False)]


def _swap(flat: Tensor, sent: list[int], received: list[int]) -> Sequence[Tensor]:
    incoming = flat.new_empty(sum(received))
    dist.all_to_all_single(incoming, flat, received, sent)
    return incoming.split(received)
