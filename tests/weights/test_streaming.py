"""Where frozen weights wait changes nothing."""

import mmap
import os
import threading

import pytest
import torch
from engines import differing, examples, state, steps
from frozen_support import small_pieces, tuner, write_model

from snuglm.core.files import Damaged
from snuglm.store.tensors import StoredTensor
from snuglm.weights.streaming import StreamedWeight, Streamer

BATCHES = [examples(seed, (17, 9, 12, 5)) for seed in range(2)]


@pytest.fixture(autouse=True)
def pieces():
    with small_pieces():
        yield


@pytest.mark.parametrize(
    ("family", "stored", "settings"),
    [
        ("llama", torch.bfloat16, {"base_dtype": "fp32"}),
        ("qwen2", torch.bfloat16, {"base_dtype": "bf16", "precision": "bf16", "lora_token_ids": (3, 70)}),
        ("qwen3", torch.float32, {"base_dtype": "bf16", "recompute_layers": 1}),
        ("qwen3-tied", torch.float16, {"base_dtype": "nf4", "precision": "bf16", "recompute_layers": 2}),
        ("gpt2", torch.float32, {"base_dtype": "nf4"}),
        ("gpt2", torch.float16, {"base_dtype": "fp16", "precision": "bf16"}),
        ("qwen3_moe", torch.bfloat16, {"base_dtype": "nf4", "recompute_layers": 1}),
    ],
)
def test_streamed_equals_resident_bit_for_bit(tmp_path, family, stored, settings):
    write_model(tmp_path, family, stored)
    resident, streamed = (tuner(tmp_path, offload=offload, **settings) for offload in ("none", "disk"))
    first = state(resident)
    assert [each.loss for each in steps(resident, BATCHES)] == [
        each.loss for each in steps(streamed, BATCHES)
    ]
    assert not differing(state(resident), state(streamed))
    assert set(differing(state(resident), first)) >= set(resident.parameters)


def watched(matrix, reads):
    def read(start, stop, buffer):
        reads.append((matrix, start, stop))
        rows = matrix[start:stop]
        return rows if buffer is None else buffer[: rows.nbytes].view(rows.dtype).view_as(rows).copy_(rows)

    return StoredTensor(tuple(matrix.shape), "float32", read)


def streamed(count, reads):
    streamer, matrices = Streamer(torch.device("cpu")), [torch.randn(150, 8) for _ in range(count)]
    return matrices, [StreamedWeight(watched(each, reads), torch.float32, streamer) for each in matrices]


def test_the_next_piece_is_read_before_it_is_asked_for_and_none_twice():
    reads = []
    _, weights = streamed(3, reads)
    for _ in range(2):
        reads.clear()
        for weight in weights[::-1]:
            weight.dense(torch.float32)
    weights[0].streamer._pool.shutdown()
    assert len(reads) == 10 and reads[-1][1:] == (0, 64) and reads[-1][0] is reads[0][0]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32])
def test_a_copy_on_the_host_begins_on_a_page_of_its_own(dtype):
    matrix = torch.randint(200, (150, 7)).to(dtype)
    held = Streamer(torch.device("cpu")).on_host(StoredTensor.of(matrix)).whole()
    assert torch.equal(held, matrix) and held.data_ptr() % mmap.PAGESIZE == 0


def test_a_lookup_reads_only_its_rows():
    reads, ids = [], torch.tensor([149, 3, 3, 70])
    (matrix,), (weight,) = streamed(1, reads)
    assert torch.equal(weight.lookup(ids), matrix[ids])
    assert sum(stop - start for _, start, stop in reads) == 3


def test_threads_that_ask_in_any_order_get_their_own_rows():
    matrices, weights = streamed(4, [])
    right = []

    def ask(seed):
        for at in torch.randint(4, (40,), generator=torch.Generator().manual_seed(seed)).tolist():
            right.append(torch.equal(weights[at].dense(torch.float32), matrices[at]))

    threads = [threading.Thread(target=ask, args=(seed,)) for seed in range(3)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert right == [True] * 120


@pytest.mark.parametrize(
    "harm", [os.remove, lambda path: os.truncate(path, 9000), lambda path: os.utime(path, (1, 1))]
)
def test_a_file_that_changes_under_a_run_is_named(tmp_path, harm):
    write_model(tmp_path, "llama")
    engine = tuner(tmp_path, offload="disk")
    harm(tmp_path / "model.safetensors")
    with pytest.raises(Damaged, match=r"model\.safetensors.*again"):
        steps(engine, BATCHES)
