"""Sizes, counts and durations as people type and read them."""

import re

from snuglm.core.errors import UserError

KIB, MIB, GIB = 2**10, 2**20, 2**30
_UNITS = {"": 1, "b": 1}
for _power, _letter in enumerate("kmgt", start=1):
    _UNITS |= {_letter: 1000**_power, f"{_letter}b": 1000**_power, f"{_letter}ib": 1024**_power}


def parse_size(text: str) -> int:
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", text.lower())
    if not match or match[2] not in _UNITS:
        raise UserError(
            f"{text!r} is not a size. Write a number and one of B, KB, MB, GB, TB, KiB, MiB, GiB, TiB, "
            "such as 8GiB."
        )
    return int(float(match[1]) * _UNITS[match[2]])


def typed_size(size: int) -> str:
    """The shortest text that `parse_size` reads as exactly this."""
    texts = (f"{size / _UNITS[unit.lower()]:.4g}{unit}" for unit in ("GiB", "GB", "MiB", "MB"))
    return min(
        [str(size), *(each for each in texts if "e" not in each and parse_size(each) == size)], key=len
    )


def format_size(size: float) -> str:
    for unit, scale, digits in (("GiB", GIB, 2), ("MiB", MIB, 1), ("KiB", KIB, 1)):
        if abs(size) >= scale:
            return f"{size / scale:.{digits}f} {unit}"
    return f"{size:.0f} B"


def format_count(count: float) -> str:
    for unit, scale in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= scale * 0.9995:
            return f"{count / scale:.3g}{unit}"
    return f"{count:.3g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def format_duration(seconds: float) -> str:
    for unit, scale in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * scale:
            return f"{seconds / scale:.1f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.1f} s"
