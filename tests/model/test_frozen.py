"""Frozen weights in pieces, against plain PyTorch and against peft."""

import bitsandbytes
import peft
import pytest
import torch
import torch.nn.functional as F
from engines import loss_of
from frozen_support import small_pieces, tuner, write_model
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.profiler import profile

from snuglm.model.frozen import DenseWeight
from snuglm.model.loss import Head, summed_loss


@pytest.fixture(scope="module", autouse=True)
def pieces():
    with small_pieces():
        yield


def with_4_bit_layers(model):
    for name, layer in list(model.model.layers.named_modules()):
        if isinstance(layer, torch.nn.Linear):
            options = {"compute_dtype": torch.float32, "compress_statistics": False, "quant_type": "nf4"}
            small = bitsandbytes.nn.Linear4bit(*layer.weight.shape[::-1], layer.bias is not None, **options)
            small.load_state_dict(layer.state_dict())
            model.model.layers.set_submodule(name, small.to("cpu").train())
    model.is_loaded_in_4bit = True
    return model


@pytest.mark.parametrize(
    ("family", "base_dtype", "offload", "targets"),
    [
        ("qwen2", "bf16", "none", ()),
        ("qwen3", "nf4", "none", ()),
        ("llama", "nf4", "disk", ("v_proj", "mlp.up_proj", "layers.1.self_attn.o_proj")),
        ("gpt2", "fp32", "disk", ()),
    ],
)
def test_the_adapters_gradients_equal_those_of_peft(tmp_path, family, base_dtype, offload, targets):
    sizes = {"hidden_size": 128, "intermediate_size": 320} if base_dtype == "nf4" else {}
    reference = write_model(tmp_path, family, **sizes)
    engine = tuner(
        tmp_path,
        base_dtype=base_dtype,
        offload=offload,
        lora_alpha=6,
        lora_targets=targets,
        recompute_layers=1,
    )
    if base_dtype == "nf4":
        reference = with_4_bit_layers(reference)
    config = peft.LoraConfig(
        r=4, lora_alpha=6, target_modules=list(targets) or "all-linear", fan_in_fan_out=family == "gpt2"
    )
    assert_gradients_equal(engine, reference, config)


@pytest.mark.parametrize(
    ("family", "offload", "recomputed"), [("llama", "none", 0), ("llama", "disk", 2), ("gpt2", "none", 2)]
)
def test_adapters_on_the_last_blocks_have_the_gradients_of_pefts(tmp_path, family, offload, recomputed):
    reference = write_model(tmp_path, family)
    engine = tuner(tmp_path, offload=offload, lora_layers=1, recompute_layers=recomputed)
    names = {name.rpartition(".")[2] for name in engine.model.spec.matrices()}
    options = {"layers_to_transform": [engine.model.spec.layers - 1], "fan_in_fan_out": family == "gpt2"}
    assert_gradients_equal(engine, reference, peft.LoraConfig(r=4, target_modules=list(names), **options))


def assert_gradients_equal(engine, reference, config):
    peft.inject_adapter_in_model(config, reference)
    theirs = {
        name.removesuffix(".default.weight").lower(): parameter
        for name, parameter in reference.named_parameters()
        if parameter.requires_grad
    }
    assert theirs.keys() == engine.parameters.keys()
    for name, parameter in engine.parameters.items():
        theirs[name].data.copy_(parameter)
    tokens = torch.randint(300, (3, 17), generator=torch.Generator().manual_seed(0))
    losses = loss_of(engine.model, tokens[:, :-1], tokens[:, 1:]) / 48, reference(tokens, labels=tokens).loss
    sum(losses).backward()
    assert losses[0].item() == pytest.approx(losses[1].item(), rel=1e-5)
    for name, parameter in engine.parameters.items():
        assert (parameter.grad - theirs[name].grad).norm() < 1e-4 * theirs[name].grad.norm(), name


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    st.integers(0, 40),
    st.integers(65, 300),
    st.integers(1, 50),
    st.sampled_from([None, 3.0]),
    st.sampled_from([(), (64, 2)]),
    st.booleans(),
)
def test_the_loss_by_pieces_of_the_vocabulary_equals_the_plain_one(count, vocabulary, rows, cap, ids, biased):
    torch.manual_seed(count)
    hidden, learned = torch.randn(count, 8, requires_grad=True), torch.randn(len(ids), 8, requires_grad=True)
    weight, bias = 3 * torch.randn(vocabulary, 8), torch.randn(vocabulary) if biased else None
    targets, counted = torch.randint(vocabulary, (count,)), torch.rand(count) > 0.2
    targets[:2] = 64
    head = Head(DenseWeight(weight), bias, cap, ids, learned if ids else None)
    ours = summed_loss(hidden, head, targets, torch.float32, rows, counted)
    logits = F.linear(hidden, weight.index_add(0, torch.tensor(ids, dtype=torch.long), learned), bias)
    logits = logits if cap is None else cap * torch.tanh(logits / cap)
    plain = (F.cross_entropy(logits, targets, reduction="none") * counted).sum()
    torch.testing.assert_close(ours, plain, atol=1e-4, rtol=1e-5)
    inputs = [hidden, learned] if ids else [hidden]
    torch.testing.assert_close(
        *(torch.autograd.grad(3 * each, inputs) for each in (ours, plain)), atol=2e-4, rtol=1e-4
    )


@pytest.mark.parametrize("sureness", [4, 8, 12])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_small_loss_in_half_precision_has_as_exact_a_gradient_as_a_large_one(sureness, dtype):
    torch.manual_seed(0)
    weight, targets = F.normalize(torch.randn(512, 64)).to(dtype), torch.randint(512, (16,))
    hidden = ((sureness + 6) * weight[targets]).float().requires_grad_()
    ours = summed_loss(hidden, Head(DenseWeight(weight)), targets, dtype, 16)
    plain = F.cross_entropy(F.linear(hidden, weight.float()), targets, reduction="sum")
    ours, plain = (torch.autograd.grad(each, hidden)[0] for each in (ours, plain))
    assert (ours - plain).norm() < 0.05 * plain.norm()


def test_neither_the_logits_nor_a_widened_head_ever_exist():
    head, hidden = torch.zeros(4096, 64, dtype=torch.bfloat16), torch.zeros(64, 64, requires_grad=True)
    with profile(profile_memory=True) as profiled:
        summed_loss(hidden, Head(DenseWeight(head)), torch.zeros(64).long(), torch.float32, 64).backward()
    assert 0 < max(event.self_cpu_memory_usage for event in profiled.events()) <= head.nbytes / 8


def test_the_error_of_a_product_in_bf16_does_not_grow_with_its_pieces():
    torch.manual_seed(0)
    weight, x = torch.randn(64 * 50, 32).bfloat16(), torch.randn(16, 64 * 50).bfloat16()
    start = (50 * torch.randn(16, 32)).bfloat16()
    exact = torch.addmm(start.float(), x.float(), weight.float())
    rounding = (exact.bfloat16() - exact).norm()
    assert (DenseWeight(weight).times(x, start.clone()) - exact).norm() < 2.5 * rounding
