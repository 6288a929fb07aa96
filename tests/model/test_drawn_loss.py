"""The loss whose gradient goes through drawn tokens, against PyTorch's exact one."""

import pytest
import torch
import torch.nn.functional as F
from engines import differing, engine, examples, state, steps

from snuglm.model.fused.drawn_loss import DRAWS, drawn_loss
from snuglm.runtime.detect import detect

pytestmark = pytest.mark.skipif(not detect("cpu").fused, reason="needs Linux, AVX2 and g++")
FP32, BF16 = torch.float32, torch.bfloat16
WIDE = {"width": 96, "heads": 2, "kv_heads": 2}


def problem(count, width, vocabulary, listed=0, spread=2):
    torch.manual_seed(0)
    hidden, head = torch.randn(count, width), spread * torch.randn(vocabulary, width) / width**0.5
    shortlist = (torch.randperm(vocabulary)[:listed].sort().values, torch.rand(listed)) if listed else None
    return (
        hidden.bfloat16().float(),
        head.bfloat16().float(),
        shortlist,
        torch.randint(listed or vocabulary, (count,)),
    )


def exactly(hidden, head, shortlist, targets):
    logits = hidden @ head[shortlist[0]].T + shortlist[1] if shortlist else hidden @ head.T
    return F.cross_entropy(logits, targets, reduction="sum")


def with_gradients(loss, hidden, head, *others):
    leaves = [each.clone().requires_grad_() for each in (hidden, head)]
    found = loss(*leaves, *others)
    return found.detach(), *torch.autograd.grad(3 * found, leaves)


@pytest.mark.parametrize(("dtype", "tolerance"), [(FP32, 2e-3), (BF16, 1e-2)])
@pytest.mark.parametrize(
    "case", [(9, 40, 300), (7, 16, 1000, 77), (5, 3, 2), (4, 20, 16), (4, 20, 17), (3, 8, 5)]
)
def test_the_loss_is_exact_and_the_gradients_are_right_on_average(compiled_for, case, dtype, tolerance):
    given, starts = problem(*case), (torch.arange(512) * 2 + 1) * 2**21
    found = [with_gradients(drawn_loss, *given, each.expand(case[0]), dtype, 4) for each in starts]
    assert len({float(loss) for loss, *_ in found}) == 1
    for own, right in zip(zip(*found, strict=True), with_gradients(exactly, *given), strict=True):
        assert (torch.stack(own).mean(0) - right).norm() <= tolerance * right.norm()


@pytest.mark.parametrize("spread", [0.1, 2, 8])
def test_it_adds_little_to_the_noise_that_the_targets_bring(spread):
    hidden, head, _, _ = problem(2000, 32, 500, spread=spread)
    given = hidden, head, None, torch.multinomial((hidden @ head.T).softmax(1), 1)[:, 0]
    found = with_gradients(drawn_loss, *given, torch.randint(2**31, (2000,)), FP32, 512)
    for own, right in zip(found[1:], with_gradients(exactly, *given)[1:], strict=True):
        assert 0 < (own - right).square().sum() < 1.2 / DRAWS * right.square().sum()


@pytest.mark.parametrize("fault", ["nan", "inf", "target"])
def test_a_fault_shows_in_the_loss_and_both_gradients(compiled_for, fault):
    hidden, head, _, targets = problem(3, 8, 21)
    if fault == "target":
        targets[1] = 21
    else:
        hidden[1, 2] = float(fault)
    found = with_gradients(drawn_loss, hidden, head, None, targets, torch.zeros(3).long(), FP32, 4)
    assert not any(each.isfinite().all() for each in found)


def test_no_targets_give_zeros():
    found = with_gradients(drawn_loss, *problem(0, 8, 21), torch.zeros(0).long(), FP32, 4)
    assert not any(each.any() for each in found)


def test_the_threads_change_no_bit(monkeypatch):
    given, noise, found = problem(900, 72, 300), torch.randint(2**31, (900,)), []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda count=threads: count)
        found.append(with_gradients(drawn_loss, *given, noise, FP32, 512))
    assert all(map(torch.equal, *found))


@pytest.mark.parametrize("more", [{}, {"dropout": 0.1}, {"weights_dtype": "bf16"}])
@pytest.mark.parametrize("tie", [False, True])
def test_the_micro_batch_does_not_change_what_is_drawn(tie, more):
    def gradients(**settings):
        trained = engine(WIDE | {"tie": tie}, **more, **settings)
        parts = trained.load(examples(), 1, negatives=4).parts
        losses = sum(trained.objective.loss(trained.model, part) for part in parts)
        return torch.autograd.grad(losses, trained.model.head.weight)[0].float()

    whole, exact = gradients(draws_errors=True), gradients()
    assert (whole - gradients(draws_errors=True, micro_batch=1)).norm() < 0.01 * exact.norm()
    assert 0.05 * exact.norm() < (whole - exact).norm() < 0.4 * exact.norm()


def test_without_the_kernels_such_a_recipe_takes_the_exact_gradient():
    narrow = [engine(draws_errors=each) for each in (True, False)]
    for each in narrow:
        steps(each, [examples()])
    assert not differing(*map(state, narrow))
