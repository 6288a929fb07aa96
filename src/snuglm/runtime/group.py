"""The processes of one run. With a single process every method is a no-op."""

import contextlib
import datetime
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from snuglm.core.errors import SnugError, UserError, described, revived
from snuglm.core.files import to_plain
from snuglm.runtime.hardware import Hardware
from snuglm.runtime.policy import collective_backend

# Long, because the others wait while the first process prepares data or downloads a checkpoint.
TIMEOUT = datetime.timedelta(hours=2)


@dataclass(frozen=True)
class Group:
    rank: int = 0
    size: int = 1
    local_size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def largest(self, *numbers: float) -> list[float]:
        """Each number's maximum over the processes."""
        if self.size == 1:
            return list(numbers)
        tensor = torch.tensor(numbers, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def broadcast(self, tensor: Tensor, source: int = 0) -> Tensor:
        if self.size > 1:
            dist.broadcast(tensor, source)
        return tensor

    def share(self, value: Any, source: int = 0) -> Any:
        """One process's value, sent as JSON since PyTorch's object collectives unpickle."""
        if self.size == 1:
            return value
        encoded = bytearray(json.dumps(value).encode()) if self.rank == source else bytearray()
        length = int(self.broadcast(torch.tensor([len(encoded)]), source))
        buffer = torch.frombuffer(encoded or bytearray(length), dtype=torch.uint8)
        return json.loads(self.broadcast(buffer, source).numpy().tobytes())

    def gather(self, value: Any) -> list[Any]:
        """Every process's value, in all of them."""
        return [self.share(value, source) for source in range(self.size)]

    def decide(self, decision: Callable[[], Any]) -> Any:
        """Run `decision` on the leader; all get its JSON result, or its refusal."""
        if self.size == 1:
            return decision()
        try:
            outcome = self.share({"value": decision()} if self.leads else None)
        except SnugError as error:
            self.share(to_plain(described(error)))
            raise
        if "error" in outcome:
            raise revived(outcome)
        return outcome["value"]


@contextlib.contextmanager
def joined(hardware: Hardware) -> Iterator[Group]:
    """Join the processes that torchrun, or our own launcher, describes in the environment."""
    size = int(os.environ.get("WORLD_SIZE", "1"))
    if size == 1:
        yield Group()
        return
    rank, local_size = int(os.environ["RANK"]), int(os.environ.get("LOCAL_WORLD_SIZE", size))
    if not hardware.is_cpu and local_size > hardware.most_processes:
        raise UserError(
            f"{local_size} processes need as many GPUs; there are {hardware.most_processes}. Lower --nproc."
        )
    if not dist.is_available():
        raise UserError("This build of PyTorch cannot join several processes. Use --nproc 1.")
    owned = not dist.is_initialized()
    if owned:
        meeting = os.environ.get("SNUG_RENDEZVOUS", "env://")
        dist.init_process_group(collective_backend(hardware), meeting, TIMEOUT, size, rank)
    yield Group(rank, size, local_size)
    # Not after an error: the others may be inside a collective, and this would wait for them.
    if owned:
        Group(rank, size).largest(0)
        dist.destroy_process_group()
