"""The few sizes that a device is given when each new shape costs it memory: 1, 2, 3, 4, 6, 8, 12, 16, ..."""

SHORTEST = 32


def size_below(count: int) -> int:
    """The largest of the sizes that is at most `count`."""
    dropped = max(0, count.bit_length() - 2)
    return count >> dropped << dropped


def size_above(count: int) -> int:
    """The smallest of the sizes that holds `count` tokens. Very short ones are not worth a shape each."""
    step = 1 << max(0, count.bit_length() - 2)
    return max(SHORTEST, -(-count // step) * step)
