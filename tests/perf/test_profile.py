import contextlib
import dataclasses
import gzip
import json
import time

import pytest
import torch
from support import snug

from snuglm.config.execution import Execution
from snuglm.config.jobs import Workload
from snuglm.config.recipe import Recipe
from snuglm.config.settings import build, flag, settings_of
from snuglm.config.shape import Shape
from snuglm.core.units import GIB, MIB
from snuglm.engine.engine import Engine
from snuglm.perf.profile.advice import Figures, advise
from snuglm.perf.profile.phases import watch_step
from snuglm.perf.synthetic_run import synthetic_run
from snuglm.plan.fitting import Plan
from snuglm.plan.memory import predict
from snuglm.runtime import tracing
from snuglm.runtime.cards import named

SMALL = {
    "device": "cpu",
    "preset": "tiny",
    "vocab_size": 512,
    "batch_size": 2,
    "optimizer": "adamw",
    "steps": 1,
}


def command(*extra):
    return snug("profile", *(part for name, value in SMALL.items() for part in (flag(name), value)), *extra)


def profile(*extra):
    return command("--json", *extra).json


@pytest.fixture(scope="module")
def plain():
    return profile()


def test_memory_by_kind_is_what_the_tensors_take(plain):
    memory, weights = plain["memory"], 4 * plain["parameters"]
    assert memory["weights"] == memory["gradients"] == weights
    assert memory["optimizer"] == pytest.approx(2 * weights, rel=0.01)
    assert plain["phases"]["forward"]["peak_bytes"] > 3 * weights + memory["activations"]
    assert (
        4 * weights < plain["phases"]["optimizer"]["peak_bytes"] < plain["phases"]["backward"]["peak_bytes"]
    )


def test_activations_follow_the_micro_batch_and_recomputation(plain):
    activations = plain["memory"]["activations"]
    assert profile("--micro-batch", 1)["memory"]["activations"] == pytest.approx(activations / 2, rel=0.02)
    assert profile("--grad-checkpoint")["memory"]["activations"] < activations / 4


def test_updating_in_backward_holds_one_gradient():
    assert profile("--in-backward")["memory"]["gradients"] == 4 * 512 * 64


def test_time_is_charged_to_the_phase_that_took_it(monkeypatch):
    real = Engine._update
    monkeypatch.setattr(Engine, "_update", lambda *arguments: time.sleep(0.2) or real(*arguments))
    result = profile("--micro-batch", 1, "--no-ops")
    times = {name: phase["ms"] for name, phase in result["phases"].items()}
    assert times["optimizer"] > 200 > max(times["forward"], times["backward"])
    assert sum(times.values()) == pytest.approx(result["step_ms"], rel=0.3)
    assert "--batch-size" in result["advice"][0]
    assert result["ops"] == []


def test_attention_by_products_is_listed_whole(monkeypatch):
    monkeypatch.setattr("snuglm.runtime.policy.product_attention", lambda *given: True)
    ops = {op["name"]: op for op in profile("--top", 999, "--precision", "bf16")["ops"]}
    assert ops["attention by products"]["calls"] == ops["attention by products, backward"]["calls"] == 3
    assert "aten::_softmax_backward_data" not in ops
    assert sum(op["share"] for op in ops.values()) == pytest.approx(1, abs=0.01)


def test_phase_narrows_the_operators(plain):
    assert [op["ms"] for op in plain["ops"]] == sorted((op["ms"] for op in plain["ops"]), reverse=True)
    forward, update = (
        {op["name"]: op for op in profile("--phase", p, "--top", 999, "--precision", "fp32")["ops"]}
        for p in ("fwd", "opt")
    )
    assert forward["aten::_scaled_dot_product_flash_attention_for_cpu"]["calls"] == 3 * 2  # Bands.
    assert not any("backward" in name for name in forward)
    assert "aten::mm" not in update
    assert sum(op["share"] for op in update.values()) == pytest.approx(1)


@pytest.mark.parametrize(("name", "opener"), [("step.json", open), ("step.json.gz", gzip.open)])
def test_the_trace_has_the_phases_and_replaces_only_a_trace(tmp_path, name, opener):
    trace = tmp_path / name
    trace.write_text("my notes")
    assert "--overwrite" in command("--trace", trace).err
    assert trace.read_text() == "my notes"
    assert command("--trace", trace, "--overwrite").code == 0
    assert "Costliest operators" in command("--trace", trace).out
    with opener(trace) as file:
        spans = {event["name"] for event in json.load(file)["traceEvents"] if event["ph"] == "X"}
    assert {"forward", "backward", "optimizer", "aten::mm"} <= spans
    assert list(tmp_path.iterdir()) == [trace]


@pytest.mark.parametrize(
    ("capture", "expected"),
    [
        ("backward", "forward start backward stop forward backward optimizer"),
        ("optimizer", "forward backward forward backward start optimizer stop"),
        ("all", "start forward backward forward backward optimizer stop"),
    ],
)
def test_only_the_chosen_phase_lies_between_cudas_start_and_stop(monkeypatch, capture, expected):
    """A CPU step drives PyTorch's own NVTX and profiler wrappers, down to the calls into CUDA."""
    calls, cuda = [], torch.device("cuda")
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda.nvtx, "range_push", calls.append)
    monkeypatch.setattr(torch.cuda.nvtx, "range_pop", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda.profiler, "start", lambda: calls.append("start"))
    monkeypatch.setattr(torch.cuda.profiler, "stop", lambda: calls.append("stop"))
    named_range, captured = tracing.named_range, tracing.captured
    monkeypatch.setattr(tracing, "named_range", lambda device, name: named_range(cuda, name))
    monkeypatch.setattr(tracing, "captured", lambda device: captured(cuda))
    with synthetic_run(build(Workload, SMALL | {"micro_batch": 1}), lambda event: None) as ready:
        watch_step(ready, capture)
    assert " ".join(calls) == expected


def test_a_device_with_counters_needs_no_profiler_for_its_memory(monkeypatch):
    """As under nsys. The stand-in allocator holds one more GiB at each reading, and peaks 1 MiB higher."""
    held = [0]
    monkeypatch.setattr(tracing, "has_counters", lambda device: True)
    monkeypatch.setattr(tracing, "nsight_attached", lambda device: True)
    monkeypatch.setattr(torch.profiler, "profile", None)
    monkeypatch.setattr(torch.accelerator, "reset_peak_memory_stats", lambda device: held.clear())
    monkeypatch.setattr(torch.accelerator, "memory_allocated", lambda device: held.append(GIB) or sum(held))
    monkeypatch.setattr(torch.accelerator, "max_memory_allocated", lambda device: sum(held) + MIB)
    result = profile()
    assert {phase["peak_bytes"] for phase in result["phases"].values()} == {GIB + MIB}
    assert (result["memory"]["activations"], result["ops"]) == (GIB - 4 * 512 * 64, [])


def advice(card="A100", limit=40 * GIB, operators=None, largest="activations", **execution):
    spec, recipe, hardware = Shape(preset="135m").resolve(8192), Recipe(8, 1024), named(card)
    good = Execution(8, "cuda", precision="bf16", muon_precision="bf16")
    chosen = dataclasses.replace(good, **execution)
    plan = Plan(spec, recipe, chosen, predict(spec, recipe, chosen, hardware), limit, 0.1)
    memory = dict.fromkeys(("weights", "gradients", "optimizer", "activations"), MIB) | {largest: GIB}
    phases = {"forward": 30, "backward": 60, "optimizer": 10}
    return advise(Figures(plan, hardware, phases, memory, operators or {"aten::mm": 80, "aten::mul": 15}))


def test_a_well_set_step_gets_only_the_advice_on_memory():
    (piece,) = advice()
    assert "activations, at 1.00 GiB" in piece
    assert "--micro-batch 4 or --grad-checkpoint" in piece


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ({"card": "T4"}, "only emulates bf16, which is slow. Use --precision fp16"),
        ({"precision": "fp32"}, "--precision bf16"),
        ({"recompute_layers": 30}, "up to 30% of the step, which would fit in 40.00 GiB without it"),
        ({"micro_batch": 2}, "4 passes, and fewer would fit in 40.00 GiB. Use --micro-batch 8"),
        ({"nproc": 2, "shard": True}, "--no-shard"),
        ({"operators": {"aten::mm": 40}}, "waits for the host for 60%"),
        ({"operators": {"aten::mm": 45, "aten::_flash_attention_backward": 45}}, "--window-pattern SSSL"),
        ({"operators": {"aten::mm": 45, "aten::mul": 45}}, "50% of the time. --compile"),
        ({"operators": {"aten::mm": 45, "c10d::allreduce_": 45}}, "Exchanges between devices take 50%"),
        ({"largest": "optimizer"}, "--optimizer lion"),
        ({"largest": "gradients"}, "--in-backward"),
    ],
)
def test_advice_follows_from_the_figures_and_names_real_flags(facts, expected):
    text = " ".join(advice(**facts))
    assert expected in text
    named_flags = {word.rstrip(".,").replace("--no-", "--") for word in text.split() if word.startswith("--")}
    assert named_flags <= {item.label for item in settings_of(Workload)}


def test_what_would_not_fit_is_not_advised():
    text = " ".join(advice(limit=2 * GIB, recompute_layers=30, micro_batch=1))
    assert "--no-grad-checkpoint" not in text
    assert "--micro-batch" not in text
