"""Training passes through the blocks as two CUDA graphs, for passes too short to keep a GPU busy.

A graph has fixed sizes, so a pass is padded to those of the largest so far. The padding attends to itself
and gets no gradient. The embedding and the loss stay outside, and so may be of any kind.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from snuglm.config.execution import Kernels
from snuglm.model.attention import Packing
from snuglm.model.graphs import Graph
from snuglm.model.prefixes import Branch, Gathering, positions_of
from snuglm.model.shapes import size_above

if TYPE_CHECKING:
    from snuglm.model.transformer import Transformer


class Sizes(NamedTuple):
    tokens: int = 0
    attended: int = 0  # The tokens again, with a shared one for each of its examples. 0 if none is shared.
    examples: int = 0
    longest: int = 0
    noisy: bool = False

    def holding(self, needed: "Sizes") -> "Sizes":
        """Generous where that costs nothing, since each growth is a new recording."""
        tokens = max(self.tokens, padded_tokens(needed.tokens))
        attended = (self.attended or needed.attended) and max(tokens, size_above(needed.attended))
        examples, longest = (1 << (each - 1).bit_length() for each in (needed.examples, needed.longest))
        attended, examples = max(self.attended, attended), max(self.examples, examples)
        return Sizes(tokens, attended, examples, max(self.longest, longest, 256), needed.noisy)


def padded_tokens(tokens: int) -> int:
    """Up by at most a quarter."""
    step = max(128, 1 << max(0, tokens.bit_length() - 3))
    return -(-tokens // step) * step


def _indices(branches: Sequence[Branch], sizes: Sizes) -> list[np.ndarray]:
    """The positions and the examples' bounds, and if tokens are shared, the two indices of `Gathering`."""

    def padded(array: np.ndarray, size: int) -> np.ndarray:
        return np.pad(array, (0, size - len(array)))

    attended = sizes.attended or sizes.tokens
    # The padding is cut into examples too, since the kernels write nothing outside one. The rest are empty.
    spare = sizes.examples - len(branches) - (-attended // sizes.longest)
    bounds = np.cumsum([0, *(len(branch.path) for branch in branches), *[sizes.longest] * spare])
    found = [padded(positions_of(branches), sizes.tokens), bounds.clip(max=attended)]
    if sizes.attended:
        gathered, own = Gathering.indices(branches)
        # Distinct places, since adding many gradients into one is slow.
        found += [np.concatenate((gathered, np.arange(attended - len(gathered)) % sizes.tokens))]
        found += [np.concatenate((own, np.arange(len(own), sizes.tokens)))]
    return found


class ReplayedBlocks:
    def __init__(self, most_tokens: int) -> None:
        self.most_tokens, self.sizes = most_tokens, Sizes()
        self.graphs: list[Graph] = []
        self.trained: dict[str, Tensor] = {}
        self.idle = True  # False while the graphs hold a pass's activations.

    def takes(self, tokens: int, branches: Sequence[Branch], kernels: Kernels) -> bool:
        """Shared tokens count too, since every later pass would be padded to their number."""
        if not (self.most_tokens and torch.is_grad_enabled() and self.idle):
            return False
        shared = sum(len(path) - own for path, own in branches)
        return tokens + shared * (kernels.shared_cost or 0) <= self.most_tokens

    def __call__(
        self, model: "Transformer", x: Tensor, branches: Sequence[Branch], noise: Tensor | None
    ) -> Tensor:
        branches = [branch for branch in branches if branch.own]
        lengths = [len(branch.path) for branch in branches]
        attended = sum(lengths) if sum(lengths) > len(x) else 0
        sizes = self.sizes.holding(Sizes(len(x), attended, len(lengths), max(lengths), noise is not None))
        arrays = _indices(branches, sizes)
        sent = torch.from_numpy(np.concatenate(arrays)).to(x.device, non_blocking=True)
        positions, bounds, *gathering = sent.split([len(each) for each in arrays])
        tables = [table.index_select(0, positions) for table in model.rotary(0, max(lengths), x.device)]
        spare = sizes.tokens - len(x)
        inputs = [F.pad(x, (0, 0, 0, spare)), *tables, bounds.int(), *gathering]
        inputs += [] if noise is None else [F.pad(noise, (0, spare))]
        if sizes != self.sizes:
            self._record(model, sizes, inputs)
        return _Replay.apply(self, inputs[1:], inputs[0], *self.trained.values())[: len(x)]

    def _record(self, model: "Transformer", sizes: Sizes, inputs: list[Tensor]) -> None:
        is_first, self.graphs, self.sizes = not self.graphs, [], Sizes()
        named = model.model.layers.named_parameters("model.layers")
        self.trained = {name: parameter for name, parameter in named if parameter.requires_grad}
        leaves: list[Tensor] = []

        def forward(x: Tensor, cos: Tensor, sin: Tensor, bounds: Tensor, *more: Tensor) -> Tensor:
            # A parameter that another pass still refers to would tie the recording to that pass's stream.
            aliases = {name: each.detach().requires_grad_() for name, each in self.trained.items()}
            x = x.detach().requires_grad_(inputs[0].requires_grad)
            leaves[:] = *aliases.values(), *[x] * x.requires_grad
            # The memory-efficient kernel refuses a longest example that exceeds the row.
            packing: Any = Packing([min(sizes.longest, sizes.attended or sizes.tokens)], bounds)
            packing = Gathering(packing, more[0], more[1]) if sizes.attended else packing
            arguments = x, cos, sin, packing, more[-1] if sizes.noisy else None
            return torch.func.functional_call(model, aliases, (type(model).through_blocks, *arguments))

        if is_first:
            torch.autograd.grad(forward(*inputs), leaves, torch.zeros_like(inputs[0]))
        first = Graph(forward, inputs)
        second = Graph(lambda grad: torch.autograd.grad(first.outputs, leaves, grad), inputs[:1], first)
        first.outputs = first.outputs.detach()
        self.graphs, self.sizes = [first, second], sizes


class _Replay(Function):
    @staticmethod
    def forward(ctx: Any, blocks: ReplayedBlocks, layout: list[Tensor], x: Tensor, *_: Tensor) -> Tensor:
        ctx.blocks, blocks.idle = blocks, False
        return blocks.graphs[0](x, *layout).clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        # Copies, in a few launches: the next pass writes over the graph's own.
        grads = list(torch._foreach_mul(ctx.blocks.graphs[1](grad)[: len(ctx.blocks.trained)], 1.0))
        grad_x = ctx.blocks.graphs[1].outputs[-1].clone() if ctx.needs_input_grad[2] else None
        ctx.blocks.idle = True
        return None, None, grad_x, *grads
