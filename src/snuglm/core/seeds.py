"""Randomness as a function of what it is for, so that nothing random needs saving."""

import hashlib


def derive(*parts: object) -> int:
    """A 63-bit seed that depends on its parts alone, on any machine."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1
