"""Examples that begin alike are computed once, and get what transformers gives each alone."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from frozen_support import write_model

from snuglm.config.execution import Kernels
from snuglm.data.batches import Example
from snuglm.engine.microbatch import PassLimits, split_batch
from snuglm.model import prefixes
from snuglm.model.weights import empty_model, materialise
from snuglm.runtime.group import Group
from snuglm.weights.locate import open_model

CPU = torch.device("cpu")


def tree(draw):
    """Each example begins with some of an earlier one: none of it, a part, or all."""
    rows = [[draw.randrange(300) for _ in range(30)]]
    for _ in range(7):
        start = draw.choice(rows)[: draw.choice((0, 12, 20, 99))]
        rows.append(start + [draw.randrange(300) for _ in range(draw.choice((0, 3, 25)) or 2 * (not start))])
    return [Example(np.array(row), np.arange(len(row)) >= draw.randrange(1, len(row))) for row in rows]


@pytest.mark.parametrize("seed", range(6))
def test_losses_and_gradients_are_those_of_each_example_alone(tmp_path, monkeypatch, seed):
    draw = random.Random(seed)
    monkeypatch.setattr(prefixes, "BAND_QUERIES", draw.choice((1, 40, 128)))
    theirs = write_model(tmp_path, draw.choice(("qwen3-windowed", "llama")), torch.float32).requires_grad_()
    stored, examples = open_model(str(tmp_path)), tree(draw)
    # Without a GPU's kernel for packed examples, its way attends to one at a time.
    ours = empty_model(stored.spec, Kernels(packed_attention="absent" if seed % 2 else None), torch.float32)
    materialise(ours, CPU)
    for name, parameter in ours.named_parameters():
        parameter.data.copy_(stored.weight(name))
    parts = split_batch(examples, PassLimits.of(ours, draw.choice((2, 8)), 100), Group(), CPU)
    assert sum(part.tokens.numel() for part in parts) < sum(len(each.tokens) - 1 for each in examples)
    for part in parts:
        found, weights = part.sums(part.log_probs(ours)), torch.rand(len(part.examples))
        (found @ weights).backward()
        for example, total, weight in zip(part.examples, found, weights, strict=True):
            ids = torch.from_numpy(example.tokens)
            each = theirs(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
            (weight * each[example.trained[1:]].sum()).backward()
            assert total.item() == pytest.approx(each[example.trained[1:]].sum().item(), rel=1e-5)
    for name, parameter in ours.named_parameters():
        wanted = theirs.get_parameter(name).grad
        assert (parameter.grad - wanted).norm() < 1e-4 * wanted.norm(), name


def test_a_long_shared_beginning_lets_a_pass_hold_more_examples():
    rows = [np.array([*range(200), *[at] * 10]) for at in range(8)]
    examples = [Example(row, np.arange(210) > 204) for row in rows]
    (part,) = split_batch(examples, PassLimits(2, 210, shared_cost=1 / 16), Group(), CPU)
    assert part.tokens.numel() == 200 + 8 * 9


def keeping(kept):
    """Meanwhile `kept` gets the bytes of each storage that is saved for backward."""

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    return torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor)


def attended(shared, own, window, dtype):
    """Four examples' outputs and gradients, ours and each alone in fp64, and the bytes kept for backward."""
    branches = prefixes.branches_of([shared + own] * 4, [0, shared, shared, shared])
    torch.manual_seed(0)
    *inputs, grad = (torch.randn(1, shared + 4 * own, heads, 16).transpose(1, 2) for heads in (4, 2, 2, 4))
    ours, exact = ([each.to(dtype).to(kind).requires_grad_() for each in inputs] for kind in (dtype, float))
    kept, pieces = {}, []
    with keeping(kept):
        found = prefixes.Prefixes(branches, Kernels(), CPU).attend(*ours, window, Kernels())
    for path, count in branches:
        seen = torch.ones(len(path), len(path), dtype=torch.bool).tril().triu(1 - (window or len(path)))
        whole = F.scaled_dot_product_attention(*(each[:, :, path] for each in exact), seen, enable_gqa=True)
        pieces.append(whole[:, :, -count:])
    sides = (found, ours), (torch.cat(pieces, 2), exact)
    results = [[out, *torch.autograd.grad(out, given, grad.to(out.dtype))] for out, given in sides]
    return *results, sum(kept.values())


@pytest.mark.parametrize(("shared", "own"), [(300, 100), (800, 20), (500, 400)])
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)], ids=str)
@pytest.mark.parametrize("window", [0, 200])
def test_attention_is_that_of_each_example_and_keeps_shared_keys_once(shared, own, dtype, error, window):
    found, wanted, kept = attended(shared, own, window, dtype)
    for ours, exact in zip(found, wanted, strict=True):
        assert (ours - exact).norm() < error * exact.norm()
    if not window:  # Queries, keys, values and the output, and a sum for each head.
        assert kept <= 1.1 * sum(each.nbytes for each in found)


def test_past_a_window_the_examples_after_a_long_one_keep_no_copy_of_its_keys():
    branches = prefixes.branches_of([900] * 12, [0] + [800] * 11)
    q, k, v = (torch.randn(1, 800 + 12 * 100, 2, 16).transpose(1, 2).requires_grad_() for _ in range(3))
    kept = {}
    with keeping(kept):
        prefixes.Prefixes(branches, Kernels(), CPU).attend(q, k, v, 50, Kernels())
    assert sum(kept.values()) < 8 * k.nbytes  # A copy for each example would alone take 10.8.


def test_no_tensor_has_the_shared_keys_for_every_example():
    branches = prefixes.branches_of([470] * 12, [0] + [400] * 11)
    q, k, v = (torch.randn(1, 400 + 12 * 70, 4, 64).transpose(1, 2).requires_grad_() for _ in range(3))
    with torch.profiler.profile(profile_memory=True) as profile:
        prefixes.Prefixes(branches, Kernels(), CPU).attend(q, k, v, 0, Kernels()).sum().backward()
    assert k.nbytes <= max(event.self_cpu_memory_usage for event in profile.events()) <= 2 * k.nbytes
