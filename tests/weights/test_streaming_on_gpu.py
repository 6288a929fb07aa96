"""Quantized and streamed weights on a real GPU, where copies and products overlap."""

import gc

import pytest
import torch
from engines import examples, steps
from frozen_support import small_pieces, tuner, write_model

from snuglm.store.tensors import StoredTensor
from snuglm.weights import streaming

DEVICE = getattr(torch.accelerator.current_accelerator(check_available=True), "type", None)
pytestmark = pytest.mark.skipif(DEVICE is None, reason="needs a GPU")


@pytest.mark.parametrize("base_dtype", ["bf16", "nf4"])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_wherever_the_weights_wait_the_steps_follow_the_cpus(tmp_path, family, base_dtype):
    write_model(tmp_path, family)
    found = []
    for device, offload in (("cpu", "none"), (DEVICE, "none"), (DEVICE, "host"), (DEVICE, "disk")):
        with small_pieces():
            engine = tuner(tmp_path, device, base_dtype=base_dtype, offload=offload, recompute_layers=1)
            results = steps(engine, [examples(seed) for seed in range(3)])
        found.append([value.item() for each in results for value in (each.loss, each.grad_norm)])
    on_cpu, resident, *streamed = found
    assert resident == pytest.approx(on_cpu, rel=0.02)
    # A GPU's attention need not add in the same order twice.
    assert streamed == [pytest.approx(resident, rel=1e-4)] * 2


@pytest.mark.skipif(DEVICE != "cuda", reason="needs CUDA")
@pytest.mark.parametrize("granted", [0, 2, 4])
def test_a_host_far_ahead_of_its_card_overwrites_no_piece_whatever_the_driver_locks(monkeypatch, granted):
    lock, answers = streaming._register, []

    def lock_some(rows):
        # A null pointer gets a real refusal.
        answers.append(lock(rows if len(answers) < granted else rows.new_empty(0)))
        return answers[-1]

    monkeypatch.setattr(streaming, "_register", lock_some)
    streamer = streaming.Streamer(torch.device("cuda", 0), locks_pages=True)
    matrices = [torch.randn(1024 * rows, 2048) for rows in (1, 3, 2, 4)]
    held = [streamer.on_host(StoredTensor.of(each)) for each in matrices]
    weights = [streaming.StreamedWeight(each, torch.float32, streamer) for each in held]
    assert answers == ([True] * granted + [False])[:4]
    found = []
    for turn, at in enumerate([0, 1, 2, 3] * 3 + [2, 0, 3, 1] * 2):
        rows = weights[at].rows(0, len(matrices[at]), torch.float32, "linear")
        torch.cuda._sleep(10**7 * (turn % 3))
        found.append((at, rows.clone()))
    assert all(torch.equal(rows.cpu(), matrices[at]) for at, rows in found)

    kept = [each.whole() for each in held[:granted]]
    del streamer, held, weights
    gc.collect()
    # The driver refuses pages that it has locked already.
    assert all(
        lock(rows) and not int(torch.cuda.cudart().cudaHostUnregister(rows.data_ptr())) for rows in kept
    )
