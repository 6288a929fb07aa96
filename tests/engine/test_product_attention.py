"""Where a CPU trains attention by plain products, and what that keeps and learns."""

import dataclasses
from unittest.mock import Mock

import pytest
import torch
from engines import VOCABULARY, differing, examples, loss_of, state, steps

from snuglm.config.execution import Execution
from snuglm.config.recipe import Recipe
from snuglm.config.shape import Shape
from snuglm.engine.engine import Engine
from snuglm.model.product_attention import attend_by_products
from snuglm.plan.memory import predict
from snuglm.runtime import policy
from snuglm.runtime.hardware import Hardware

CPU = Hardware("cpu", "CPU", 1, 2**34, 2**34, threads=1, native=("fp32", "bf16"))
SPEC = Shape(layers=2, width=32, heads=4, kv_heads=2, context=256).resolve(VOCABULARY)
RECIPE, EXECUTION = Recipe(2, 256, 10), Execution(2, precision="bf16")


def test_it_needs_native_bf16_normalised_scores_whole_bands_and_room():
    def chosen(**changes):
        parts = (SPEC, RECIPE, EXECUTION, CPU)
        own = ({name: value for name, value in changes.items() if hasattr(part, name)} for part in parts)
        return policy.product_attention(
            *(dataclasses.replace(p, **o) for p, o in zip(parts, own, strict=True))
        )

    assert chosen() and chosen(context=1024) and chosen(recompute_layers=2, in_backward=True)
    assert chosen(memory_limit=2**33)
    for change in (
        *(
            {"native": ("fp32",)},
            {"precision": "fp32"},
            {"kind": "cuda"},
            {"qk_norm": False},
            {"lora_rank": 8},
        ),
        *(
            {"context": 200},
            {"context": 2048},
            {"memory_limit": 2**30},
            {"compile": True},
            {"total_memory": 2**23},
        ),
    ):
        assert not chosen(**change), change


def test_it_has_the_fused_kernels_gradients_and_the_plan_knows_what_more_it_keeps():
    def trained(execution):
        model, kept = Engine(SPEC, RECIPE, execution, CPU).model, {}

        def keep(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        tokens = torch.stack([torch.from_numpy(each.tokens) for each in examples(lengths=(257, 257))])
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            loss = loss_of(model, tokens[:, :-1], tokens[:, 1:])
        grads = torch.autograd.grad(loss, list(model.parameters()))
        return grads, sum(kept.values()), predict(SPEC, RECIPE, execution, CPU).activations

    products, fused = trained(EXECUTION), trained(dataclasses.replace(EXECUTION, memory_limit=2**30))
    for own, right in zip(products[0], fused[0], strict=True):
        assert (own - right).norm() <= 0.03 * right.norm()
    assert products[1] - fused[1] == pytest.approx(products[2] - fused[2], rel=0.05)
    assert products[1] > fused[1]


@pytest.mark.parametrize(("gain", "length", "calls"), [(1, 256, 2), (1, 128, 2), (1, 200, 0), (8, 256, 1)])
def test_a_block_with_large_scores_or_a_partial_band_takes_the_fused_kernel(monkeypatch, gain, length, calls):
    trained, called = Engine(SPEC, RECIPE, EXECUTION, CPU), Mock(wraps=attend_by_products)
    monkeypatch.setattr("snuglm.model.transformer.attend_by_products", called)
    trained.model.blocks[0].self_attn.k_norm.weight.data *= gain
    steps(trained, [examples(lengths=(length + 1,) * 2)])
    trained.loss(examples(lengths=(257,)))
    assert called.call_count == calls


@pytest.mark.parametrize("saver", [{"recompute_layers": 2}, {"in_backward": True}])
def test_saving_memory_changes_no_bit_though_freed_memory_is_no_longer_kept(monkeypatch, saver):
    monkeypatch.setattr(policy, "MIB", 1)  # No step is small enough to keep it anyway.
    recipe = dataclasses.replace(RECIPE, clip=0.0, optimizer="adamw")
    pair = [Engine(SPEC, recipe, dataclasses.replace(EXECUTION, **flags), CPU) for flags in ({}, saver)]
    for each in pair:
        steps(each, [examples(seed, (257, 257)) for seed in range(2)])
    assert not differing(*map(state, pair))
