"""The fused kernels' source, with the host standing in for a card's threads."""

import ctypes
import functools
import shutil
import subprocess
import sys
from pathlib import Path

import fused_checks as checks
import pytest
import torch
from fused_checks import seeded  # noqa: F401
from replaying import gradients, trainer

from snuglm.model import nf4
from snuglm.model.fused import launch, ops

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("g++"), reason="needs Linux and g++"
)
FP32, BF16 = torch.float32, torch.bfloat16


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    host = (Path(checks.__file__).parent / "fused_host.h").read_text("utf-8")

    @functools.cache
    def address(variant):
        path, command = (
            tmp_path_factory.mktemp("kernel") / "kernel.so",
            ["g++", "-shared", "-fPIC", "-xc++", "-"],
        )
        text = (
            host + launch.source() + f'extern "C" void* at() {{ return (void*)Launch<{variant.name}>::run; }}'
        )
        subprocess.run([*command, *variant.options, "-o", path], input=text, text=True, check=True)
        return ctypes.CFUNCTYPE(ctypes.c_void_p)(("at", ctypes.CDLL(str(path))))()

    return address


@pytest.fixture
def launched(monkeypatch, built):
    """The names of the kernels that have run."""
    names = set()

    def on_host(variant, teams, *arguments):
        types = [launch.C_TYPES.get(type(each), ctypes.c_void_p) for each in arguments]
        run = ctypes.CFUNCTYPE(None, *[ctypes.c_uint] * 3, *types)(built(variant))
        run(variant.blocks(teams), variant.lanes, variant.teams_in_block, *map(launch.passed, arguments))
        names.add(variant.name.partition("<")[0])

    monkeypatch.setattr(launch, "launch", on_host)
    monkeypatch.setattr(ops, "_device_type", "cpu")
    monkeypatch.setattr(ops, "SUMMING_THREADS", 128)  # So that a team has several rows.
    monkeypatch.setattr(ops, "SOFTMAX_LANES", 64)
    return names


@pytest.mark.parametrize(
    "case", [(FP32, FP32, 70, 40), (BF16, BF16, 3, 7), (FP32, FP32, 0, 40), (FP32, BF16, 5, 1000)]
)
def test_norms_equal_the_plain_ones(launched, case):
    checks.check_norms("cpu", *case)
    assert launched == {"normed", "normed_backward"}


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(("dtype", "shape"), [(FP32, (2, 30, 3, 16)), (BF16, (1, 4, 2, 6))])
def test_the_rotation_equals_the_plain_one(launched, dtype, normed, shape):
    checks.check_rotation("cpu", dtype, normed, shape)
    assert launched == {"rotated", "rotated_backward"}


@pytest.mark.parametrize("case", [(FP32, 9, 200), (BF16, 5, 7)])
def test_the_gate_equals_the_plain_one(launched, case):
    checks.check_gate("cpu", *case)
    assert launched == {"gated", "gated_backward"}


@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_nf4_gives_the_same_bits(launched, monkeypatch, dtype):
    def unfused(blocks, out):
        monkeypatch.setattr(ops, "_device_type", None)
        nf4.dequantize(blocks, out)

    checks.check_nf4("cpu", dtype, 37, unfused)
    assert launched == {"dequantized"}


@pytest.mark.parametrize("head", ["trained", "frozen", "in pieces", "learned token"])
@pytest.mark.parametrize(("dtype", "vocabulary"), [(FP32, 97), (BF16, 1000)])
def test_the_loss_equals_the_plain_one(launched, dtype, vocabulary, head):
    checks.check_loss("cpu", dtype, 9, vocabulary, head)
    assert launched == {"to_errors" if head in ("trained", "frozen") else "to_shares"}


@pytest.mark.parametrize("target", [-1, 97])
def test_a_target_outside_the_vocabulary_has_no_loss(launched, target):
    assert ops.to_errors(torch.zeros(1, 97), None, torch.tensor([target]), None, True).isnan().all()


@pytest.mark.parametrize(
    ("case", "more"),
    [("every weight", {}), ("a window and dropout", {"recompute_layers": 1}), ("the upper half", {})],
)
def test_whole_passes_give_the_same_gradients(launched, monkeypatch, case, more):
    ours = next(gradients(trainer(case, "cpu", 0, **more), case))
    assert len(launched) == 7
    monkeypatch.setattr(ops, "_device_type", None)
    for own, right in zip(ours, next(gradients(trainer(case, "cpu", 0, **more), case)), strict=True):
        assert (own - right).norm() <= 1e-4 * right.norm()


def test_where_they_cannot_run_it_says_why_and_goes_on_without(monkeypatch):
    def missing(*_):
        raise RuntimeError("libnvrtc.so.13 was not found.\nIt was sought in many places.")

    notices, card = [], torch.device("cuda", 0)
    monkeypatch.setattr(launch, "launch", missing)
    monkeypatch.setattr(ops, "_device_type", "cuda")
    monkeypatch.setattr(ops, "failure", lambda _, of=ops.failure.__wrapped__: of(torch.device("cpu")))
    ops.choose(True, card, notices.append)
    assert ops._device_type is None
    assert ["(libnvrtc.so.13 was not found.)" in each.text for each in notices] == [True]
    monkeypatch.setattr(launch, "launch", lambda variant, teams, out, *_: out.zero_())
    assert ops.failure(card) == "a trial gave a wrong result"
