"""What `doctor` runs in its child process. Each proof returns whether it holds, and the figures."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from snuglm.config.execution import Execution
from snuglm.config.recipe import Recipe
from snuglm.config.shape import Shape
from snuglm.data.batches import SyntheticBatches
from snuglm.engine.engine import Engine
from snuglm.model.attention import attend
from snuglm.perf.bench.mlp import Problem, train
from snuglm.perf.doctor.gradients import RECIPES, compared
from snuglm.runtime import policy
from snuglm.runtime.detect import detect
from snuglm.runtime.device import DTYPES, activate
from snuglm.runtime.hardware import Hardware
from snuglm.runtime.inventory import list_devices, read_build, why_unavailable

__all__ = [
    "attention",
    "gradients",
    "list_devices",
    "matmul",
    "mlp",
    "read_build",
    "transformer",
    "why_unavailable",
]

Verdict = tuple[bool, str]
STEPS = 20
# Several times what rounding explains. TF32 keeps as many digits as fp16.
TOLERANCE = {"fp32": 1e-4, "fp16": 1e-2, "bf16": 4e-2}
# Tokens, inputs, outputs: the 385m preset's MLP, a head with a large vocabulary, and sizes that fill no tile.
PRODUCTS = ((1024, 1024, 2752), (96, 256, 49152), (333, 577, 1001))
# Heads, KV heads, tokens, head size, window: the 135m preset's, a short layer, and an odd length.
ATTENTIONS = ((9, 3, 1024, 64, 0), (4, 2, 1024, 64, 256), (2, 2, 777, 128, 0))

_hardware = functools.cache(detect)


def mlp(device_name: str) -> Verdict:
    hardware = _hardware(device_name)
    inputs, targets, *weights = Problem().values(activate(hardware), torch.float32)
    losses = [train(inputs, targets, weights, Problem.lr, 1) for _ in range(STEPS)]
    places = {str(tensor.device) for tensor in (inputs, *weights, *losses)}
    if {place.partition(":")[0] for place in places} != {hardware.device}:
        return False, f"the tensors are on {', '.join(sorted(places))}, not on {hardware.device}"
    holds, detail = _falls([float(loss) for loss in losses])
    return holds, f"{detail}, tensors on {places.pop()}"


def transformer(device_name: str) -> Verdict:
    """The real training step, at the precision that `train` would choose."""
    hardware = _hardware(device_name)
    spec, precision = Shape(preset="tiny").resolve(512), policy.precision(hardware)[0]
    execution = Execution(2, hardware.device, precision, policy.muon_precision(hardware))
    engine = Engine(spec, Recipe(2, spec.context, STEPS), execution, hardware)
    batch = engine.load(SyntheticBatches(spec.vocab_size, 2, spec.context).batch(1), 1)
    holds, detail = _falls([float(engine.step(batch, step + 1).loss) for step in range(STEPS)])
    return holds, f"{detail}, in {precision}"


def gradients(device_name: str, precision: str) -> Verdict:
    """Of the real step, with packed examples and several loss chunks: for all weights, and for adapters."""
    hardware = _hardware(device_name)
    pairs = [pair for recipe in RECIPES for pair in compared(hardware, precision, recipe)]
    worst, name = max((_relative_error(found, exact), name) for name, found, exact in pairs)
    # Rounding errors add up over the layers.
    tolerance = 2 * _tolerance(hardware, precision)
    if worst > tolerance:
        return False, f"wrong numbers for {name}: error {worst:.1e} against the CPU, over {tolerance:.0e}"
    return True, f"a step's loss and gradients within {worst:.1e} of the CPU's fp32"


def _falls(losses: Sequence[float]) -> Verdict:
    holds = all(map(math.isfinite, losses)) and losses[-1] < 0.95 * losses[0]
    return holds, f"loss {losses[0]:.4g} to {losses[-1]:.4g} in {len(losses)} steps"


def matmul(device_name: str, precision: str) -> Verdict:
    hardware = _hardware(device_name)

    def errors() -> Iterator[tuple[float, str]]:
        for tokens, inputs, outputs in PRODUCTS:
            if _emulated(hardware, precision):
                tokens, outputs = min(tokens, 48), min(outputs, 1536)
            shapes = [(tokens, inputs), (outputs, inputs), (tokens, outputs)]
            yield _error(F.linear, F.linear, shapes, hardware, precision), f"{tokens} x {inputs} x {outputs}"

    return _agrees(list(errors()), hardware, precision)


def attention(device_name: str, precision: str) -> Verdict:
    """Through the model's own function, so that the kernels proved are those that will train."""
    hardware = _hardware(device_name)
    kernels = policy.kernels(hardware, precision, vocab_size=512)

    def errors() -> Iterator[tuple[float, str]]:
        for heads, kv_heads, tokens, size, window in ATTENTIONS:
            if _emulated(hardware, precision):
                tokens, window = tokens // 4, window // 4
            shapes = [(1, count, tokens, size) for count in (heads, kv_heads, kv_heads, heads)]
            fused = functools.partial(attend, window=window, kernels=kernels)
            error = _error(
                fused, functools.partial(_plain_attention, window=window), shapes, hardware, precision
            )
            yield error, f"{heads} heads x {tokens} x {size}" + (f", window {window}" if window else "")

    return _agrees(list(errors()), hardware, precision)


def _emulated(hardware: Hardware, precision: str) -> bool:
    """A CPU emulates half precision up to a hundred times slower, so it gets fewer tokens."""
    return hardware.is_cpu and precision not in hardware.native


def _plain_attention(queries: Tensor, keys: Tensor, values: Tensor, window: int) -> Tensor:
    keys, values = (part.repeat_interleave(queries.shape[1] // part.shape[1], 1) for part in (keys, values))
    positions = torch.arange(queries.shape[2])
    behind = positions[:, None] - positions
    hidden = (behind < 0) | (behind >= (window or len(positions)))
    scores = (queries / math.sqrt(queries.shape[-1])) @ keys.mT
    return scores.masked_fill_(hidden, -math.inf).softmax(-1) @ values


def _error(
    function: Callable[..., Tensor],
    reference: Callable[..., Tensor],
    shapes: Sequence[Sequence[int]],
    hardware: Hardware,
    precision: str,
) -> float:
    """The worst relative error of the output and the gradients. The last shape is the output's."""
    generator = torch.Generator().manual_seed(0)
    drawn = [
        torch.empty(*shape).uniform_(-2, 2, generator=generator).to(DTYPES[precision]) for shape in shapes
    ]

    def both_ways(compute: Callable[..., Tensor], tensors: Sequence[Tensor]) -> list[Tensor]:
        inputs = [tensor.detach().requires_grad_() for tensor in tensors[:-1]]
        output = compute(*inputs)
        return [output.detach(), *torch.autograd.grad(output, inputs, tensors[-1])]

    device = activate(hardware)
    wanted = both_ways(reference, [tensor.double() for tensor in drawn])
    found = both_ways(function, [tensor.to(device) for tensor in drawn])
    return max(map(_relative_error, found, wanted))


def _relative_error(found: Tensor, exact: Tensor) -> float:
    """The first norm catches a small error everywhere, the second a large one in a single place."""
    difference, norm = exact - found.cpu(), torch.linalg.vector_norm
    errors = [float(norm(difference, order) / norm(exact, order)) for order in (2, math.inf)]
    return max(errors) if all(map(math.isfinite, errors)) else math.inf


def _tolerance(hardware: Hardware, precision: str) -> float:
    return TOLERANCE["fp16" if precision == "fp32" and hardware.tf32 else precision]


def _agrees(errors: Sequence[tuple[float, str]], hardware: Hardware, precision: str) -> Verdict:
    tolerance = _tolerance(hardware, precision)
    worst, shape = max(errors)
    if worst > tolerance:
        return False, f"wrong numbers at {shape}: error {worst:.1e} against the CPU, over {tolerance:.0e}"
    return True, f"forward and backward within {worst:.1e} of the CPU's fp64 at {len(errors)} shapes"
