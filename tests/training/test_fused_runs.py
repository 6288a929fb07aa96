"""Whole commands with a CPU's fused kernels, for which the other tests' models are too narrow."""

import pytest
import tiny_families as tiny
from runs import FP32, assert_identical, command, finish, has_steps, metrics, signal_at, snug_main, start
from support import snug

from snuglm.model.fused import cpu
from snuglm.runtime import policy
from snuglm.runtime.detect import detect

pytestmark = pytest.mark.skipif(not detect("cpu").fused, reason="needs Linux, AVX2 and g++")
WIDE = ["--width", policy.NARROWEST_FUSED, "--device", "cpu"]


@pytest.fixture
def called(monkeypatch):
    names, call = set(), cpu.call
    monkeypatch.setattr(cpu, "call", lambda name, *others: names.add(name) or call(name, *others))
    return names


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_killed_run_ends_in_the_same_bits(prose_data, tmp_path, called, precision):
    flags = [*WIDE, "--precision", precision, "--save-every", 2]
    assert snug(*command(prose_data, tmp_path / "whole", *flags)).code == 0
    broken = command(prose_data, tmp_path / "broken", *flags)
    assert finish(start(snug_main, broken, None, signal_at, "snuglm.training.loop:Loop._step", 6)) != 0
    assert has_steps(tmp_path / "broken", 4) and snug(*broken).code == 0
    assert_identical(tmp_path / "broken", tmp_path / "whole")
    assert {"attended_backward", "normed_backward", "to_errors"} <= called


def test_a_run_learns_the_same_without_them_and_side_by_side(prose_data, tmp_path, called, monkeypatch):
    def trained(name):
        assert snug(*command(prose_data, tmp_path / name, *WIDE, *FP32, "--optimizer", "adamw")).code == 0
        return [row["loss"] for row in metrics(tmp_path / name)]

    monkeypatch.setenv("SNUG_FUSED_KERNELS", "0")
    plain = pytest.approx(trained("plain"), rel=1e-4)
    assert not called
    monkeypatch.delenv("SNUG_FUSED_KERNELS")
    assert trained("fused") == plain
    monkeypatch.setattr(policy, "lanes", lambda *_: 2)
    assert trained("abreast") == plain
    assert "attended" in called


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
def test_our_model_and_a_wrapped_one_equal_transformers(tmp_path, called, monkeypatch, family):
    monkeypatch.setattr(policy, "NARROWEST_FUSED", 0)
    reference = tiny.tiny_model(folder := tmp_path / "model", family)
    tiny.check_logits(folder, reference)
    tiny.check_decoding(folder, reference)
    tiny.check_tuning(folder, reference, "--lora-rank", 2)
    assert {"attended", "attended_backward"} <= called
    assert ("to_errors" in called) == (family == "qwen3")  # The other caps its logits.


def test_the_profile_names_their_attention():
    ops = snug("profile", "--layers", 1, *WIDE, "--context", 64, "--top", 999, "--json").json["ops"]
    assert {"fused attention", "fused attention, backward"} <= {each["name"] for each in ops}


def test_nf4_generates_the_same_text(tmp_path, called, monkeypatch):
    tiny.tiny_model(folder := tmp_path / "model", "qwen3")
    greedy = ["generate", folder, "--prompt", "The miller", "--dtype", "nf4", "--temperature", 0]
    plain = snug(*greedy, "--max-tokens", 6, "--json").json["text"]
    monkeypatch.setattr(policy, "NARROWEST_FUSED", 0)
    assert snug(*greedy, "--max-tokens", 6, "--json").json["text"] == plain and "dequantized" in called
