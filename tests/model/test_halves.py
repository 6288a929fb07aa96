"""A block's halves in one call each, against the same kernels called one at a time."""

import dataclasses
import random

import pytest
import torch

from snuglm.config.adapter import Adapter
from snuglm.config.execution import Kernels
from snuglm.config.shape import Shape
from snuglm.model import products
from snuglm.model.fused import cpu, halves
from snuglm.model.projection import watching
from snuglm.model.weights import empty_model, materialise
from snuglm.runtime.detect import detect

pytestmark = pytest.mark.skipif(not detect("cpu").fused, reason="needs Linux, AVX2 and g++")
TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


@pytest.fixture
def called(monkeypatch):
    names, call = [], cpu.call_with_struct
    monkeypatch.setattr(cpu, "call_with_struct", lambda name, *rest: names.append(name) or call(name, *rest))
    products.choose_own(True)
    return names


def model_of(draw, adapter=None, **changes):
    heads, size = draw.choice([(2, 24), (4, 16), (6, 10)])
    spec = Shape(
        layers=2, width=heads * size, heads=heads, kv_heads=2, mlp=draw.choice([40, 200]), context=128
    )
    spec = dataclasses.replace(spec.resolve(50), **{"qk_norm": draw.random() < 0.5} | changes)
    kernels = Kernels(draw.choice([*TYPES]), fused=True, fused_keys=4096)
    model = empty_model(spec, kernels, TYPES[draw.choice([*TYPES])], adapter)
    materialise(model, torch.device("cpu"))
    torch.manual_seed(draw.randrange(1000))
    for parameter in model.parameters():
        parameter.data.normal_(parameter.ndim == 1, 0.1)
    return model


def results(model, tokens, **given):
    """What it makes of them without gradients and with, and then those."""
    with torch.no_grad():
        scored = model.hidden(tokens, **given)
    hidden, trained = (
        model.hidden(tokens, **given),
        [each for each in model.parameters() if each.requires_grad],
    )
    grad = torch.randn(hidden.shape, generator=torch.Generator().manual_seed(0))
    return scored, hidden, *torch.autograd.grad(hidden, trained, grad, materialize_grads=True)


@pytest.mark.parametrize("seed", range(24))
def test_they_give_the_bits_of_the_single_kernels(compiled_for, called, monkeypatch, seed):
    draw = random.Random(seed)
    targets = draw.choice([(), ("k_proj", "v_proj", "up_proj"), ("q_proj", "o_proj", "down_proj")])
    adapter = (
        Adapter(draw.choice([1, 5, 16]), 7.0, targets, layers=draw.choice([None, 1])) if seed % 2 else None
    )
    model = model_of(draw, adapter, qkv_bias=bool(adapter) and draw.random() < 0.5)
    model.recomputed_blocks = draw.randint(0, 2)
    tokens = torch.randint(50, draw.choice([(1, 1), (3, 23), (1, 128), (9, 128)]))
    given = draw.choice([{}, {"where": torch.arange(0, tokens.numel(), 3)}, {"where": torch.arange(0)}])
    ours = results(model, tokens, **given)
    assert {"opening", "closing", "opening_backward"} <= {*called}
    monkeypatch.setattr(halves, "MOST_NUMBERS", 0)
    assert all(map(torch.equal, ours, results(model, tokens, **given)))


def test_an_adapter_that_is_switched_off_is_left_out(called, monkeypatch):
    model, tokens = model_of(random.Random(0), Adapter(4, 8.0)), torch.randint(50, (2, 9))
    with torch.no_grad(), model.without_adapter():
        ours = model.hidden(tokens)
        monkeypatch.setattr(halves, "MOST_NUMBERS", 0)
        assert torch.equal(ours, model.hidden(tokens)) and "closing" in called


def test_trained_biases_and_watched_inputs_take_the_single_kernels(called):
    tokens, seen = torch.randint(50, (2, 9)), []
    biased = model_of(random.Random(0), qkv_bias=True)
    biased.hidden(tokens).square().sum().backward()
    assert biased.blocks[0].self_attn.v_proj.bias.grad.any()
    with watching(lambda x, weights: seen.append(len(weights))):
        model_of(random.Random(0)).hidden(tokens)
    assert seen == [3, 1, 2, 1] * 2 and {*called} == {"products"}


@pytest.mark.parametrize("adapter", [None, Adapter(2, 4)])
def test_large_trained_matrices_go_one_at_a_time(called, monkeypatch, adapter):
    model = model_of(random.Random(0), adapter)
    monkeypatch.setattr(halves, "MOST_NUMBERS", 4 * model.spec.width)
    results(model, torch.tensor([[1, 2, 3]]))
    assert ("closing_backward" in called) == bool(adapter)
