"""Where frozen weights wait changes nothing."""

import mmap
import os
import random
import threading

import pytest
import torch
from engines import differing, examples, state, steps
from frozen_support import small_pieces, tuner, write_model
from gpu_stand_ins import Stream, with_streams

from snuglm.core.files import Damaged
from snuglm.store.tensors import StoredTensor
from snuglm.weights import streaming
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


def on_a_gpu(monkeypatch, granted, eager=False):
    """A streamer whose driver locks so many tensors, and the addresses of those that are locked."""
    streamer, locked = Streamer(torch.device("cpu"), locks_pages=True), set()
    streamer._copies = Stream(eager)
    monkeypatch.setattr(streaming, "host_memory", lambda: (16, 8))
    monkeypatch.setattr(
        streaming, "_register", lambda rows: len(locked) < granted and not locked.add(rows.data_ptr())
    )
    monkeypatch.setattr(streaming, "_unregister", lambda rows, _: locked.remove(rows.data_ptr()))
    return streamer, locked


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("granted", [0, 2, 4])
def test_a_piece_is_whole_whether_the_copies_lead_the_products_or_lag(monkeypatch, granted, eager):
    products, (streamer, locked) = with_streams(monkeypatch), on_a_gpu(monkeypatch, granted, eager)
    matrices, found = [torch.randn(16 * rows, 8) for rows in (1, 3, 2, 4)], []
    weights = [
        StreamedWeight(streamer.on_host(StoredTensor.of(m)), torch.float32, streamer) for m in matrices
    ]
    order = [0, 1, 2, 3] * 3 + random.Random(granted).choices(range(4), k=30)
    for at in order:
        rows = weights[at].rows(0, len(matrices[at]), torch.float32, "linear")
        products.launch(lambda rows=rows, at=at: found.append(torch.equal(rows, matrices[at])))
    products.synchronize()
    streamer._pool.shutdown()
    assert found == [True] * len(order) and len(locked) == granted
    del streamer, weights
    assert not locked


def test_pages_stay_unlocked_where_the_host_is_nearly_full(monkeypatch):
    streamer, locked = on_a_gpu(monkeypatch, 4)
    monkeypatch.setattr(streaming, "host_memory", lambda: (16, 1))
    held = streamer.on_host(StoredTensor.of(torch.ones(4, 4)))
    assert held.whole().sum() == 16 and not locked and not streamer.locks_pages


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
