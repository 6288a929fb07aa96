"""Decisions about devices that are not here."""

import dataclasses

import pytest
import torch

from snuglm.config.errors import UserError
from snuglm.config.units import GIB
from snuglm.runtime import policy
from snuglm.runtime.cards import AMD, APPLE, NVIDIA, named
from snuglm.runtime.hardware import Hardware, usable_memory
from snuglm.runtime.host import container_memory
from snuglm.runtime.oom import is_out_of_memory
from snuglm.runtime.rates import nominal_rates

CPU = Hardware("cpu", "a CPU", 1, 8 * GIB, 8 * GIB)


@pytest.mark.parametrize(
    ("hardware", "expected"),
    [
        (named("Tesla T4"), "fp16"),
        (named("rtx-4090"), "bf16"),
        (named("GTX 1080 Ti"), "fp32"),
        (named("RX 7900 XTX"), "bf16"),
        (named("RX 6800 XT"), "fp16"),
        (named("M1"), "fp16"),
        (named("M4 Max"), "bf16"),
        (CPU, "fp32"),
        (dataclasses.replace(CPU, native=("fp32", "bf16")), "bf16"),
    ],
)
def test_precision_follows_native_support(hardware, expected):
    assert policy.precision(hardware)[0] == policy.muon_precision(hardware) == expected
    assert policy.precision(hardware, "bf16")[0] == policy.muon_precision(hardware, "bf16") == "bf16"


@pytest.mark.parametrize(
    ("card", "precision", "masked", "grouped"),
    [
        ("T4", "fp16", False, False),
        ("RTX 3090", "bf16", False, True),
        ("RTX 3090", "bf16", True, False),
        ("RTX 3090", "fp32", False, False),
        ("Strix Halo", "bf16", True, False),
    ],
)
def test_grouped_heads_go_only_to_kernels_that_take_them(card, precision, masked, grouped):
    assert policy.grouped_attention(named(card), precision, masked) == grouped


def test_quadratic_attention_is_budgeted_where_it_cannot_be_avoided():
    quadratic = [("M3", "bf16"), ("T4", "bf16"), ("RX 6800 XT", "fp16")]
    assert all(policy.quadratic_attention(named(card), precision) for card, precision in quadratic)
    assert not policy.quadratic_attention(named("T4"), "fp16")


def test_every_card_is_found_by_the_name_its_driver_gives():
    assert all(named(card).name == card for card in (*NVIDIA, *AMD, *APPLE))
    present = dataclasses.replace(named("H100"), name="NVIDIA H100 80GB HBM3", rated_flops=())
    assert nominal_rates(present) == nominal_rates(named("H100"))
    with pytest.raises(UserError, match=r"Choose from.*T4"):
        named("Voodoo 2")


def test_unified_memory_is_clamped_and_counted_once():
    assert usable_memory(120 * GIB, 62 * GIB, 100 * GIB, unified=True) == 62 * GIB
    assert usable_memory(120 * GIB, 62 * GIB, 20 * GIB, unified=True) == 20 * GIB
    assert usable_memory(15 * GIB, 16 * GIB, 4 * GIB, unified=False) == 15 * GIB


@pytest.mark.parametrize(
    ("folder", "limit_file", "usage_file", "cache"),
    [
        ("job", "memory.max", "memory.current", "inactive_file"),
        ("memory/job", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
    ],
)
def test_the_containers_limit_is_read(tmp_path, folder, limit_file, usage_file, cache):
    (tmp_path / "own").write_text("0::/job/step\n")
    assert container_memory(tmp_path, tmp_path / "own") is None
    (tmp_path / folder).mkdir(parents=True)
    for name, text in {limit_file: "1000", usage_file: "700", "memory.stat": f"{cache} 200"}.items():
        (tmp_path / folder / name).write_text(text + "\n")
    assert container_memory(tmp_path, tmp_path / "own") == (1000, 500)


def test_out_of_memory_is_told_from_other_errors():
    with pytest.raises(RuntimeError) as real:
        torch.empty(2**60, dtype=torch.uint8)
    texts = ["HIP out of memory.", "MPS backend out of memory", "Invalid buffer size: 40 GB"]
    errors = [
        real.value,
        torch.OutOfMemoryError("CUDA out of memory."),
        MemoryError(),
        *map(RuntimeError, texts),
    ]
    assert all(map(is_out_of_memory, errors))
    assert not any(
        map(is_out_of_memory, [RuntimeError("illegal memory access"), ValueError("out of memory")])
    )
