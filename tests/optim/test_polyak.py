from dataclasses import replace

import pytest
import torch

from snuglm.optim.base import Trainable, Update
from snuglm.optim.polyak import FLOOR, Polyak

SHAPES = {"q.lora_a": (4, 24), "q.lora_b": (40, 4), "k.lora_a": (4, 24), "k.lora_b": (40, 4)}
CAP = 3.0


def adapter(beta1=0.3, **options):
    weights = {name: torch.zeros(shape, requires_grad=True) for name, shape in SHAPES.items()}
    rates = {name: 0.01 if name.endswith("a") else 0.09 for name in SHAPES}
    trainables = {name: Trainable(weights[name], rates[name]) for name in SHAPES}
    return weights, Polyak(trainables, CAP, (beta1, 0.99), **options)


def gradients(seed):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator) for name, shape in SHAPES.items()}


def moves(weights, optimizer, grads, loss, **terms):
    before = {name: weight.detach().clone() for name, weight in weights.items()}
    for name, weight in weights.items():
        weight.grad = grads[name].clone()
    optimizer.step(replace(Update.plain(1), loss=torch.tensor(loss), **terms))
    return {name: before[name] - weight.detach() for name, weight in weights.items()}


def test_under_the_cap_the_first_matrix_moves_as_by_pytorchs_adam():
    ours, theirs = adapter(), torch.zeros(4, 24, requires_grad=True)
    adam = torch.optim.Adam([theirs], 0.01, betas=(0.3, 0.99))
    for seed in range(5):
        moves(*ours, gradients(seed), 1e9)
        theirs.grad = gradients(seed)["q.lora_a"]
        adam.step()
    torch.testing.assert_close(ours[0]["q.lora_a"], theirs)


def test_the_second_matrix_moves_about_equally_far_in_every_direction():
    grads = gradients(0)
    grads["q.lora_b"] = grads["q.lora_b"][:, :1] + 0.5 * grads["q.lora_b"]
    assert torch.linalg.cond(grads["q.lora_b"].sign()) > 3
    values = torch.linalg.svdvals(moves(*adapter(), grads, 1e9)["q.lora_b"]) / (0.09 * 40**0.5)
    assert values.min() > 0.65 and values.max() < 1.25


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("rate", [1.0, 0.25])
def test_a_capped_step_takes_the_cap_times_the_loss_off_it(seed, rate):
    ours, loss = adapter(beta1=0.0), 0.2**seed
    for grads in (gradients(seed), gradients(seed + 9)):
        moved = moves(*ours, grads, loss, rate=rate)
        assert sum((moved[name] * grads[name]).sum() for name in SHAPES) == pytest.approx(
            rate * CAP * (loss - FLOOR), rel=1e-3
        )


def test_momentum_alone_does_not_move_a_model_that_has_no_loss():
    ours = adapter()
    first = moves(*ours, gradients(0), 1.0)
    second = moves(*ours, {name: -1e-6 * grad for name, grad in gradients(0).items()}, 1.01 * FLOOR)
    assert all(second[name].norm() < 1e-4 * first[name].norm() for name in SHAPES)


def test_the_steps_end_as_the_loss_and_its_gradient_vanish_together():
    ours, lengths = adapter(), []
    for loss in (0.5**step for step in range(20)):
        grads = {name: loss * grad for name, grad in gradients(0).items()}
        lengths.append(moves(*ours, grads, loss)["q.lora_b"].norm())
    assert all(lengths[:12]) and not any(lengths[13:])


def test_under_the_floor_nothing_moves_wherever_the_direction_points(monkeypatch):
    monkeypatch.setattr("snuglm.optim.polyak.orthogonalise_columns", lambda moves, *rest: -moves)
    assert not any(move.any() for move in moves(*adapter(), gradients(0), FLOOR / 2).values())


def test_the_stacks_change_nothing():
    torch.testing.assert_close(*(moves(*adapter(stack_elements=n), gradients(0), 1.0) for n in (0, 2**20)))


@pytest.mark.parametrize("value", [torch.inf, torch.nan, 3e38])
@pytest.mark.parametrize("loss", [1.0, torch.nan, torch.inf])
def test_a_skipped_step_leaves_no_trace(value, loss):
    skipping, plain = adapter(), adapter()
    bad = {name: torch.full(shape, value) for name, shape in SHAPES.items()}
    assert not any(move.any() for move in moves(*skipping, bad, loss, keep=torch.zeros(())).values())
    torch.testing.assert_close(moves(*skipping, gradients(0), 1.0), moves(*plain, gradients(0), 1.0))


@pytest.mark.parametrize("loss", [0.0, 1.0])
def test_no_gradient_moves_nothing(loss):
    zeros = {name: torch.zeros(shape) for name, shape in SHAPES.items()}
    assert not any(move.any() for move in moves(*adapter(), zeros, loss).values())
