"""Muon by a CPU's own kernels, against the one by PyTorch's operators."""

from dataclasses import replace

import pytest
import torch

from snuglm.engine import fused_muon
from snuglm.engine.fused_muon import FusedMuon
from snuglm.optim.base import Trainable, Update
from snuglm.optim.muon import Muon
from snuglm.runtime.detect import detect

pytestmark = pytest.mark.skipif(not detect("cpu").fused, reason="needs Linux, AVX2 and g++")
SHAPES = [(32, 32), (200, 190), (97, 31), (31, 97), (24, 1), (32, 32), (1, 5)]


def moved(kind, dtype=torch.float32, step=Muon.step, spoil=lambda grad: grad, **terms):
    """The weights' movements and the momenta after three steps."""
    torch.manual_seed(0)
    first = [torch.randn(shape) for shape in SHAPES]
    trainables = {
        f"w{at}": Trainable(x.clone(), 0.01 * (1 + at), 0.1 * (at % 2)) for at, x in enumerate(first)
    }
    optimizer = kind(trainables, dtype=dtype)
    for number in range(3):
        for each in trainables.values():
            each.parameter.grad = spoil(torch.randn(each.parameter.shape))
        update = replace(Update.plain(number, 0.5), **{name: torch.tensor(x) for name, x in terms.items()})
        optimizer.step(update) if step is Muon.step else step(optimizer, update)
    movements = [each.weight - before for each, before in zip(trainables.values(), first, strict=True)]
    return movements + [optimizer.state[name]["momentum"] for name in trainables]


CASES = {
    "plain": {},
    "clipped": {"divisor": 7.0},
    "tiny": {"spoil": lambda grad: grad * 1e-12},
    "zero": {"spoil": lambda grad: grad * 0},
    "by columns": {"spoil": lambda grad: grad.T.contiguous().T},
    "not finite": {
        "spoil": lambda grad: grad.masked_fill(grad > 2, torch.inf).masked_fill(grad < -2, torch.nan)
    },
    "skipped": {"keep": 0.0},
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-4), (torch.bfloat16, 0.05)])
def test_it_moves_as_the_plain_one(compiled_for, dtype, tolerance, case):
    for own, right in zip(
        moved(FusedMuon, dtype, **CASES[case]), moved(Muon, dtype, **CASES[case]), strict=True
    ):
        assert (own - right).norm() <= tolerance * right.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_how_the_matrices_are_shared_out_changes_no_bit(monkeypatch, dtype):
    def in_portions(optimizer, update):
        for names in optimizer.portions(len(SHAPES)):
            optimizer.step(update, names)

    whole = moved(FusedMuon, dtype)
    assert all(map(torch.equal, whole, moved(FusedMuon, dtype, in_portions)))
    monkeypatch.setattr(fused_muon, "MOST_OF_A_THREAD", 2000)
    assert all(map(torch.equal, whole, moved(FusedMuon, dtype)))
