"""Setting a saved result beside today's."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snuglm.core.errors import UserError

# The figures compared, each with the key of its spread.
FIGURES: dict[str, dict[str, str | None]] = {
    "matmul": {"flops_per_second": "spread", "bytes_per_second": "spread"},
    "mlp": {
        "train_ms": "train_spread",
        "samples_per_second": "train_spread",
        "loss": None,
        "inference_ms": "inference_spread",
        "checksum": None,
    },
    "step": {"tokens_per_second": "spread", "mfu": "spread", "peak_memory_bytes": None},
}


@dataclass(frozen=True)
class Pair:
    case: str
    figure: str
    saved: float
    today: float
    ratio: float | None  # Today's over the saved one.
    within_spread: bool  # Whether the difference may be noise.


@dataclass(frozen=True)
class Comparison:
    file: Path
    device: str
    differences: list[str]  # In the settings; they make the two unlike.
    pairs: list[Pair]


def read_saved(path: Path, kind: str) -> dict[str, Any]:
    remedy = f"Save one with `snug bench {kind} --json > FILE`, to a file other than the one being compared."
    try:
        # From bytes, so that the UTF-16 which PowerShell's > writes is understood.
        saved = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"--compare {path} cannot be read: {error.strerror}. {remedy}") from error
    except (ValueError, RecursionError):
        saved = None
    if not (
        isinstance(saved, dict)
        and isinstance(saved.get("settings"), dict)
        and isinstance(saved.get("results"), list)
        and all(isinstance(case, dict) and isinstance(case.get("case"), str) for case in saved["results"])
    ):
        raise UserError(f"--compare {path} is not a saved result. {remedy}")
    if saved.get("kind") != kind:
        raise UserError(f"--compare {path} is a result of `bench {saved.get('kind')}`, not {kind}. {remedy}")
    return saved


def compare(path: Path, saved: Mapping[str, Any], today: Mapping[str, Any]) -> Comparison:
    """Both are results as `--json` prints them."""
    earlier = {case["case"]: case for case in saved["results"]}
    pairs = []
    for case in today["results"]:
        before = earlier.get(case["case"], {})
        for figure, spread in FIGURES[today["kind"]].items():
            old, new = _number(before, figure), _number(case, figure)
            if old is not None and new is not None:
                noise = (_number(before, spread) or 0) + (_number(case, spread) or 0)
                unclear = bool(spread) and abs(new - old) < noise * abs(old)
                pairs.append(Pair(case["case"], figure, old, new, new / old if old else None, unclear))
    differences = [
        f"{name.replace('_', '-')} was {saved['settings'].get(name)} and is {value}"
        for name, value in today["settings"].items()
        if saved["settings"].get(name) != value
    ]
    return Comparison(path, str(saved.get("device", "an unknown device")), differences, pairs)


def _number(case: Mapping[str, Any], key: str | None) -> float | None:
    value = case.get(key or "")
    return value if isinstance(value, int | float) and math.isfinite(value) else None
