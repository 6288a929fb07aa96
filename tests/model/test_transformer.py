import pytest
import torch
import torch.nn.functional as F
from engines import load_model, loss_of
from hypothesis import given, settings
from hypothesis import strategies as st
from models import KINDS, reference_model
from torch.profiler import profile

from snuglm.config.execution import Kernels
from snuglm.config.shape import Shape
from snuglm.model.init import first_weight
from snuglm.model.loss import Head, summed_loss
from snuglm.model.weights import empty_model
from snuglm.weights.locate import open_model


def model_of(spec, kernels=None):
    def weight(name):
        return first_weight(name, spec.shapes()[name], spec, 0, True).add(0.05)

    return load_model(spec, weight, kernels or Kernels()).requires_grad_()


@pytest.mark.parametrize("kind", KINDS)
def test_hand_written_gradients_equal_those_of_transformers(kind, tmp_path):
    reference = reference_model(tmp_path, kind).requires_grad_()
    stored = open_model(str(tmp_path))
    model = load_model(stored.spec, stored.weight, Kernels(loss_rows=7)).requires_grad_()
    tokens = torch.randint(stored.spec.vocab_size, (3, 41), generator=torch.Generator().manual_seed(0))
    ours, theirs = loss_of(model, tokens[:, :-1], tokens[:, 1:]) / 120, reference(tokens, labels=tokens).loss
    (ours + theirs).backward()
    assert ours.item() == pytest.approx(theirs.item(), rel=1e-5)
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(parameter.grad, reference.get_parameter(name).grad, atol=2e-5, rtol=1e-3)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 40), st.integers(2, 50), st.integers(1, 50))
def test_chunked_loss_equals_the_plain_one(count, vocabulary, rows):
    torch.manual_seed(count)
    inputs = [torch.randn(count, 8, requires_grad=True), torch.randn(vocabulary, 8, requires_grad=True)]
    targets = torch.randint(vocabulary, (count,))
    ours = summed_loss(inputs[0], Head(inputs[1]), targets, torch.float32, rows)
    plain = F.cross_entropy(F.linear(*inputs), targets, reduction="sum")
    torch.testing.assert_close(ours, plain, atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(
        *(torch.autograd.grad(3 * each, inputs) for each in (ours, plain)), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("widened", [1, 150, 10**6])
def test_half_precision_logits_may_be_widened_a_band_at_a_time(widened, monkeypatch):
    monkeypatch.setattr("snuglm.model.loss.WIDENED_LOGITS", widened)
    torch.manual_seed(0)
    inputs = [torch.randn(*shape).bfloat16().float().requires_grad_() for shape in ((37, 8), (50, 8), (50,))]
    targets, counted = torch.randint(50, (37,)), torch.rand(37)
    ours = summed_loss(inputs[0], Head(*inputs[1:], cap=5.0), targets, torch.bfloat16, 20, counted)
    plain = F.cross_entropy(5 * torch.tanh(F.linear(*inputs) / 5), targets, reduction="none") @ counted
    assert ours.item() == pytest.approx(plain.item(), rel=2e-3)
    for own, right in zip(*(torch.autograd.grad(each, inputs) for each in (ours, plain)), strict=True):
        assert (own - right).norm() < 1e-2 * right.norm()


def test_the_full_logits_never_exist():
    model = model_of(Shape(layers=1, width=16, context=128).resolve(65536), Kernels(loss_rows=256))
    tokens = torch.zeros(16, 128, dtype=torch.long)
    with profile(profile_memory=True) as profiled:
        loss_of(model, tokens, tokens).backward()
    largest = max(event.self_cpu_memory_usage for event in profiled.events())
    assert 2**20 < largest <= 4 * tokens.numel() * 65536 / 8


@pytest.mark.parametrize("grouped", [True, False])
def test_attention_stays_in_the_fused_kernel(grouped):
    spec = Shape(layers=2, width=32, heads=4, kv_heads=2, context=64, window_pattern="SL").resolve(97)
    model, tokens = model_of(spec, Kernels("fp32", grouped, grouped)), torch.zeros(2, 64, dtype=torch.long)
    with profile() as profiled:
        loss_of(model, tokens, tokens).backward()
    names = " ".join(event.key for event in profiled.key_averages())
    assert "flash_attention" in names and "attention_math" not in names


def test_packed_examples_do_not_see_each_other():
    model = model_of(Shape(layers=2, width=32, context=16).resolve(97))
    first, second = torch.arange(5), torch.arange(10, 17)
    packed = [
        model.hidden(torch.cat((each, second))[None], lengths=[5, 7])[5:] for each in (first, first + 40)
    ]
    assert torch.equal(*packed)
    torch.testing.assert_close(packed[0], model.hidden(second[None]), atol=1e-4, rtol=1e-4)


def test_a_model_is_described_without_memory():
    model = empty_model(Shape(preset="1.5b").resolve(8192), Kernels(), torch.float32)
    assert all(parameter.is_meta for parameter in model.parameters())
    assert sum(parameter.numel() for parameter in model.parameters()) == 1_523_202_304
