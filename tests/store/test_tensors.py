"""A stored tensor arrives whole wherever it is read to."""

import pytest
import torch
from safetensors.torch import save_file

from snuglm.store import tensors


@pytest.mark.parametrize("shape", [(), (37,), (11, 6), (3, 5, 4)])
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("wanted", [torch.bfloat16, torch.float32])
def test_it_is_read_into_a_tensor_of_any_type(tmp_path, monkeypatch, shape, stored, wanted):
    monkeypatch.setattr(tensors, "PIECE", 16)
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(stored)
    save_file({"before": torch.ones(3), "weight": values}, tmp_path / "file")
    tensor = tensors.open_safetensors(tmp_path / "file")["weight"]
    doubled = tensor.changed(lambda rows, *_: 2 * rows, tensor.dtype)
    assert torch.equal(tensor.read_into(torch.empty(shape, dtype=wanted)), values.to(wanted))
    assert torch.equal(doubled.read_into(torch.empty(shape, dtype=wanted)), (2 * values).to(wanted))
    by_column = torch.empty(tensor.columns, tensor.rows, dtype=wanted).T
    assert torch.equal(tensor.read_into(by_column).flatten(), values.to(wanted).flatten())


def test_in_its_own_type_it_takes_no_other_memory(tmp_path):
    save_file({"weight": torch.ones(64, 64)}, tmp_path / "file")
    tensor, whole = tensors.open_safetensors(tmp_path / "file")["weight"], torch.zeros(64, 64)
    with torch.profiler.profile(profile_memory=True) as profile:
        tensor.read_into(whole)
    assert whole.all() and not any(event.cpu_memory_usage > 0 for event in profile.events())
