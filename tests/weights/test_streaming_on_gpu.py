"""Quantized and streamed weights on a real GPU, where copies and products overlap."""

import pytest
import torch
from engines import examples, steps
from frozen_support import small_pieces, tuner, write_model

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
