import bitsandbytes.functional as bnb
import pytest
import torch
from frozen_support import small_pieces
from hypothesis import example, given, settings
from hypothesis import strategies as st

from snuglm.model import nf4
from snuglm.model.frozen import DenseWeight, QuantizedWeight


def assert_as_in_bitsandbytes(weights):
    packed, state = bnb.quantize_4bit(weights, blocksize=64, quant_type="nf4")
    blocks = nf4.quantize(weights)
    assert torch.equal(blocks[:, :32].flatten()[: len(packed)], packed.flatten())
    assert torch.equal(blocks.view(torch.float32)[:, -1], state.absmax)
    # As one row, since its kernel for CPUs takes a row to be whole blocks.
    state.shape, state.dtype = torch.Size((1, 64 * len(blocks))), torch.float32
    whole = torch.nn.functional.pad(packed, (0, 0, 0, 32 * len(blocks) - len(packed)))
    theirs = bnb.dequantize_4bit(whole, state).flatten()[: weights.numel()].view_as(weights)
    ours = QuantizedWeight(tuple(weights.shape), DenseWeight(blocks), nf4.BLOCK, nf4.dequantize)
    with small_pieces():
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            assert torch.equal(ours.dense(dtype), theirs.to(dtype))
        assert torch.equal(ours.part(1, len(weights)).dense(torch.float32), theirs[1:])


@settings(max_examples=20, deadline=None, derandomize=True)
@given(
    st.integers(2, 200),
    st.integers(1, 150),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    st.sampled_from([1e-4, 0.02, 30.0]),
)
@example(192, 128, torch.bfloat16, 0.02)
def test_codes_scales_and_weights_equal_those_of_bitsandbytes(rows, columns, dtype, size):
    weights = torch.randn(rows, columns, generator=torch.Generator().manual_seed(rows))
    assert_as_in_bitsandbytes((size * weights).to(dtype))


@pytest.mark.parametrize("scale", [1.0, 0.3, 0.0])
def test_so_do_those_of_weights_on_and_beside_every_boundary(scale):
    levels = torch.tensor(nf4.LEVELS)
    edges = torch.cat(((levels[:-1] + levels[1:]) / 2, levels, torch.arange(-64, 65) / 64))
    near = torch.stack((edges, edges.nextafter(torch.tensor(1.0)), edges.nextafter(torch.tensor(-1.0))), 1)
    assert_as_in_bitsandbytes(scale * torch.nn.functional.pad(near, (0, 61), value=1.0))
