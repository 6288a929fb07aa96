"""The fused kernels on a real GPU, against PyTorch on the CPU."""

import fused_checks as checks
import numpy as np
import pytest
import torch
from fused_checks import seeded  # noqa: F401
from replaying import CASES, assert_same_gradients, trainer

from snuglm.data.batches import Example
from snuglm.model.fused import ops
from snuglm.runtime.detect import has_cuda_bindings

pytestmark = pytest.mark.skipif(not (torch.cuda.is_available() and has_cuda_bindings()), reason="needs NVRTC")
FP32, BF16, FP16 = DTYPES = torch.float32, torch.bfloat16, torch.float16


@pytest.fixture(autouse=True)
def fused(monkeypatch):
    monkeypatch.setenv("SNUG_FUSED_KERNELS", "1")
    for name in ("fp16", "bf16"):
        monkeypatch.setattr(torch.backends.cuda.matmul, f"allow_{name}_reduced_precision_reduction", False)
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(("dtype", "gain_dtype"), [(FP32, FP32), (BF16, BF16), (FP16, FP32)])
@pytest.mark.parametrize(("rows", "width"), [(0, 64), (33, 7), (131, 96), (70, 383), (5000, 576), (3, 8192)])
def test_norms_equal_the_plain_ones(dtype, gain_dtype, rows, width):
    checks.check_norms("cuda", dtype, gain_dtype, rows, width)


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 5, 3, 6), (3, 700, 9, 64), (1, 33, 2, 80), (2, 1, 1, 512)])
def test_the_rotation_equals_the_plain_one(dtype, normed, shape):
    checks.check_rotation("cuda", dtype, normed, shape)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "width"), [(5, 7), (301, 1536)])
def test_the_gate_equals_the_plain_one(dtype, rows, width):
    checks.check_gate("cuda", dtype, rows, width)


@pytest.mark.parametrize("dtype", DTYPES)
def test_nf4_gives_the_cpus_bits(dtype):
    checks.check_nf4("cuda", dtype, 5001)


@pytest.mark.parametrize("head", ["trained", "frozen", "in pieces", "learned token"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("vocabulary", [97, 49152, 50257])
def test_the_loss_equals_the_plain_one(dtype, vocabulary, head):
    checks.check_loss("cuda", dtype, 20, vocabulary, head)


def test_logits_that_overflow_show_in_the_loss():
    checks.check_overflow("cuda")


@pytest.mark.parametrize("setting", "01")
@pytest.mark.parametrize("case", CASES)
def test_whole_passes_give_the_cpus_gradients_with_them_and_without(monkeypatch, case, setting):
    monkeypatch.setenv("SNUG_FUSED_KERNELS", setting)
    ours = trainer(case, "cuda", 0, recompute_layers=1)
    torch.set_float32_matmul_precision("highest")
    assert ours.model.kernels.fused == (setting == "1")
    assert_same_gradients(ours, trainer(case, "cpu", 0), case, 1e-3)


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.1), ("fp16", 0.02)])
@pytest.mark.parametrize("case", ["every weight", "adapters and tokens"])
def test_half_precision_gives_them_too(case, precision, tolerance):
    assert_same_gradients(
        trainer(case, "cuda", 0, precision=precision), trainer(case, "cpu", 0), case, tolerance
    )


def test_a_pass_without_targets_has_no_gradient():
    ours = trainer("adapters and tokens", "cuda", 0, precision="bf16")
    result = ours.step(ours.load([Example(np.arange(9), np.zeros(9, bool))], 1), 1)
    assert result.loss == 0 and result.grad_norm == 0


def test_the_gains_gradients_repeat_bit_for_bit():
    x, gain = torch.randn(9000, 576, device="cuda"), torch.randn(576, device="cuda")
    first, *others = (ops.normed_backward(x.flip(0), x, gain, 1e-5, True, None) for _ in range(5))
    assert all(torch.equal(a, b) for each in others for a, b in zip(first, each, strict=True))
