"""A two-layer ReLU network run wholly in one precision, to compare devices for speed and agreement."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from snuglm.perf.spread import median_and_spread
from snuglm.runtime.device import DTYPES, synchronise

WARM_UP_STEPS = 5
FEWEST_REPEATS, MOST_REPEATS, ENOUGH_SECONDS = 3, 5, 2.0


@dataclass(frozen=True)
class Problem:
    batch_size: int = 64
    inputs: int = 128
    hidden: int = 256
    outputs: int = 64
    data_range: float = 0.5
    weight_range: float = 0.05
    lr: float = 0.001
    steps: int = 100
    seed: int = 42
    passes: int = 1000

    @property
    def bytes(self) -> int:
        """Roughly, at the peak."""
        weights = self.hidden * (self.inputs + self.outputs)
        return 16 * (weights + self.batch_size * (self.inputs + self.hidden + self.outputs))

    def values(self, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        """Inputs, targets and both weights. NumPy draws them, so they are the same on every machine."""
        draw = np.random.default_rng(self.seed).uniform
        data = [(self.batch_size, self.inputs), (self.batch_size, self.outputs)]
        weights = [(self.hidden, self.inputs), (self.outputs, self.hidden)]
        arrays = [draw(-self.data_range, self.data_range, shape) for shape in data]
        arrays += [draw(-self.weight_range, self.weight_range, shape) for shape in weights]
        return [torch.from_numpy(array).to(dtype).to(device) for array in arrays]


@dataclass(frozen=True)
class MlpCase:
    case: str
    precision: str
    native: bool
    repeats: int
    train_ms: float
    train_spread: float
    samples_per_second: float
    loss: float  # At the last step.
    inference_ms: float  # Of all the passes.
    inference_spread: float
    checksum: float  # The sum of the outputs' magnitudes; a plain sum would cancel down to its rounding.


def forward(inputs: Tensor, weights: Sequence[Tensor]) -> Tensor:
    return F.linear(F.linear(inputs, weights[0]).relu(), weights[1])


def train(inputs: Tensor, targets: Tensor, weights: Sequence[Tensor], lr: float, steps: int) -> Tensor:
    """SGD on the weights in place. Returns the last step's loss, still on the device."""
    learning = [weight.detach().requires_grad_() for weight in weights]
    for _ in range(steps):
        loss = (forward(inputs, learning) - targets).square().sum()
        for weight, grad in zip(weights, torch.autograd.grad(loss, learning), strict=True):
            weight.sub_(grad, alpha=lr)
    return loss.detach()


def run_mlp(
    problem: Problem, device: torch.device, precision: str, native: bool, repeats: int | None
) -> MlpCase:
    inputs, targets, *first = problem.values(device, DTYPES[precision])

    def clock() -> float:
        synchronise(device)
        return time.perf_counter()

    train(inputs, targets, [weight.clone() for weight in first], problem.lr, WARM_UP_STEPS)
    training: list[float] = []
    inference: list[float] = []
    while len(training) < (repeats or MOST_REPEATS):
        weights = [weight.clone() for weight in first]
        started = clock()
        loss = train(inputs, targets, weights, problem.lr, problem.steps)
        trained = clock()
        for _ in range(problem.passes):
            outputs = forward(inputs, weights)
        inference.append(clock() - trained)
        training.append(trained - started)
        if (
            not repeats
            and len(training) >= FEWEST_REPEATS
            and math.fsum(training + inference) > ENOUGH_SECONDS
        ):
            break
    train_seconds, train_spread = median_and_spread(training)
    inference_seconds, inference_spread = median_and_spread(inference)
    return MlpCase(
        case=precision,
        precision=precision,
        native=native,
        repeats=len(training),
        train_ms=1000 * train_seconds,
        train_spread=train_spread,
        samples_per_second=problem.batch_size * problem.steps / train_seconds,
        loss=float(loss),
        inference_ms=1000 * inference_seconds,
        inference_spread=inference_spread,
        checksum=float(outputs.cpu().double().abs().sum()),
    )
