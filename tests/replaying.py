"""Steps whose passes are replayed as graphs, beside the same steps without."""

import random

import numpy as np
import torch
from engines import VOCABULARY, engine

from snuglm.data.batches import Example

SHAPE = {"context": 512, "width": 64}
# By name: the shape's and the engine's settings, and whether examples begin alike.
CASES = {
    "every weight": ({}, {}, False),
    "adapters and tokens": ({}, {"lora_rank": 4, "lora_token_ids": (3, 5)}, True),
    "the upper half": ({}, {"lora_rank": 4, "lora_layers": 1}, True),
    "a window and dropout": ({"window_pattern": "SL"}, {"dropout": 0.1}, False),
    "several passes": ({"tie": True}, {"micro_batch": 1}, True),
}


def batches(shares, seed=0):
    """They grow and shrink in tokens and in examples, and only some share a beginning."""
    draw, numbers = random.Random(seed), np.random.default_rng(seed)
    for count, longest, shared in (
        (3, 40, 0),
        (2, 30, 20),
        (5, 280, 30),
        (1, 9, 0),
        (4, 200, 0),
        (3, 60, 40),
    ):
        start = numbers.integers(VOCABULARY, size=shared * shares)
        rests = (numbers.integers(VOCABULARY, size=draw.randint(longest // 2, longest)) for _ in range(count))
        rows = [np.concatenate((start, rest)) for rest in rests]
        yield [Example(row, np.arange(len(row)) > len(row) // 2) for row in rows]


def trainer(case, device, replayed_tokens, **more):
    shape, settings, _ = CASES[case]
    trained = engine(SHAPE | shape, device=device, optimizer="adamw", **settings | more)
    trained.lanes, trained.model.replayed.most_tokens = 1, replayed_tokens
    generator = torch.Generator().manual_seed(0)
    for parameter in trained.parameters.values():  # A zero would hide the gradients behind it.
        if parameter.ndim == 2:
            parameter.data.copy_(0.1 * torch.randn(parameter.shape, generator=generator))
    return trained


def gradients(trained, case):
    """For each batch, the loss and then every gradient. The weights move between batches."""
    for step, examples in enumerate(batches(CASES[case][2]), start=1):
        weight = torch.tensor(1.0, device=trained.device)
        found = [trained._backward(trained.load(examples, step).parts, weight, trained._loss_of)]
        for parameter in trained.parameters.values():
            found.append(parameter.grad.cpu())
            parameter.grad = None
            parameter.data.mul_(1.01)
        yield [each.cpu() for each in found]


def assert_same_gradients(ours, theirs, case, tolerance):
    for found, wanted in zip(gradients(ours, case), gradients(theirs, case), strict=True):
        for name, a, b in zip(["loss", *ours.parameters], found, wanted, strict=True):
            assert (a - b).norm() <= tolerance * b.norm(), name
