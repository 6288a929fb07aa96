"""Polyak steps by a CPU's own kernel, against those by PyTorch's operators."""

from dataclasses import replace

import pytest
import torch
from engines import EXACT, engine

from snuglm.engine.fused_polyak import FusedPolyak
from snuglm.optim.base import Trainable, Update
from snuglm.optim.polyak import Polyak
from snuglm.runtime.detect import detect

pytestmark = pytest.mark.skipif(not detect("cpu").fused, reason="needs Linux, AVX2 and g++")
SHAPES = {"q.lora_a": (16, 200), "q.lora_b": (2100, 16), "k.lora_a": (5, 33), "k.lora_b": (97, 5)}
SHAPES |= {"v.lora_a": (1, 7), "v.lora_b": (3, 1)}


def moved(kind, spoil=lambda grad: grad, loss=0.5, **terms):
    """The weights, which begin at zero, and the state after three steps."""
    torch.manual_seed(0)
    trainables = {name: Trainable(torch.zeros(SHAPES[name]), 0.01 * at) for at, name in enumerate(SHAPES, 1)}
    optimizer = kind(trainables, 2.5, (0.5, 0.99))
    terms = {name: torch.tensor(value) for name, value in (terms | {"loss": loss}).items()}
    for number in range(3):
        for each in trainables.values():
            each.parameter.grad = spoil(torch.randn(each.parameter.shape))
        optimizer.step(replace(Update.plain(number, 0.5), **terms))
    state = [tensor for each in optimizer.state.values() for tensor in each.values()]
    return [each.weight for each in trainables.values()] + state


CASES = {
    "capped": {},
    "under the cap": {"loss": 1e9},
    "under the floor": {"loss": 1e-5},
    "clipped": {"divisor": 7.0, "clipped": 1 / 7},
    "tiny": {"spoil": lambda grad: grad * 1e-9},
    "zero": {"spoil": lambda grad: grad * 0},
    "by columns": {"spoil": lambda grad: grad.T.contiguous().T},
    "not finite": {
        "spoil": lambda grad: grad.masked_fill(grad > 2, torch.inf).masked_fill(grad < -2, torch.nan)
    },
    "no loss": {"loss": torch.nan},
    "skipped": {"keep": 0.0},
}


@pytest.mark.parametrize("case", CASES)
def test_it_moves_as_the_plain_one(compiled_for, case):
    for own, right in zip(moved(FusedPolyak, **CASES[case]), moved(Polyak, **CASES[case]), strict=True):
        assert (own - right).norm() <= 1e-4 * right.norm()


def test_no_bit_depends_on_the_threads():
    wanted, threads = moved(FusedPolyak), torch.get_num_threads()
    try:
        torch.set_num_threads(threads + 3)
        assert all(map(torch.equal, moved(FusedPolyak), wanted))
    finally:
        torch.set_num_threads(threads)


def test_a_model_with_the_fused_kernels_gets_it():
    kinds = [type(engine({"width": width}, **EXACT).optimizers[0]) for width in (96, 32)]
    assert kinds == [FusedPolyak, Polyak]
