"""A few tokens through a model of transformers on made-up weights, to learn how it behaves.

Nothing here knows a family. A model that would learn or score wrongly is found out by what it does.
"""

import contextlib
import dataclasses
import itertools
import math
import zlib
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from snuglm.config.adapter import Adapter
from snuglm.config.execution import Kernels
from snuglm.config.spec import BLOCK_ROLES, TABLE_ROLES, ModelSpec
from snuglm.model.caches import Piece
from snuglm.model.frozen import FrozenWeight
from snuglm.model.prefixes import branches_of
from snuglm.model.stand_in import Unusable
from snuglm.model.weights import empty_model, materialise
from snuglm.model.wrapped import first_buffers

CPU = torch.device("cpu")
TOKENS, SHARED = 12, 7
RAMP = (1e-3, -30.0, -3.0, 1.0, 10.0, 100.0, 1e7)
# Their states are all that a model without recurrence or convolution caches.
KEYS_AND_VALUES = {"DynamicLayer", "DynamicSlidingWindowLayer"}
# Other caches may pool tokens in blocks, which padding would shift. The trial is too short to show that.
JOINABLE = KEYS_AND_VALUES | {
    "DummyLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
}


class MadeUp(FrozenWeight):
    """Takes no memory and next to no time: each output is one of the inputs. Counts how it is used."""

    def __init__(self, shape: tuple[int, int], name: str, uses: Counter[str], offset: int = 0) -> None:
        super().__init__(shape, torch.float32, CPU)
        self.name, self.uses, self.offset = name, uses, offset
        self.last_row = 0  # The highest that the last lookup asked for.

    def picked(self, x: Tensor, count: int) -> Tensor:
        start = zlib.crc32(f"{self.name}{self.offset}".encode())
        places = torch.arange(start, start + count)
        return x.index_select(1, (places + places // x.shape[1]) % x.shape[1])

    def linear(self, x: Tensor) -> Tensor:
        self.uses[self.name] += 1
        return self.picked(x, self.shape[0])

    def times(self, x: Tensor, total: Tensor | None = None) -> Tensor:
        self.uses[self.name] += 1
        return self.picked(x, self.shape[1])

    def dense(self, dtype: torch.dtype) -> Tensor:
        self.uses[self.name] += 1
        # Each row is the one before, moved by one. Equal rows would be undone by the next norm.
        values = torch.randn(sum(self.shape), generator=torch.Generator().manual_seed(self.offset))
        return values.mul(self.shape[1] ** -0.5).to(dtype).as_strided(self.shape, (1, 1))

    def lookup(self, ids: Tensor) -> Tensor:
        self.last_row = int(ids.max())
        return torch.outer(ids + 1.0, torch.arange(1.0, self.shape[1] + 1).sqrt()).sin()

    def part(self, start: int, stop: int) -> FrozenWeight:
        return MadeUp((stop - start, self.shape[1]), self.name, self.uses, start)


def weightless(
    spec: ModelSpec,
    weight: Callable[[tuple[int, int], str], FrozenWeight],
    adapter: Adapter | None = None,
    kernels: Kernels | None = None,
) -> Any:
    """The model with `weight` in place of each matrix, and plausible values in the little that is left."""
    assert spec.foreign is not None
    model = empty_model(spec, kernels or Kernels("fp32"), torch.float32, adapter, frozen=True)
    roles = spec.roles()
    for name, shape in spec.shapes().items():
        if roles[name] in (*TABLE_ROLES, *BLOCK_ROLES) or (roles[name] == "router" and len(shape) == 2):
            held = shape[::-1] if roles[name] == "transposed" else shape
            model.hold(name, weight((math.prod(held[:-1]), held[-1]), name))
    materialise(model, CPU)
    buffers = first_buffers(spec.foreign.config, [name for name in roles if roles[name] == "buffer"])
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if name in buffers:
            parameter.copy_(buffers[name])
        elif not parameter.is_floating_point() or (
            name.endswith("bias") and parameter.shape != (spec.vocab_size,)
        ):
            parameter.zero_()
        elif parameter.ndim < 2:
            parameter.uniform_(0.5, 1, generator=generator)
        else:
            parameter.detach().normal_(0, parameter.shape[-1] ** -0.5, generator=generator)
    return model


@torch.inference_mode(False)
@torch.no_grad()
def tried(spec: ModelSpec) -> ModelSpec:
    """With what was learned. Raises `Unusable`."""
    assert spec.foreign is not None
    uses: Counter[str] = Counter()
    model = weightless(spec, lambda shape, name: MadeUp(shape, name, uses))
    for module in model.modules():
        if hasattr(module, "A_log") and isinstance(getattr(module, "chunk_size", None), int):
            module.chunk_size = TOKENS  # Mamba pads to its chunks, whose size changes only the time taken.
    versions = [parameter._version for parameter in model.parameters()]
    generator = torch.Generator().manual_seed(0)
    rows, others = torch.randint(
        spec.vocab_size // 4, spec.vocab_size // 2, (2, 2, TOKENS), generator=generator
    )
    others[1, :SHARED] = rows[1, :SHARED]

    calls = _count_plain_calls(model)
    ramp = torch.tensor(RAMP).repeat(spec.vocab_size)[: spec.vocab_size].view(1, 1, -1)
    hidden, output = model.run(rows, ramp.clone())
    _check_head(model, hidden[:1, :1])
    scale, cap = _scale_and_cap(ramp, output.logits.float())
    direct = {name for name in spec.matrices() if calls[name] != uses[f"{name}.weight"]}
    positions = _positions(model)
    if versions != [parameter._version for parameter in model.parameters()]:
        raise Unusable("it rewrites its weights as it runs")
    if not hidden.isfinite().all():
        raise Unusable("it computes values that are not finite")
    branched = model.run(others)[0]
    if not _near(branched[1, :SHARED], hidden[1, :SHARED], 1e-4):
        raise Unusable("it is not causal: what it predicts depends on later tokens, or on other examples")
    if not _near(model.run(rows[1:, :SHARED])[0][0], hidden[1, :SHARED]):
        raise Unusable("what it predicts depends on how far an example is padded")

    kinds, attention_only = _cache_use(model, rows[1:], hidden[1])
    is_stateless = bool(kinds) and kinds <= KEYS_AND_VALUES | {"DummyLayer"}
    packs = is_stateless and _packs(model, [*rows, others[1]], [*hidden, branched[1]])
    joins = bool(kinds) and kinds <= JOINABLE
    tensors = tuple(
        (name, shape, "direct" if role == "matrix" and name.removesuffix(".weight") in direct else role)
        for name, shape, role in spec.foreign.tensors
    )
    foreign = dataclasses.replace(
        spec.foreign,
        tensors=tensors,
        logit_scale=scale,
        logit_cap=cap,
        caches=bool(kinds),
        attention_only=attention_only,
        batches=joins and _batches(model, rows, hidden, batches=True, attention_only=attention_only),
        packs=packs,
        # Past LongRoPE's switch every key changes, and only `WrappedCache` can read its text again.
        row_caches=packs and model.rotary_switch < 0 and _batches(model, rows, hidden, row_caches=True),
        fixed_context=bool(positions) or (spec.foreign.fixed_context and attention_only),
    )
    return dataclasses.replace(spec, foreign=foreign, context=min([spec.context, *positions]))


def _check_head(model: Any, x: Tensor) -> None:
    """The chunked loss takes the head's place, and does one product."""
    head, (weight, bias) = model.inner.get_output_embeddings(), model.output_weights()[:2]
    plain = weight.linear(x[0]) + (0 if bias is None else bias)
    if not _near(type(head).forward(head, x).flatten(), plain.flatten()):
        raise Unusable("its head does more than multiply by a matrix")


def _positions(model: Any) -> list[int]:
    """How many tokens each table of positions has rows for. Some do not begin at their first row."""
    owners = (name.rpartition(".") for name, role in model.spec.roles().items() if role == "table")
    tables = [getattr(model.get_submodule(path), key).frozen for path, _, key in owners]
    return [
        table.shape[0] - skipped
        for table in tables
        if 0 <= (skipped := table.last_row + 1 - TOKENS) < 4 and table.shape[0] >= model.spec.context
    ]


def _near(found: Tensor, expected: Tensor, share: float = 1e-3) -> bool:
    return bool((found - expected).norm() <= share * expected.norm())


def _count_plain_calls(model: Any) -> Counter[str]:
    """An adapter adds to a module's output. That is right only if each use of its matrix is such a call."""
    calls: Counter[str] = Counter()

    def count(module: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
        weight = module.weight.frozen
        if inputs and isinstance(output, Tensor) and inputs[0].shape[-1] == weight.shape[1]:
            plain = weight.picked(inputs[0].reshape(-1, weight.shape[1]), weight.shape[0])
            if plain.view(*inputs[0].shape[:-1], weight.shape[0]).equal(output):
                calls[weight.name.removesuffix(".weight")] += 1

    for name in model.spec.matrices():
        model.get_submodule(name).register_forward_hook(count)
    return calls


def _cache_use(model: Any, row: Tensor, expected: Tensor) -> tuple[set[str], bool]:
    """The kinds of layer in its cache, if it goes on rightly by one token, and whether it does by several."""

    def goes_on(*stops: int) -> set[str]:
        """The kinds of layer in its cache, or none if it goes wrong."""
        _, state = model.run_cached(row[:, :SHARED], {}, 0)
        for start, stop in itertools.pairwise((SHARED, *stops)):
            if not state:
                return set()
            x, state = model.run_cached(row[:, start:stop], state, start)
            if not _near(x[0], expected[start:stop]):
                return set()
        return {type(layer).__name__ for each in state.values() for layer in getattr(each, "layers", [None])}

    kinds, several = set(), False
    with contextlib.suppress(Exception):  # However a family's cache fails, reading the text again is right.
        kinds = goes_on(SHARED + 1, SHARED + 2)
        several = bool(kinds and kinds <= KEYS_AND_VALUES and goes_on(TOKENS))
    return kinds, several


def _batches(model: Any, rows: Tensor, expected: Tensor, **traits: Any) -> bool:
    """Whether rows of unlike lengths go on rightly together, then apart, and from a copied beginning."""
    model.foreign = dataclasses.replace(model.foreign, **traits)
    caches, ids = model.new_caches(TOKENS, CPU), rows.tolist()
    caches.resize(2, TOKENS, [])
    passes = [[(0, 0, 3), (1, 0, SHARED)], [(0, 3, 4), (1, SHARED, SHARED + 1)]]
    passes += [[(0, 4, 5), (1, SHARED + 1, SHARED + 2)], [(0, 5, 6)], [(1, 2, 5)]]
    with contextlib.suppress(Exception):  # However it fails, taking turns is right.
        for spans in passes:
            found = caches.hidden([Piece(row, start, ids[row][start:stop], 1) for row, start, stop in spans])
            if not _near(found, torch.stack([expected[row, stop - 1] for row, _, stop in spans])):
                return False
        return True
    return False


def _packs(model: Any, rows: list[Tensor], expected: list[Tensor]) -> bool:
    """Whether three examples come out rightly from one row. The last two begin alike."""
    tokens, hidden = (torch.cat([*each[:2], each[2][SHARED:]]) for each in (rows, expected))
    model.packs = True
    with contextlib.suppress(Exception):  # However it fails, padding is right.
        found = model.hidden(tokens[None], branches=branches_of([TOKENS] * 3, [0, 0, SHARED]))
        return model.inner._supports_sdpa and _near(found, hidden, 1e-4)
    return False


def _scale_and_cap(given: Tensor, found: Tensor) -> tuple[float, float | None]:
    if found.shape == given.shape:
        given, found = given.flatten(), found.flatten()
        scale = float(f"{found[0] / given[0]:.6g}")
        if torch.allclose(found, given * scale, rtol=1e-4):
            return float(found[RAMP.index(1.0)]), None
        cap = float(found.max())
        if torch.allclose(found, torch.tanh(given * scale / cap) * cap, rtol=1e-4):
            return scale, cap
    raise Unusable("it changes its logits by more than a scale and a cap")
