"""The same commands on a real GPU."""

import pytest
import torch
from engines import EXACT, engine, examples, state, steps, whitened
from support import snug

from snuglm import StepMeter

DEVICE = getattr(torch.accelerator.current_accelerator(check_available=True), "type", None)
SHAPE = ["--device", DEVICE, "--preset", "30m", "--batch-size", 8, "--nproc", 1, "--no-compile", "--json"]
pytestmark = pytest.mark.skipif(DEVICE is None, reason="needs a GPU")


def test_doctor_proves_the_gpu():
    result = snug("doctor", "--device", DEVICE, "--json").json
    assert result["ok"]
    assert any(f"tensors on {DEVICE}" in check["detail"] for check in result["checks"])


@pytest.mark.parametrize("weights_dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("optimizer", ["muon", "adamw", "lion"])
def test_the_update_in_buckets_follows_the_cpus(optimizer, weights_dtype):
    moves = []
    for device in (DEVICE, "cpu"):
        trained = engine(device=device, optimizer=optimizer, weights_dtype=weights_dtype, weight_decay=0.1)
        if optimizer == "lion":  # It moves by a sign, which TF32's rounding can flip.
            torch.set_float32_matmul_precision("highest")
        before = state(trained)
        steps(trained, [examples(seed) for seed in range(3)])
        after = state(trained)
        moves.append(
            torch.cat([(after[name] - before[name]).flatten().float() for name in trained.parameters])
        )
    assert (moves[0] - moves[1]).norm() < 0.2 * moves[1].norm()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_fp32_on_the_cpu(precision):
    narrow = engine(device=DEVICE, precision=precision, muon_precision=precision)
    losses = [[each.loss.item() for each in steps(side, [examples()] * 6)] for side in (narrow, engine())]
    assert losses[0] == pytest.approx(losses[1], rel=0.03) and losses[0][-1] < 0.9 * losses[0][0]


def test_whitening_and_polyak_steps_follow_the_cpus():
    seconds = []
    for device in (DEVICE, "cpu"):
        trained = whitened(engine(device=device, **EXACT), examples())
        steps(trained, [examples(seed) for seed in range(3)])
        seconds.append(torch.cat([t.flatten() for n, t in state(trained).items() if n.endswith(".lora_b")]))
    assert (seconds[0] - seconds[1]).norm() < 0.2 * seconds[1].norm()


def test_keeping_what_the_lower_blocks_make_changes_no_loss():
    losses, rows = [], examples(lengths=(17, 9, 12, 17))
    for expected in ([], [rows]):
        trained = engine(device=DEVICE, optimizer="adamw", lora_rank=4, lora_layers=1)
        trained.expect(expected)
        losses.append([float(each.loss) for each in steps(trained, [rows, rows[::-1], rows])])
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


@pytest.mark.skipif(DEVICE != "cuda", reason="only CUDA tells of its waits")
@pytest.mark.parametrize(
    "settings",
    [
        *({"precision": "fp16", "optimizer": each} for each in ("muon", "adamw", "lion")),
        {"lora_rank": 4, "recompute_layers": 1},
        EXACT,
    ],
)
def test_a_step_never_waits_for_the_gpu(settings):
    trained, rows = engine(device=DEVICE, **settings), examples(lengths=(17, 9, 12, 17))
    steps(trained, [rows])
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = trained.step(trained.load(rows, 2), 2)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert result.applied == 1


def test_decoding_agrees_with_the_cpu(prose_data, tmp_path):
    run = tmp_path / "run"
    assert (
        snug(
            "train", "--data", prose_data, "--out", run, "--preset", "tiny", "--steps", 60, "--nproc", 1
        ).code
        == 0
    )
    greedy = ["generate", run, "--prompt", "The miller", "--temperature", 0, "--max-tokens", 4, "--json"]
    assert snug(*greedy, "--device", DEVICE).json["text"] == snug(*greedy, "--device", "cpu").json["text"]


def test_the_mlp_agrees_with_the_cpu():
    gpu, cpu = (
        snug("bench", "mlp", "--device", each, "--precision", "fp32", "--json") for each in (DEVICE, "cpu")
    )
    assert gpu.json["results"][0]["checksum"] == pytest.approx(cpu.json["results"][0]["checksum"], rel=1e-3)


def test_a_step_stays_under_the_ceiling():
    assert 0 < snug("bench", "step", *SHAPE).json["mfu"] < 1


def test_the_profile_sees_the_gpus_memory_and_operators():
    result = snug("profile", *SHAPE, "--phase", "bwd").json
    assert result["phases"]["forward"]["peak_bytes"] > result["memory"]["activations"] > 0
    assert "aten::mm" in [op["name"] for op in result["ops"]]


@pytest.mark.skipif(DEVICE != "cuda" or torch.version.hip, reason="needs CUDA")
def test_a_run_that_really_runs_out_of_memory_goes_on_with_less(prose_folder, tmp_path, monkeypatch):
    """The allocator's own cap is hidden from the plan, as another program's later use would be."""
    share = 2**29 / torch.cuda.get_device_properties(0).total_memory
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", f"per_process_memory_fraction:{share:.6f}")
    flags = ["--preset", "5m", "--context", 256, "--batch-size", 64, "--steps", 3, "--vocab-size", 320]
    outcome = snug("auto", prose_folder, "--out", tmp_path / "run", *flags, "--nproc", 1, "--json")
    assert outcome.json["step"] == 3 and "Out of memory. Trying again" in outcome.err


def test_the_meter_sees_a_tensor_that_lives_only_inside_the_step():
    meter = StepMeter(DEVICE)
    with meter.step() as reading:
        brief = torch.ones(2**26, device=DEVICE)
        meter.sample()
        del brief
    assert reading.peak_bytes >= 2**28
