"""How many GPUs there are, found without touching one, and where possible without importing torch."""

import sys
from importlib.metadata import version


def gpu_count(device: str = "auto") -> int:
    if device == "cpu" or version("torch").endswith("+cpu"):
        return 0
    if sys.platform == "darwin":
        return 1
    import torch

    counts = {"cuda": torch.cuda.device_count, "xpu": torch.xpu.device_count}
    return max((count() for name, count in counts.items() if device in ("auto", name)), default=0)
