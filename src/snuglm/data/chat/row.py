"""A row or a turn that remembers which of its keys were used, so that the others can be named."""

from collections.abc import Iterable, Mapping
from typing import Any

from snuglm.data.chat.cells import ALL_BLANKS, is_blank, parsed, truth
from snuglm.data.chat.summary import Note
from snuglm.data.read.formats.base import normalize_key

# Markers for "do not train on this": the first say so when false or 0, the second when true.
TRAIN_KEYS = ("weight", "loss_weight", "train", "training", "trainable", "do_train", "loss", "loss_mask")
SKIP_KEYS = ("masked", "mask", "skip", "ignore", "exclude", "do_not_train", "no_train")
MARKER_KEYS = frozenset(TRAIN_KEYS + SKIP_KEYS)
MISSING: Any = object()


class Row:
    def __init__(self, values: Mapping[str, Any], notes: list[Note]) -> None:
        """The keys of `values` are in lower case."""
        self.values, self.notes = values, notes
        self.used: set[str] = set()

    @classmethod
    def of(cls, values: Mapping[Any, Any], notes: list[Note]) -> "Row":
        return cls({normalize_key(str(key)): value for key, value in values.items()}, notes)

    def filled(self, keys: Iterable[str], blanks: frozenset[str] = ALL_BLANKS) -> str | None:
        """The first of some keys that has a value."""
        for key in keys:
            if key in self.values and not is_blank(self.values[key], blanks):
                return key
        return None

    def present(self, keys: Iterable[str]) -> str | None:
        return next((key for key in keys if key in self.values), None)

    def take(self, key: str) -> Any:
        self.used.add(key)
        return self.values[key]

    def optional(self, keys: Iterable[str]) -> Any:
        """The first value under some keys, or None."""
        key = self.filled(keys)
        return None if key is None else self.take(key)

    def take_path(self, path: str) -> Any:
        """The value of a key, or of `a.b` within one; or MISSING."""
        if path in self.values:
            return self.take(path)
        key, *steps = path.split(".")
        if key not in self.values:
            return MISSING
        self.used.add(path)
        value = self.values[key]
        for step in steps:
            value = _within(parsed(value), step)
        return value

    def markers(self) -> dict[str, bool]:
        """Whether to train, by each key that says. A weight between 0 and 1 does not."""
        found = {}
        for key in MARKER_KEYS.intersection(self.values).difference(self.used):
            said = truth(self.values[key])
            # A mask of 1 means "train" to some tools and "do not" to others.
            if said is not None and not (key == "mask" and str(self.values[key])[0].isdigit()):
                found[key] = said == (key in TRAIN_KEYS)
        return found

    def is_trained(self) -> bool:
        markers = self.markers()
        self.used.update(markers)
        return all(markers.values())

    def unused(self) -> list[str]:
        """The keys that have a value and were not taken; of one taken in part, the other parts."""
        return [path for key, value in self.values.items() for path in self._unused(key, value)]

    def _unused(self, path: str, value: Any) -> list[str]:
        if path in self.used or is_blank(value, ALL_BLANKS):
            return []
        if not any(used.startswith(f"{path}.") for used in self.used):
            return [path]
        value = parsed(value)
        if isinstance(value, dict):
            parts = [(f"{path}.{normalize_key(key)}", item) for key, item in value.items()]
        elif not isinstance(value, list):
            parts = []
        elif any(f"{used}.".startswith(f"{path}.{at}.") for used in self.used for at in range(len(value))):
            parts = [(f"{path}.{at}", item) for at, item in enumerate(value)]
        else:
            parts = [(path, item) for item in value]
        return [unused for part in parts for unused in self._unused(*part)]


def _within(value: Any, step: str) -> Any:
    if isinstance(value, dict):
        return next((item for key, item in value.items() if normalize_key(key) == step), MISSING)
    if is_blank(value, ALL_BLANKS):
        return None
    if not isinstance(value, list):
        return MISSING
    if step.isdecimal():
        return value[int(step)] if int(step) < len(value) else None
    return [found for item in value if (found := _within(item, step)) is not MISSING] or MISSING
