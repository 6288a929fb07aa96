"""The fused kernels: a CPU's, and the source of a card's with the host standing in for its threads."""

import ctypes
import dataclasses
import functools
import subprocess
from pathlib import Path

import fused_checks as checks
import pytest
import torch
from engines import engine, examples, steps
from fused_checks import seeded  # noqa: F401
from replaying import gradients, trainer

from snuglm.config.execution import Execution
from snuglm.config.shape import Shape
from snuglm.model.fused import attention, calling, cpu, cuda, ops
from snuglm.runtime import policy
from snuglm.runtime.cards import named
from snuglm.runtime.detect import detect

pytestmark = pytest.mark.skipif(not detect("cpu").fused, reason="needs Linux, AVX2 and g++")
FP32, BF16 = torch.float32, torch.bfloat16


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    host = (Path(checks.__file__).parent / "fused_host.h").read_text("utf-8") + calling.source(*cuda.SOURCES)

    @functools.cache
    def address(variant):
        path = tmp_path_factory.mktemp("kernel") / "kernel.so"
        text = f'{host}extern "C" void* at() {{ return (void*)Launch<{variant.name}>::run; }}'
        command = ["g++", *variant.options, "-shared", "-fPIC", "-xc++", "-", "-o", path]
        subprocess.run(command, input=text, text=True, check=True)
        return ctypes.CFUNCTYPE(ctypes.c_void_p)(("at", ctypes.CDLL(str(path))))()

    return address


@pytest.fixture(params=["cpu", "card"])
def launched(request, monkeypatch, built):
    """The names of the kernels that have run."""
    names, call = set(), cpu.call

    def on_host(variant, teams, *arguments):
        run = ctypes.CFUNCTYPE(None, *[ctypes.c_uint] * 3, *calling.c_types(arguments))(built(variant))
        run(variant.blocks(teams), variant.lanes, variant.teams_in_block, *calling.values(arguments))
        names.add(variant.name.partition("<")[0])

    monkeypatch.setattr(cpu, "call", lambda name, *others: names.add(name) or call(name, *others))
    if request.param == "card":
        monkeypatch.setattr(ops, "_on", lambda _: cuda)
        monkeypatch.setattr(cuda, "launch", on_host)
        monkeypatch.setattr(cuda, "SUMMING_THREADS", 128)  # So that a team has several rows.
        monkeypatch.setattr(cuda, "SOFTMAX_LANES", 64)
    return names


@pytest.mark.parametrize(
    "case", [(FP32, FP32, 70, 40), (BF16, BF16, 3, 7), (FP32, FP32, 0, 40), (FP32, BF16, 5, 1000)]
)
def test_norms_equal_the_plain_ones(launched, case):
    checks.check_norms("cpu", *case)
    assert launched - {"added"} == {"normed", "normed_backward"}


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(("dtype", "shape"), [(FP32, (2, 40, 3, 16)), (BF16, (1, 4, 2, 6))])
def test_the_rotation_equals_the_plain_one(launched, dtype, normed, shape):
    checks.check_rotation("cpu", dtype, normed, shape)
    assert launched == {"rotated", "rotated_backward"}


@pytest.mark.parametrize("case", [(FP32, 9, 200), (BF16, 5, 7)])
def test_the_gate_equals_the_plain_one(launched, case):
    checks.check_gate("cpu", *case)
    assert launched == {"gated", "gated_backward"}


@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_nf4_gives_the_same_bits(launched, dtype):
    checks.check_nf4("cpu", dtype, 37)
    assert launched == {"dequantized"}


@pytest.mark.parametrize("head", ["trained", "frozen", "in pieces", "learned token"])
@pytest.mark.parametrize(("dtype", "vocabulary"), [(FP32, 97), (BF16, 1000)])
def test_the_loss_equals_the_plain_one(launched, dtype, vocabulary, head):
    checks.check_loss("cpu", dtype, 9, vocabulary, head)
    assert launched == {"to_errors" if head in ("trained", "frozen") else "to_shares"}


@pytest.mark.parametrize("target", [-1, 97])
def test_a_target_outside_the_vocabulary_has_no_loss(launched, target):
    assert ops.to_errors(torch.zeros(1, 97), None, torch.tensor([target]), None, True).isnan().all()


@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_what_is_not_finite_stays_so(launched, dtype, value):
    """Or a run would take such a step."""
    x = torch.ones(1, 40, dtype=dtype).index_fill(1, torch.tensor([5]), value)
    found = [ops.gated(x, x), ops.normed(x, x[0].sign(), 1e-5, dtype), *ops.gated_backward(x.clone(), x, x)]
    found += [ops.to_errors(logits := x.clone(), None, torch.tensor([0]), None, True), logits]
    assert not any(each.isfinite().all() for each in found)


@pytest.mark.parametrize(
    ("case", "more"),
    [("every weight", {}), ("a window and dropout", {"recompute_layers": 1}), ("the upper half", {})],
)
def test_whole_passes_give_the_same_gradients(launched, case, more):
    ours, theirs = (trainer(case, "cpu", 0, **more) for _ in range(2))
    ours.model.kernels = dataclasses.replace(ours.model.kernels, fused=True)
    for own, right in zip(next(gradients(ours, case)), next(gradients(theirs, case)), strict=True):
        assert (own - right).norm() <= 1e-4 * right.norm()
    assert len(launched) == 9 and not theirs.model.kernels.fused


@pytest.fixture
def afresh(monkeypatch, tmp_path):
    """As in a new process, with an empty cache. Only the unit that the trial calls is compiled."""

    def forget():
        for each in (cpu._library, cpu._function, ops._failure):
            each.cache_clear()

    monkeypatch.setenv("SNUG_CACHE", str(tmp_path))
    monkeypatch.setattr(cpu, "UNITS", (("kernels",),))
    forget()
    yield forget
    forget()


def runs(notices):
    return ops.runs_on(torch.device("cpu"), notices.append)


def test_they_are_compiled_once_for_each_processor(afresh, monkeypatch, tmp_path):
    assert runs([]) and len([*(tmp_path / "kernels").iterdir()]) == 1
    afresh()
    monkeypatch.setenv("PATH", "")
    assert runs([])
    afresh()
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True})
    assert not runs([])


def test_a_cache_that_cannot_be_written_does_not_stop_them(afresh, tmp_path):
    (tmp_path / "kernels").write_text("in the way")
    assert runs(notices := []) and notices == []


def test_a_library_that_was_cut_short_is_made_again(afresh, monkeypatch, tmp_path):
    assert runs([])
    (kept,), other = (tmp_path / "kernels").iterdir(), tmp_path / "other" / "kernels"
    other.mkdir(parents=True)
    (other / kept.name).write_bytes(kept.read_bytes()[:9000])
    monkeypatch.setenv("SNUG_CACHE", str(other.parent))
    afresh()
    assert runs(notices := []) and notices == []
    assert (other / kept.name).stat().st_size == kept.stat().st_size


def test_if_they_do_not_compile_a_run_says_why_and_goes_on_without(afresh, monkeypatch, tmp_path):
    monkeypatch.setattr(cpu, "COMMAND", cpu.COMMAND.replace("-O2", "-mno-such-option"))
    assert not runs(notices := [])
    assert "no-such-option" in notices[0].text and "SNUG_FUSED_KERNELS=0" in notices[0].text
    trained = engine({"width": 96})
    assert not trained.model.kernels.fused and steps(trained, [examples()])[0].applied == 1
    assert not (tmp_path / "kernels").exists()


def test_a_wrong_result_turns_them_off(afresh, monkeypatch):
    monkeypatch.setattr(cpu, "by_numbers", lambda name, dtype, out, *_: out.zero_())
    assert not runs(notices := []) and "wrong result" in notices[0].text


@pytest.mark.parametrize("default", [BF16, torch.float64])
def test_a_programs_own_default_type_changes_nothing(default):
    def results():
        leaf = x.clone().requires_grad_()
        mixed = attention.attend(leaf, leaf, leaf, attention.apart(((90, 90),), 0))
        return mixed, *torch.autograd.grad(mixed, leaf, x)

    x = torch.randn(1, 2, 90, 16)
    ops._failure.cache_clear()
    torch.set_default_dtype(default)
    try:
        works, found = runs([]), results()
    finally:
        torch.set_default_dtype(FP32)
    assert works and all(map(torch.equal, found, results()))


def test_who_gets_them(monkeypatch):
    wide, toy = (Shape(layers=2, width=width).resolve(256) for width in (128, 64))
    here, card = detect("cpu"), dataclasses.replace(named("T4"), fused=True)
    assert policy.fused(wide, "bf16", here) and policy.fused(toy, "fp16", card)
    assert not policy.fused(toy, "fp32", here) and not policy.fused(wide, "fp16", here)
    assert not policy.fused_attention(wide, 256, Execution(1), card) and not policy.wide_results(card)
    amd, intel = (dataclasses.replace(here, own_blas=each) for each in (False, True))
    assert [
        policy.fused_attention(wide, 2048, Execution(1, precision="bf16"), each) for each in (amd, intel)
    ] == [True, False]
    monkeypatch.setenv("SNUG_FUSED_KERNELS", "0")
    assert not detect("cpu").fused and detect("cpu").signature != here.signature
