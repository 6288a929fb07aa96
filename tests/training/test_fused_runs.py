"""Whole commands with a CPU's fused kernels, for which the other tests' models are too narrow."""

import threading
from dataclasses import replace

import pytest
import tiny_families as tiny
import torch
from runs import FP32, assert_identical, command, finish, has_steps, metrics, signal_at, snug_main, start
from support import snug

from snuglm.config.execution import Kernels
from snuglm.config.model_jobs import Loading
from snuglm.config.sampling import Sampling
from snuglm.core.errors import UserError
from snuglm.core.events import silent
from snuglm.evals.ordinary import ordinary_losses
from snuglm.infer.completions import complete_all
from snuglm.infer.loading import load_stored
from snuglm.model import lean, products
from snuglm.model.fused import cpu
from snuglm.model.stand_in import StandIn
from snuglm.model.weights import empty_model, materialise
from snuglm.runtime import policy
from snuglm.runtime.detect import detect
from snuglm.weights.locate import open_model

pytestmark = pytest.mark.skipif(not detect("cpu").fused, reason="needs Linux, AVX2 and g++")
WIDE = ["--width", policy.NARROWEST_FUSED, "--device", "cpu"]


@pytest.fixture
def own_products(monkeypatch):
    """On any processor that has the other kernels."""
    monkeypatch.setattr(policy, "NARROWEST_FUSED", 0)
    monkeypatch.setattr(policy, "own_products", policy.fused)


@pytest.fixture
def called(monkeypatch):
    names, call, with_struct = set(), cpu.call, cpu.call_with_struct
    monkeypatch.setattr(cpu, "call_with_struct", lambda *given: names.add(given[0]) or with_struct(*given))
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
    monkeypatch.setattr(policy, "pass_cost", lambda *_: 0)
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


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_so_they_do_with_the_own_products(tmp_path, called, own_products, family):
    products.choose_own(True)  # As an earlier model leaves it.
    reference = tiny.tiny_model(folder := tmp_path / "model", family)
    tiny.check_logits(folder, reference)
    tiny.check_decoding(folder, reference)
    tiny.check_tuning(folder, reference, "--lora-rank", 2)
    assert "products" in called and ("closing_backward" in called) == (family == "qwen2")


@pytest.mark.parametrize("family", ["gpt2", "gemma3_text", "gpt_oss", "falcon"])
@pytest.mark.parametrize(("precision", "share"), [("fp32", 1e-4), ("bf16", 0.1)])
def test_a_wrapped_family_trains_every_weight_by_the_own_products(
    tmp_path, monkeypatch, family, precision, share
):
    reference, ids = tiny.tiny_model(folder := tmp_path / "model", family), list(range(5, 35))
    stored = open_model(str(folder))
    model = empty_model(stored.spec, Kernels(precision, fused=True), torch.float32)
    materialise(model, torch.device("cpu"))
    for name, parameter in model.named_parameters():
        parameter.detach().copy_(stored.weight(name))
    linear, used = lean.linear, []
    monkeypatch.setattr(lean, "linear", lambda *given: used.append(1) or linear(*given))
    monkeypatch.setattr(products, "_own", True)
    found = tiny.gradients(model, ids)[1]
    tiny.summed_loss(reference.requires_grad_(), [ids]).backward()
    wanted = {name: parameter.grad for name, parameter in reference.named_parameters()}
    assert len(used) >= 4 * stored.spec.layers and found.keys() == wanted.keys()
    ours, theirs = (torch.cat([each[name].flatten() for name in found]) for each in (found, wanted))
    assert (ours - theirs).norm() < share * theirs.norm()


def test_such_a_run_resumes_and_exports(tmp_path, own_products):
    reference = tiny.tiny_model(folder := tmp_path / "model", "gpt2")
    tiny.check_tuning(folder, reference, "--grad-checkpoint", "--weights-dtype", "bf16")


@pytest.mark.parametrize("family", ["qwen2", "gpt2", "gpt_oss"])
def test_scoring_keeps_weights_in_bf16_and_equals_the_export(tmp_path, own_products, family):
    tiny.tiny_model(tmp_path / "made", family)
    assert snug("export", tmp_path / "made", "--out", tmp_path / "base", "--dtype", "bf16").code == 0
    rows = tmp_path / "rows.csv"
    rows.write_text("prompt,reply\n" + "".join(f"The miller {n},field {n % 3}\n" for n in range(12)))
    flags = "--data", rows, "--lora-rank", 2, "--steps", 3, "--lr", 0.01, "--out", tmp_path / "run"
    assert snug("sft", "--init", tmp_path / "base", *flags).code == 0
    assert snug("export", tmp_path / "run", "--out", tmp_path / "merged").code == 0
    base, run, merged = (
        load_stored(open_model(str(tmp_path / name)), Loading("cpu"), silent, "both")
        for name in ("base", "run", "merged")
    )
    for each in (base, run, merged):
        weights = (getattr(module, key, None) for module in each.network.modules() for key in vars(module))
        held = {weight.frozen.stored for weight in weights if isinstance(weight, StandIn)}
        assert each.resident_bytes == sum(tensor.nbytes for tensor in (*each.network.parameters(), *held))
    assert base.resident_bytes < run.resident_bytes < 0.7 * merged.resident_bytes
    for count in (1, 20):
        with torch.inference_mode():
            before, after, wanted = (
                each.network.logits(each.network.hidden(torch.arange(count)[None]))
                for each in (base, run, merged)
            )
        assert (after - wanted).norm() < 1e-5 * wanted.norm() < (before - wanted).norm() / 100


@pytest.mark.parametrize("family", ["qwen3", "gpt2", "gpt_oss"])
def test_ordinary_text_is_estimated_in_bf16_and_leaves_the_model_as_it_was(tmp_path, own_products, family):
    tiny.tiny_model(tmp_path, family)
    loaded = load_stored(open_model(str(tmp_path)), Loading("cpu"), silent, "both")
    exact, estimated, again = (
        ordinary_losses(replace(loaded, hardware=replace(loaded.hardware, native=native)))[0]
        for native in (("fp32",), ("fp32", "bf16"), ("fp32",))
    )
    assert exact != estimated == pytest.approx(exact, rel=0.01) and again == exact


@pytest.mark.parametrize("is_toy", [False, True])
def test_a_first_run_compiles_them_while_it_opens_its_model(tmp_path, monkeypatch, is_toy):
    tiny.tiny_model(tmp_path / "model", "qwen3")
    (rows := tmp_path / "rows.csv").write_text("prompt,reply\nThe miller,sleeps\n")
    compiling, overlapped = threading.Event(), []

    def opening(*given, **more):
        overlapped.append(compiling.wait(0 if is_toy else 30))
        raise UserError("No such model.")

    def compiled():
        compiling.set()
        raise RuntimeError("It is told when they are first used.")

    monkeypatch.setenv("SNUG_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(policy, "NARROWEST_FUSED", 10**6 * is_toy)
    monkeypatch.setattr(cpu, "_library", compiled)
    monkeypatch.setattr("snuglm.training.method.open_model", opening)
    flags = "--data", rows, "--device", "cpu", "--out", tmp_path / "run"
    assert "No such model" in snug("sft", "--init", tmp_path / "model", *flags).err
    assert overlapped[-1] == compiling.is_set() != is_toy


def test_rows_that_decode_together_equal_those_without_them(tmp_path, called, monkeypatch):
    tiny.tiny_model(tmp_path, "qwen3")

    def replies():
        loaded = load_stored(open_model(str(tmp_path)), Loading("cpu"), silent)
        prompts = [list(range(5 + at, 8 + 4 * at)) for at in range(5)]
        return [
            each.tokens for each in complete_all(loaded, prompts, Sampling(temperature=0, max_tokens=9), ())
        ]

    plain = replies()
    monkeypatch.setattr(policy, "NARROWEST_FUSED", 0)
    assert replies() == plain and "decoded" in called


def test_the_profile_names_them(own_products):
    ops = snug("profile", "--layers", 1, *WIDE, "--context", 64, "--top", 999, "--json").json["ops"]
    wanted = {"fused attention", "fused attention, backward", "block after attention, backward"}
    assert wanted <= {each["name"] for each in ops}


def test_nf4_generates_the_same_text(tmp_path, called, monkeypatch):
    tiny.tiny_model(folder := tmp_path / "model", "qwen3")
    greedy = ["generate", folder, "--prompt", "The miller", "--dtype", "nf4", "--temperature", 0]
    plain = snug(*greedy, "--max-tokens", 6, "--json").json["text"]
    monkeypatch.setattr(policy, "NARROWEST_FUSED", 0)
    assert snug(*greedy, "--max-tokens", 6, "--json").json["text"] == plain and "dequantized" in called
