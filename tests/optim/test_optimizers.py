import functools

import pytest
import torch

from snuglm.config.recipe import Recipe
from snuglm.optim.adamw import AdamW
from snuglm.optim.base import Trainable, Update
from snuglm.optim.lion import Lion
from snuglm.optim.muon import Muon
from snuglm.optim.orthogonal import CLASSIC, orthogonalise
from snuglm.optim.rounding import SLICE, noise, round_stochastically_
from snuglm.optim.scaler import FIRST_SCALE, STEPS_BEFORE_GROWTH, LossScaler
from snuglm.optim.schedule import rate

SHAPES = [(32, 32), (32, 32), (96, 32), (32, 96), (24, 32)]


def weights(dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype).requires_grad_() for shape in SHAPES]


def trainables(parameters, lr=0.01, decay=0.1):
    return {f"w{at}": Trainable(parameter, lr, decay) for at, parameter in enumerate(parameters)}


def give_gradients(parameters, step):
    generator = torch.Generator().manual_seed(step)
    for parameter in parameters:
        parameter.grad = torch.randn(parameter.shape, generator=generator).to(parameter.dtype)


def movements(make, take_step):
    parameters = weights()
    optimizer = make(parameters)
    for step in range(1, 6):
        give_gradients(parameters, step)
        take_step(optimizer, step)
    return [(after - before).detach() for after, before in zip(parameters, weights(), strict=True)]


def ours(make):
    return movements(
        lambda parameters: make(trainables(parameters)), lambda o, step: o.step(Update.plain(step))
    )


@pytest.mark.parametrize("fused", [True, False])
def test_adamw_agrees_with_pytorch(fused):
    theirs = movements(lambda p: torch.optim.AdamW(p, 0.01, (0.9, 0.95), 1e-8, 0.1), lambda o, _: o.step())
    mine = ours(lambda given: AdamW(given, betas=(0.9, 0.95), eps=1e-8, fused=fused))
    torch.testing.assert_close(mine, theirs, atol=2e-6, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_muon_agrees_with_pytorch(dtype):
    theirs = movements(lambda p: torch.optim.Muon(p, 0.01, weight_decay=0.1), lambda o, _: o.step())
    mine = ours(lambda given: Muon(given, dtype=dtype, momentum=0.95, coefficients=CLASSIC))
    for own, reference in zip(mine, theirs, strict=True):
        assert (own - reference).norm() < 0.03 * reference.norm()  # PyTorch's runs in bf16.


@pytest.mark.parametrize("shape", [(64, 256), (256, 64), (64, 96)])
@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e8])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_singular_values_end_near_one_at_any_scale(shape, scale, dtype):
    matrices = torch.randn(2, *shape, generator=torch.Generator().manual_seed(1)) * scale
    values = torch.linalg.svdvals(orthogonalise(matrices, dtype).float())
    assert values.min() > 0.6 and values.max() < 1.3


def test_a_gradient_of_low_rank_stays_bounded():
    generator = torch.Generator().manual_seed(2)
    matrices = torch.randn(3, 512, 2, generator=generator) @ torch.randn(3, 2, 128, generator=generator)
    matrices[0] = 0
    assert torch.linalg.svdvals(orthogonalise(matrices, torch.float32)).max() < 1.3


def test_lion_moves_each_weight_by_exactly_the_rate():
    parameters = [torch.zeros(50, 40, requires_grad=True)]
    lion = Lion(trainables(parameters, lr=0.125, decay=0.0))
    for step in (1, 2, 3):
        before = parameters[0].detach().clone()
        give_gradients(parameters, step)
        lion.step(Update.plain(step))
        assert (parameters[0] - before).abs().unique().tolist() == [0.125]


def test_lion_state_stays_bf16_through_a_plain_load():
    parameters = weights()
    first, second = Lion(trainables(parameters)), Lion(trainables(weights()))
    give_gradients(parameters, 1)
    first.step(Update.plain(1))
    second.load_state_dict(first.state_dict())
    for name, state in second.state_dict().items():
        assert state["momentum"].dtype == torch.bfloat16 and state["momentum"].any()
        assert torch.equal(state["momentum"], first.state[name]["momentum"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("make", [AdamW, Lion, Muon, lambda given: AdamW(given, fused=False)])
def test_a_step_that_is_not_kept_changes_nothing(make, dtype):
    parameters = weights(dtype)
    optimizer = make(trainables(parameters))
    give_gradients(parameters, 1)
    optimizer.step(Update.plain(1))
    held = [*parameters, *(tensor for state in optimizer.state.values() for tensor in state.values())]
    before = [tensor.detach().clone() for tensor in held]
    give_gradients(parameters, 2)
    parameters[0].grad[0, :3] = torch.tensor([torch.inf, torch.nan, 3e38])
    optimizer.step(Update(2, 1.0, torch.zeros(()), torch.ones(())))
    assert all(map(torch.equal, held, before))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("make", [AdamW, Lion, Muon, functools.partial(AdamW, fused=False)])
def test_the_buckets_of_a_gpu_change_nothing(make, dtype):
    ends = []
    for elements in (0, 4096, 2 * SLICE):
        parameters = weights(dtype)
        if make is not Muon:  # One that is cut into slices.
            parameters.insert(2, torch.ones(SLICE // 32 + 8, 32, dtype=dtype, requires_grad=True))
        optimizer = make(trainables(parameters), bucket_elements=elements)
        for step in (1, 2):
            give_gradients(parameters, step)
            optimizer.step(Update.plain(step))
        ends.append([parameters, optimizer.state_dict()])
    torch.testing.assert_close(ends[1:], ends[:1] * 2, atol=0, rtol=0)


def test_stochastic_rounding_keeps_the_mean_and_repeats():
    noises = [noise(key, 200_000, torch.device("cpu")) for key in (1, 1, 2)]
    rounded = [round_stochastically_(torch.full((200_000,), -1.001), each).bfloat16() for each in noises]
    assert rounded[0].double().mean().item() == pytest.approx(-1.001, abs=3e-5)
    assert rounded[0].unique().tolist() == [-1.0078125, -1.0]
    assert torch.equal(rounded[0], rounded[1]) and not torch.equal(rounded[0], rounded[2])


def test_updates_far_below_bf16_resolution_add_up():
    weight = torch.ones(100, 100, dtype=torch.bfloat16, requires_grad=True)
    lion = Lion({"w": Trainable(weight, 1e-4)})
    for step in range(1, 201):
        weight.grad = torch.ones_like(weight)
        lion.step(Update.plain(step))
    assert weight.float().mean().item() == pytest.approx(0.98, abs=1e-3)


def test_the_rate_warms_up_holds_and_decays():
    recipe = Recipe(1, 8, steps=100, warmup_steps=10, decay_fraction=0.5)
    shares = [rate(recipe, step, (step - 1) / 100) for step in (1, 10, 51, 76, 100)]
    assert shares == pytest.approx([0.1, 1, 1, 0.5, 0.02])


def test_a_short_peak_falls_to_a_tenth_before_the_decay():
    recipe = Recipe(1, 8, steps=400, warmup_steps=4, peak_steps=6, decay_fraction=0.5)
    shares = [rate(recipe, step, (step - 1) / 400) for step in (2, 4, 10, 20, 100, 301)]
    assert shares == pytest.approx([0.5, 1, 1, 0.25, 0.1, 0.05])


def test_the_loss_scale_halves_on_overflow_and_grows_when_calm():
    scaler = LossScaler(True, torch.device("cpu"))
    scaler.update(torch.zeros(()))
    assert scaler.scale == FIRST_SCALE / 2
    for _ in range(STEPS_BEFORE_GROWTH):
        assert scaler.scale == FIRST_SCALE / 2
        scaler.update(torch.ones(()))
    assert scaler.scale == FIRST_SCALE
