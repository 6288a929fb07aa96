"""What training and decoding ask of a model, whatever its architecture."""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from snuglm.config.adapter import Adapter
from snuglm.config.execution import TORCH_NAMES, Kernels
from snuglm.config.spec import ModelSpec
from snuglm.model import lean
from snuglm.model.caches import Caches
from snuglm.model.dropout import Dropout
from snuglm.model.frozen import FrozenWeight
from snuglm.model.fused.drawn_loss import drawn_loss
from snuglm.model.loss import Head, summed_loss, token_losses
from snuglm.model.projection import Weights


class Cache(Protocol):
    length: int  # The tokens that it holds. Lowering it forgets those after.


@functools.cache
def _ids_on(ids: tuple[int, ...], device: torch.device) -> Tensor:
    """Kept, since a CUDA graph cannot copy from the host."""
    with torch.inference_mode(False):
        return torch.tensor(ids).to(device, non_blocking=device.type == "cuda")


class CausalLM(nn.Module, ABC):
    """Modules and parameters carry their Hugging Face names."""

    packs = True  # Whether examples can share a row without seeing each other.
    shares_prefixes = False  # Whether `hidden` takes `branches`: examples that begin alike, as one tree.
    holds_frozen_parameters = True  # False if every frozen matrix must be given to `hold`.

    def __init__(self, spec: ModelSpec, kernels: Kernels) -> None:
        super().__init__()
        self.spec, self.kernels = spec, kernels
        self.dtype: torch.dtype = getattr(torch, TORCH_NAMES[kernels.precision])  # Of the matrix products.
        self.token_ids: tuple[int, ...] = ()  # Those that are learned beside an adapter.
        self.adapted = True  # False inside `without_adapter`.
        # The engine sets these for training.
        self.dropout: Dropout | None = None
        self.recomputed_blocks = 0  # The first ones: by the time backward reaches them, the others are freed.
        self.compiled = False
        self.draws_errors = False  # Whether a pass with noise takes `drawn_loss`.

    @property
    @abstractmethod
    def blocks(self) -> Sequence[nn.Module]:
        """The units that are recomputed and sharded."""

    @abstractmethod
    def output_weights(self) -> Weights:
        """Of the head."""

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

    def new_caches(self, context: int, device: torch.device) -> Caches:
        """For decoding many sequences of up to `context` tokens."""
        return Caches(self, context, device)

    @abstractmethod
    def hold(self, name: str, weight: FrozenWeight) -> None:
        """Use this in place of the parameter of that name, or of what was held for it before."""

    def store_as(self, dtype: torch.dtype, frozen: bool) -> None:
        """Give the parameters their type, while they are on the meta device."""
        for parameter in self.parameters():
            parameter.data = parameter.data.to(dtype)
            parameter.requires_grad_(not frozen)

    def add_adapter(self, adapter: Adapter) -> None:
        for name, shape in adapter.adapted(self.spec.matrices()).items():
            module: Any = self.get_submodule(name)
            module.lora_a, module.lora_b = (
                nn.Parameter(torch.empty(each)) for each in adapter.shapes(*shape)
            )
            module.lora_scale = adapter.scale
        self.token_ids = adapter.tokens
        for name in {self.spec.embedding, self.spec.head} if adapter.tokens else ():
            rows = torch.empty(len(adapter.tokens), self.spec.shapes()[name][1])
            self.get_submodule(name.removesuffix(".weight")).lora_tokens = nn.Parameter(rows)

    @contextlib.contextmanager
    def without_adapter(self) -> Iterator[None]:
        """Meanwhile it is the model that the run began from."""
        scales: dict[Any, float] = {
            m: vars(m)["lora_scale"] for m in self.modules() if "lora_scale" in vars(m)
        }
        tokens, adapted, self.token_ids, self.adapted = self.token_ids, self.adapted, (), False
        for module in scales:
            module.lora_scale = 0.0
        try:
            yield
        finally:
            self.token_ids, self.adapted = tokens, adapted
            for module, scale in scales.items():
                module.lora_scale = scale

    @contextlib.contextmanager
    def multiplying_in(self, dtype: torch.dtype) -> Iterator[None]:
        was = self.dtype
        self._multiply_in(dtype)
        try:
            yield
        finally:
            self._multiply_in(was)

    def _multiply_in(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def make_buffers(self, device: torch.device) -> None:
        """Compute what is neither a parameter nor stored, once the parameters have their memory."""

    def learned_rows(self, table: str) -> Tensor | None:
        """What is added to the rows of `token_ids`, in the embedding or the head."""
        return self.get_parameter(table.removesuffix("weight") + "lora_tokens") if self.token_ids else None

    def with_learned_tokens(self, embedded: Tensor, ids: Tensor) -> Tensor:
        rows = self.learned_rows(self.spec.embedding)
        if rows is None:
            return embedded
        for id, row in zip(self.token_ids, rows, strict=True):
            embedded = torch.addcmul(embedded, (ids == id).unsqueeze(-1).float(), row)
        return embedded

    def _head(self, hidden: Tensor) -> tuple[Tensor, Head]:
        """A family's scale of the logits goes into the hidden states."""
        weight, bias = self.output_weights()[:2]
        foreign, cap = self.spec.foreign, None
        if foreign:
            cap = foreign.logit_cap
            if foreign.logit_scale != 1:
                hidden, bias = (
                    hidden * foreign.logit_scale,
                    None if bias is None else bias * foreign.logit_scale,
                )
        learned = self.learned_rows(self.spec.head)
        return hidden, Head(weight, bias, cap, self.token_ids, learned, self.kernels.fused)

    def logits(self, hidden: Tensor) -> Tensor:
        hidden, head = self._head(hidden)
        logits = lean.linear(hidden.to(self.dtype), Weights(head.weight, head.bias)).float()
        if head.token_rows is not None:
            logits = logits.index_add(1, _ids_on(head.token_ids, hidden.device), hidden @ head.token_rows.T)
        return logits if head.cap is None else torch.tanh(logits / head.cap) * head.cap

    def cross_entropy(
        self,
        hidden: Tensor,
        targets: Tensor,
        shortlist: tuple[Tensor, Tensor] | None = None,
        counted: Tensor | None = None,
        noise: Tensor | None = None,
    ) -> Tensor:
        """Summed, and without the full logits ever existing. `MicroBatch` describes the arguments."""
        hidden, head = self._head(hidden)
        if self.draws_errors and noise is not None:
            assert isinstance(head.weight, Tensor) and counted is None and not self.spec.foreign
            return drawn_loss(
                hidden, head.weight, shortlist, targets, noise, self.dtype, self.kernels.loss_rows
            )
        if shortlist:
            ids, log_weights = shortlist
            assert isinstance(head.weight, Tensor) and not self.spec.foreign
            head = Head(head.weight.index_select(0, ids), log_weights, fused=head.fused)
        return summed_loss(hidden, head, targets, self.dtype, self.kernels.loss_rows, counted)

    def log_probs(self, hidden: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        """Of each target, and without the full logits ever existing."""
        hidden, head = self._head(hidden)
        if temperature != 1:
            bias = None if head.bias is None else head.bias / temperature
            hidden, head = (
                hidden / temperature,
                head._replace(bias=bias, cap=head.cap and head.cap / temperature),
            )
        return -token_losses(hidden, head, targets, self.dtype, self.kernels.loss_rows)

    def forward(self, loss: Callable[..., Tensor], *arguments: Any) -> Tensor:
        """Training enters here, since DDP and FSDP2 gather and reduce around `forward`."""
        return loss(self, *arguments)
