"""Products by another route equal PyTorch's own."""

import random
from dataclasses import replace

import pytest
import torch

from snuglm.config.execution import Execution
from snuglm.config.recipe import Recipe
from snuglm.config.shape import Shape
from snuglm.model import products
from snuglm.runtime import policy
from snuglm.runtime.detect import _cpu
from snuglm.runtime.hardware import Hardware


@pytest.fixture
def threads(monkeypatch):
    """Sets how many share a product's columns. Returns the shapes of what each was given."""
    given, bmm = [], torch.bmm
    monkeypatch.setattr(products, "_onednn", False)
    monkeypatch.setattr(products, "_by_columns", True)
    monkeypatch.setattr(torch, "bmm", lambda a, b: given.append(tuple(b.shape)) or bmm(a, b))

    def choose(count):
        monkeypatch.setattr(torch, "get_num_threads", lambda: count)
        return given

    return choose


@pytest.mark.parametrize("seed", range(20))
def test_columns_dealt_out_to_any_number_of_threads_give_the_same_product(threads, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    count, rows, inner, columns = draw.randint(2, 24), draw.randint(2, 40), 260, draw.randint(480, 700)
    given = threads(count)
    a = torch.randn(rows, inner + 9)[:, 9:]
    b = draw.choice([torch.randn(inner, columns), torch.randn(columns, inner).T])
    wanted, total, wider = a.double() @ b.double(), torch.randn(rows, columns), torch.zeros(rows, columns + 7)

    found = products.mm(a, b)
    assert found.is_contiguous() and given == [(count, inner, columns // count)]
    torch.testing.assert_close(found, wanted.float(), atol=1e-4, rtol=0)
    assert torch.equal(products.mm(a, b, wider[:, 7:]), found) and not wider[:, :7].any()
    assert torch.equal(products.addmm(total.clone(), a, b), total + found)


@pytest.mark.parametrize(
    ("count", "rows", "inner", "columns", "dtype"),
    [
        (1, 8, 256, 256, torch.float32),
        (2, 1, 256, 256, torch.float32),
        (2, 401, 64, 1024, torch.float32),
        (16, 80, 256, 576, torch.float32),
        (2, 8, 576, 16, torch.float32),
        (2, 300, 4, 16384, torch.float32),
        (2, 8, 256, 256, torch.bfloat16),
    ],
    ids=["a lane", "one row", "many rows", "narrow shares", "an adapter", "a large result", "bf16"],
)
def test_other_products_stay_whole(threads, count, rows, inner, columns, dtype):
    given, a, b = threads(count), torch.randn(rows, inner).to(dtype), torch.randn(inner, columns).to(dtype)
    assert torch.equal(products.mm(a, b), a @ b) and not given


@pytest.mark.parametrize(
    ("name", "avx512", "by_columns", "onednn_rows"),
    [("AMD Ryzen 5 5600", False, True, 8), ("AMD EPYC", True, False, 64), ("Intel Core i7", False, False, 0)],
)
def test_each_processor_gets_the_route_that_was_fastest_on_its_kind(
    monkeypatch, name, avx512, by_columns, onednn_rows
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": name, "avx512_f": avx512})
    for library in (torch.backends.mkl, torch.backends.mkldnn):
        monkeypatch.setattr(library, "is_available", lambda: True)
    hardware = _cpu()
    assert hardware.products_by_columns == by_columns
    assert policy.kernels(hardware, "fp32", 97).onednn_rows == onednn_rows


def test_only_amds_avx512_gets_the_own_products_and_then_keeps_narrow_passes_whole():
    cpu = Hardware("cpu", "CPU", 1, 2**34, 2**34, ("fp32", "bf16"), threads=2, slow_blas=True, fused=True)
    spec, toy = Shape(preset="15m").resolve(8192), Shape(layers=2, width=64).resolve(8192)

    def lanes(hardware, precision):
        return policy.lanes(spec, Recipe(4, 512), Execution(4, precision=precision), hardware)

    assert policy.own_products(spec, "bf16", cpu) and policy.scores_as_stored(spec, "fp32", "none", cpu)
    assert not (policy.own_products(toy, "bf16", cpu) or policy.own_products(spec, "fp16", cpu))
    assert not policy.scores_as_stored(spec, "fp32", "disk", cpu)
    assert (lanes(cpu, "bf16"), lanes(cpu, "fp32")) == (1, 2)
    assert policy.pass_cost(spec, "fp32", cpu) > policy.pass_cost(toy, "fp32", cpu)
    for other in (replace(cpu, slow_blas=False), replace(cpu, fused=False), replace(cpu, old_compiler=True)):
        assert not policy.own_products(spec, "bf16", other) and lanes(other, "bf16") == 2
        assert not policy.scores_as_stored(spec, "fp32", "none", other)
