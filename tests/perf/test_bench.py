import json
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from support import snug

from snuglm.engine.engine import Engine
from snuglm.perf import synthetic_run
from snuglm.perf.bench import matmul
from snuglm.perf.bench.mlp import Problem
from snuglm.perf.spread import median_and_spread
from snuglm.runtime.ceiling import timings

MLP = ["bench", "mlp", "--device", "cpu", "--passes", 2, "--repeats", 2]
STEP = ["bench", "step", "--device", "cpu", "--preset", "tiny", "--vocab-size", 512, "--batch-size", 4]


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(matmul, "SECONDS", 0.02)
    monkeypatch.setattr("snuglm.runtime.ceiling.LARGEST_SIZE", 256)


def test_median_and_spread_are_numpys():
    values = [3.0, 9.0, 4.0, 100.0, 5.0, 4.5]
    lower, median, upper = np.percentile(values, [25, 50, 75])
    assert median_and_spread(values) == pytest.approx((median, (upper - lower) / median))
    assert median_and_spread([2.0]) == (2.0, 0.0)


def test_warm_up_is_not_counted():
    pauses = [0.3]
    assert max(timings(lambda: pauses and time.sleep(pauses.pop()), torch.device("cpu"), 0)) < 0.3


def test_matmul_counts_two_operations_per_multiply_and_both_directions_of_traffic(monkeypatch):
    monkeypatch.setattr("snuglm.runtime.ceiling.timings", lambda *arguments: [0.5, 0.25, 1.0])
    *products, copy = snug("bench", "matmul", "--device", "cpu", "--size", 100, "--json").json["results"]
    assert [case["precision"] for case in products] == ["fp32", "bf16", "fp16"]
    assert products[0]["flops_per_second"] == 4e6
    assert copy["bytes_per_second"] == 4 * copy["bytes"]


def test_mlp_agrees_with_the_same_network_in_numpy():
    inputs, targets, first, second = (v.numpy() for v in Problem().values(torch.device("cpu"), torch.float64))
    assert (inputs.shape, first.shape, second.shape) == ((64, 128), (256, 128), (64, 256))
    assert 0.49 < abs(targets).max() <= 0.5 and 0.049 < abs(first).max() <= 0.05
    for _ in range(100):
        hidden = np.maximum(inputs @ first.T, 0)
        error = hidden @ second.T - targets
        first = first - 0.001 * ((2 * error @ second) * (hidden > 0)).T @ inputs
        second = second - 0.001 * 2 * error.T @ hidden
    (case,) = snug(*MLP, "--precision", "fp32", "--json").json["results"]
    assert case["loss"] == pytest.approx((error**2).sum(), rel=1e-3)
    assert case["checksum"] == pytest.approx(abs(np.maximum(inputs @ first.T, 0) @ second.T).sum(), rel=1e-3)
    assert case["samples_per_second"] == pytest.approx(6400 / case["train_ms"] * 1000)


def test_mlp_precisions_start_alike_and_round_differently():
    result = snug(*MLP, "--steps", 5, "--hidden", 32, "--seed", 0, "--json").json
    assert (result["settings"]["hidden"], result["settings"]["seed"]) == (32, 0)
    checksums = [case["checksum"] for case in result["results"]]
    assert len(set(checksums)) == 3
    assert checksums == pytest.approx([checksums[0]] * 3, rel=0.02)


def test_an_overflow_is_null_with_a_warning():
    outcome = snug(*MLP, "--precision", "fp16", "--steps", 2, "--data-range", 100, "--json")
    assert outcome.json["results"][0]["loss"] is None
    assert "overflowed in fp16" in outcome.err


def test_step_times_the_real_engine_after_its_warm_up(monkeypatch):
    real, seconds = Engine.step, []

    def slow_at_first(engine, batch, step, rate):
        started = time.perf_counter()
        time.sleep(0.3 * (step == 1))
        outcome = real(engine, batch, step, rate)
        seconds.append(time.perf_counter() - started)
        return outcome

    monkeypatch.setattr(Engine, "step", slow_at_first)
    result = snug(*STEP, "--steps", 1, "--json").json
    (case,) = result["results"]
    assert (case["steps"], len(seconds)) == (1, 3)
    assert result["tokens_per_second"] == pytest.approx(4 * 128 / seconds[-1], rel=0.3)
    assert result["mfu"] == pytest.approx(case["flops_per_second"] / case["ceiling_flops_per_second"])
    assert result["peak_memory_bytes"] > 4 * result["parameters"]


def test_without_steps_it_times_for_a_while(monkeypatch):
    monkeypatch.setattr(synthetic_run, "ENOUGH_SECONDS", 1e-6)
    assert "over 3 steps" in snug(*STEP).out


def test_two_workers_share_the_step():
    outcome = snug(*STEP, "--steps", 2, "--nproc", 2, "--shard")
    assert outcome.code == 0, outcome.err
    assert "2 x cpu, sharded with FSDP2, fp32, micro-batch 2 x 1" in outcome.out.replace("bf16", "fp32")


def test_running_out_of_memory_names_a_flag(monkeypatch):
    monkeypatch.setattr(Engine, "step", lambda *arguments: torch.empty(2**60, dtype=torch.uint8))
    outcome = snug(*STEP)
    assert outcome.code == 1
    assert "ran out of memory. Lower --micro-batch" in outcome.err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_compare_sets_the_saved_result_beside_todays(tmp_path, encoding):
    command, file = [*MLP, "--precision", "fp32", "--steps", 3], tmp_path / "before.json"
    saved = snug(*command, "--json").json
    saved["results"][0]["train_ms"] = 1234.5
    file.write_text(json.dumps(saved), encoding=encoding)
    today = snug(*command, "--compare", file, "--json").json
    ratios = {pair["figure"]: pair["ratio"] for pair in today["comparison"]["pairs"]}
    assert ratios["checksum"] == 1
    assert ratios["train_ms"] == today["results"][0]["train_ms"] / 1234.5
    shown = snug(*command, "--hidden", 8, "--compare", file).out
    assert "1,234.5 ms" in shown
    assert "hidden was 256 and is 8" in shown


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot be read"),
        ("", "not a saved result"),
        ('{"settings": {}, "results": [1]}', "not a saved result"),
        ('{"kind": "step", "settings": {}, "results": []}', "`bench step`, not mlp"),
    ],
)
def test_a_bad_comparison_is_refused_before_measuring(tmp_path, content, message):
    if content is not None:
        (tmp_path / "saved.json").write_text(content)
    outcome = snug(*MLP, "--compare", tmp_path / "saved.json")
    assert (outcome.code, outcome.err.count("\n")) == (2, 1)
    assert message in outcome.err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("bench", "is required"),
        ("bench gemm", "Choose from: matmul, mlp, step"),
        ("bench matmul --preset tiny", "--preset has no effect"),
        ("bench step --hidden 4", "--hidden has no effect"),
        ("bench mlp --hidden 1000000 --inputs 1000000", "Lower --batch-size"),
        ("bench step --preset huge", "Choose from: tiny"),
        ("bench step --width 64 --heads 5", "Choose from"),
        ("profile --memory-limit lots", "such as 8GiB"),
        ("profile --preset 1.5b --memory-limit 1GiB", "does not fit"),
    ],
)
def test_bad_flags_get_one_line(line, message):
    outcome = snug(*line.split())
    assert (outcome.code, outcome.err.count("\n")) == (2, 1)
    assert message in outcome.err


def test_help_doctor_and_report_leave_torch_unimported():
    code = (
        "import sys; from snuglm.cli import bench, doctor, profile, report; sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
