"""Decisions about devices that are not here."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch

from snuglm.core.errors import UserError
from snuglm.core.units import GIB
from snuglm.runtime import policy
from snuglm.runtime.cards import AMD, APPLE, INTEL, NVIDIA, named
from snuglm.runtime.detect import _segments_expand
from snuglm.runtime.device import activate
from snuglm.runtime.gpus import Gpu, has_lone_card, rank_gpus
from snuglm.runtime.hardware import Hardware, usable_memory
from snuglm.runtime.host import EXPANDABLE, container_memory, prepare_environment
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
    assert not policy.quadratic_attention(dataclasses.replace(named("RTX 3060"), flash=False), "bf16")


def test_nccl_is_asked_for_only_where_it_exists():
    assert "nccl" in policy.collective_backend(named("T4", 2))
    assert policy.collective_backend(dataclasses.replace(named("T4", 2), collectives=False)) == "gloo"
    with pytest.raises(UserError, match="--nproc 1"):
        policy.collective_backend(dataclasses.replace(named("Arc A770", 2), collectives=False))


def cuda_gpu(name, gib, target="", integrated=0):
    facts = SimpleNamespace(name=name, total_memory=gib * GIB, gcnArchName=target, is_integrated=integrated)
    return Gpu.of("cuda", facts)


def intel_gpu(name, gib):
    """As PyTorch 2.11 describes it."""
    return Gpu.of("xpu", SimpleNamespace(name=name, total_memory=gib * GIB))


RYZEN, RADEON = cuda_gpu("AMD Radeon Graphics", 32, "gfx1036"), cuda_gpu("RX 7600", 8, "gfx1102")
T4, RTX_3090 = cuda_gpu("Tesla T4", 15), cuda_gpu("RTX 3090", 24)


@pytest.mark.parametrize(
    ("gpus", "collectives", "order", "used"),
    [
        ([RYZEN, RADEON], True, (1, 0), 1),
        ([RADEON, RYZEN, RADEON], True, (0, 2, 1), 2),
        ([RYZEN], True, (0,), 1),
        ([T4, RTX_3090], True, (1, 0), 1),
        ([RTX_3090, T4, T4], True, (1, 2, 0), 2),
        ([T4, T4, RTX_3090], False, (2, 0, 1), 1),
        (
            [intel_gpu("Intel(R) Arc(TM) Graphics", 28), intel_gpu("Intel(R) Arc(TM) A750 Graphics", 8)],
            True,
            (1, 0),
            1,
        ),
        (
            [intel_gpu("Intel(R) Arc(TM) 140V GPU", 16), intel_gpu("Intel(R) Arc(TM) B580 Graphics", 12)],
            True,
            (1, 0),
            1,
        ),
    ],
)
def test_the_largest_group_of_like_cards_is_used(gpus, collectives, order, used):
    assert rank_gpus(gpus, collectives) == (order, used)


@pytest.mark.parametrize(
    ("build", "cards", "alone"),
    [("+cu130", "3", True), ("", "01", False), ("", "", False), ("+rocm7.1", "0", False)],
)
def test_a_lone_card_is_known_without_pytorch(tmp_path, monkeypatch, build, cards, alone):
    monkeypatch.setattr("snuglm.runtime.gpus.version", lambda name: f"2.11.0{build}")
    for name in (*cards, "ctl", "-uvm", "-modeset"):
        (tmp_path / f"nvidia{name}").touch()
    assert has_lone_card(tmp_path) == alone


def test_a_process_takes_its_ranked_card_and_avoids_cudnn_attention(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda index: None)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention._cur_sdpa_kernel_backends()):  # Restores them.
        device = activate(dataclasses.replace(named("H100"), indices=(1, 0), tf32=False))
        assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert device == torch.device("cuda", 1)


def test_a_limit_leaves_room_for_the_context_and_lasts_until_the_next_run(monkeypatch):
    shares, card = [], dataclasses.replace(named("RTX 4060"), indices=(0,), tf32=False)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda index: None)
    monkeypatch.setattr(torch.backends.cuda, "enable_cudnn_sdp", lambda on: None)
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", shares.append)
    for limit in (None, 4 * GIB, None, None):
        activate(card, limit)
    assert shares == [(4 * GIB - policy.uncounted_memory(card)) / (8 * GIB), 1.0]
    assert policy.uncounted_memory(card) > policy.uncounted_memory(named("M2")) == 0


@pytest.mark.parametrize(
    ("has_driver", "given", "expected"),
    [
        (True, {}, EXPANDABLE),
        (False, {}, None),
        (True, {"PYTORCH_ALLOC_CONF": ""}, None),
        (True, {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64"}, "max_split_size_mb:64"),
    ],
)
def test_segments_expand_on_nvidias_linux_driver_unless_the_user_chose(
    monkeypatch, has_driver, given, expected
):
    environment = dict(given)
    with monkeypatch.context() as patch:
        patch.setattr("os.environ", environment)
        patch.setattr("os.path.exists", lambda path: has_driver and path == "/dev/nvidiactl")
        prepare_environment()
    assert environment.get("PYTORCH_CUDA_ALLOC_CONF") == expected


@pytest.mark.parametrize(("fault", "expands"), [("operation not supported", False), ("out of memory", True)])
def test_segments_are_fixed_where_the_driver_cannot_expand_them(monkeypatch, fault, expands):
    def refuse(*_, **__):
        raise RuntimeError(f"CUDA driver error: {fault}")

    settings = []
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", EXPANDABLE)
    monkeypatch.setattr(torch, "empty", refuse)
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", settings.append)
    assert [_segments_expand(0), _segments_expand(0)] == [expands] * 2
    assert settings == ["expandable_segments:False"] * (not expands)


def test_every_card_is_found_by_the_name_its_driver_gives():
    assert all(named(card).name == card for card in (*NVIDIA, *AMD, *INTEL, *APPLE))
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
