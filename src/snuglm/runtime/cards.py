"""Cards that can be planned for without being present. The figures are the makers' rounded peaks."""

import re

from snuglm.core.errors import UserError
from snuglm.core.units import GIB
from snuglm.runtime.hardware import Hardware, amd_precisions, nvidia_precisions

# Name: GiB, fp32 TFLOP/s, half-precision TFLOP/s with fp32 accumulation, GB/s, compute capability.
NVIDIA = {
    "GTX 1080 Ti": (11, 11, 11, 484, (6, 1)),
    "P100": (16, 9.3, 9.3, 732, (6, 0)),
    "V100": (16, 15.7, 125, 900, (7, 0)),
    "T4": (15, 8.1, 65, 320, (7, 5)),
    "RTX 2060": (6, 6.5, 26, 336, (7, 5)),
    "RTX 2080 Ti": (11, 13.4, 54, 616, (7, 5)),
    "RTX 3060": (12, 12.7, 25, 360, (8, 6)),
    "RTX 3060 Ti": (8, 16.2, 32, 448, (8, 6)),
    "RTX 3070": (8, 20.3, 41, 448, (8, 6)),
    "RTX 3080": (10, 29.8, 60, 760, (8, 6)),
    "RTX 3090": (24, 35.6, 71, 936, (8, 6)),
    "RTX 4060": (8, 15.1, 30, 272, (8, 9)),
    "RTX 4060 Ti": (16, 22.1, 44, 288, (8, 9)),
    "RTX 4070": (12, 29.1, 58, 504, (8, 9)),
    "RTX 4080": (16, 48.7, 97, 717, (8, 9)),
    "RTX 4090": (24, 82.6, 165, 1008, (8, 9)),
    "RTX 5060": (8, 19.2, 38, 448, (12, 0)),
    "RTX 5060 Ti": (16, 23.7, 47, 448, (12, 0)),
    "RTX 5070": (12, 30.9, 62, 672, (12, 0)),
    "RTX 5070 Ti": (16, 43.9, 88, 896, (12, 0)),
    "RTX 5080": (16, 56.3, 113, 960, (12, 0)),
    "RTX 5090": (32, 104.8, 210, 1792, (12, 0)),
    "L4": (22.5, 30.3, 121, 300, (8, 9)),
    "A10G": (22.5, 35, 70, 600, (8, 6)),
    "L40S": (45, 91.6, 362, 864, (8, 9)),
    "A100": (40, 19.5, 312, 1555, (8, 0)),
    "A100 80GB": (80, 19.5, 312, 2039, (8, 0)),
    "H100": (79.6, 67, 989, 3350, (9, 0)),
    "H200": (140, 67, 989, 4800, (9, 0)),
}
# The same, with the gfx target.
AMD = {
    "RX 6800 XT": (16, 20.7, 41, 512, "gfx1030"),
    "RX 7600": (8, 21.7, 43, 288, "gfx1102"),
    "RX 7800 XT": (16, 37.3, 75, 624, "gfx1101"),
    "RX 7900 XT": (20, 51.5, 103, 800, "gfx1100"),
    "RX 7900 XTX": (24, 61.4, 123, 960, "gfx1100"),
    "RX 9070 XT": (16, 48.7, 195, 640, "gfx1201"),
    "Strix Halo": (96, 29.7, 59, 256, "gfx1151"),
    "MI300X": (192, 163, 1307, 5300, "gfx942"),
}
# The same, with whether it has fp64.
INTEL = {
    "Arc A750": (8, 17.2, 138, 512, False),
    "Arc A770": (16, 19.7, 157, 560, False),
    "Arc B580": (12, 13.7, 116, 456, True),
}
# macOS lets the GPU have about this much of the memory.
APPLE_GPU_SHARE = 2 / 3
# Name: GiB of the smallest model sold, TFLOP/s, GB/s. `--memory-limit` stands in for a larger one.
APPLE = {
    "M1": (8, 2.6, 68),
    "M1 Pro": (16, 5.2, 200),
    "M1 Max": (32, 10.4, 400),
    "M2": (8, 3.6, 100),
    "M2 Pro": (16, 6.8, 200),
    "M2 Max": (32, 13.6, 400),
    "M2 Ultra": (64, 27.2, 800),
    "M3": (8, 3.5, 100),
    "M3 Pro": (18, 6.4, 150),
    "M3 Max": (36, 10.6, 300),
    "M4": (16, 4.3, 120),
    "M4 Pro": (24, 7.4, 273),
    "M4 Max": (36, 14.7, 410),
}


def _key(name: str) -> str:
    brands = r"nvidia|geforce|tesla|amd|radeon|apple|intel|arc|[gr]tx|rx|\((r|tm)\)"
    return re.sub(f"{brands}|[^a-z0-9]", "", name.lower())


def named(name: str, count: int = 1) -> Hardware:
    known = {_key(card): card for card in (*NVIDIA, *AMD, *INTEL, *APPLE)}
    if _key(name) not in known:
        raise UserError(f"Unknown GPU {name!r}. Choose from: {', '.join(known.values())}.")
    card = known[_key(name)]
    fp64 = card not in APPLE
    if card in NVIDIA:
        gib, single, half, bandwidth, capability = NVIDIA[card]
        kind, native, flash, share = "cuda", nvidia_precisions(capability), capability >= (8, 0), 0.97
    elif card in AMD:
        gib, single, half, bandwidth, target = AMD[card]
        kind, native, flash, share = "rocm", amd_precisions(target), not target.startswith("gfx10"), 0.97
    elif card in INTEL:
        gib, single, half, bandwidth, fp64 = INTEL[card]
        kind, native, flash, share = "xpu", ("fp32", "bf16", "fp16"), False, 0.95
    else:
        if count > 1:
            raise UserError(f"A Mac has one GPU, not {count}. Drop --gpus.")
        gib, single, bandwidth = APPLE[card]
        kind, half, flash, share = "mps", single, False, APPLE_GPU_SHARE
        native = ("fp32", "fp16") if card[1] in "12" else ("fp32", "bf16", "fp16")
    return Hardware(
        kind=kind,
        name=card,
        count=count,
        memory=int(gib * GIB * share),
        total_memory=int(gib * GIB),
        native=native,
        tf32=kind == "cuda" and flash,
        flash=flash,
        unified=kind == "mps" or card == "Strix Halo",
        can_compile=kind != "mps" and "fp16" in native and card != "P100",
        fp64=fp64,
        graphs=kind == "cuda",
        rated_flops=tuple((each, (single if each == "fp32" else half) * 1e12) for each in native),
        rated_bandwidth=bandwidth * 1e9,
    )
