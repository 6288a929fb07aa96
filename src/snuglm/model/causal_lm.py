"""What training and decoding ask of a model, whatever its architecture."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from snuglm.config.execution import TORCH_NAMES, Kernels
from snuglm.config.spec import ModelSpec
from snuglm.model import lean
from snuglm.model.dropout import Dropout
from snuglm.model.loss import summed_loss
from snuglm.model.projection import Projection


class Cache(Protocol):
    length: int  # The tokens that it holds. Lowering it forgets those after.


class CausalLM(nn.Module, ABC):
    """Parameters carry their Hugging Face names, and a matrix that can take an adapter is a `Projection`."""

    def __init__(self, spec: ModelSpec, kernels: Kernels) -> None:
        super().__init__()
        self.spec, self.kernels = spec, kernels
        self.dtype: torch.dtype = getattr(torch, TORCH_NAMES[kernels.precision])  # Of the matrix products.
        # The engine sets these for training.
        self.dropout: Dropout | None = None
        self.recomputed_blocks = 0  # The first ones: by the time backward reaches them, the others are freed.
        self.compiled = False

    @property
    @abstractmethod
    def blocks(self) -> Sequence[nn.Module]:
        """The units that are recomputed and sharded. Adapters go on the projections inside them."""

    @property
    @abstractmethod
    def head(self) -> Projection: ...

    @abstractmethod
    def hidden(
        self,
        tokens: Tensor,
        *,
        cache: Any = None,
        lengths: list[int] | None = None,
        noise: Tensor | None = None,
        where: Tensor | None = None,
    ) -> Tensor:
        """What the head reads after (rows, positions) tokens: fp32, (tokens, width).

        With a `cache`, the tokens follow those in it. `lengths` says that the one row holds several
        examples, which must not see each other. `noise`, a random number for each token, turns dropout on.
        `where` lists the flat positions wanted, if not all.
        """

    @abstractmethod
    def new_cache(self, capacity: int, device: torch.device) -> Cache: ...

    def logits(self, hidden: Tensor) -> Tensor:
        return lean.linear(hidden.to(self.dtype), self.head.weights()).float()

    def cross_entropy(
        self,
        hidden: Tensor,
        targets: Tensor,
        shortlist: tuple[Tensor, Tensor] | None = None,
        counted: Tensor | None = None,
    ) -> Tensor:
        """Summed, and without the full logits ever existing. `MicroBatch` describes the arguments."""
        head, offsets = self.head.weights().weight, None
        if shortlist:
            ids, offsets = shortlist
            head = self.head.weight.index_select(0, ids)
        return summed_loss(hidden, head, targets, self.dtype, self.kernels.loss_rows, offsets, counted)

    def forward(self, loss: Callable[..., Tensor], *arguments: Any) -> Tensor:
        """Training enters here, since DDP and FSDP2 gather and reduce around `forward`."""
        return loss(self, *arguments)
