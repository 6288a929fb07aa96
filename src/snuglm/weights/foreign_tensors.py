"""A checkpoint's tensors under the names of the model that transformers builds for it.

transformers knows how each family's files differ from its modules. Here that is applied to one tensor, or to
one expert, at a time.
"""

import copy
import functools
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from snuglm.config.spec import ModelSpec
from snuglm.model.wrapped import transformers_model
from snuglm.store.tensors import StoredTensor

# Where a multimodal checkpoint keeps its text model.
TEXT_PREFIX = re.compile(r"(?<![^.])(language_model|text_model)\.")
# Older files store masks and frequencies, which follow from the config.
DERIVED = re.compile(r"\.(inv_freq|masked_bias|attn\.bias|attention\.bias|causal_mask)$")
# For each of a converter's patterns, the keys that match it.
Sources = dict[str, list[str]]


def foreign_tensors(
    spec: ModelSpec, stored: Mapping[str, StoredTensor]
) -> tuple[dict[str, StoredTensor], list[str]]:
    """The tensors that were found, and the keys that the model has no place for."""
    assert spec.foreign is not None
    model = transformers_model(spec.foreign.config)
    wanted, transforms = model.state_dict(), get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    found, unused = {}, []
    groups: dict[str, Sources] = defaultdict(lambda: defaultdict(list))
    for key in sorted(stored, key=loading.dot_natural_key):
        for spelled in (key, TEXT_PREFIX.sub("", key, count=1)):
            name, pattern = loading.rename_source_key(
                spelled, renamings, converters, model.base_model_prefix, wanted
            )
            if name not in wanted and spelled in wanted:
                name, pattern = spelled, None
            if name in wanted:
                break
        if name not in wanted:
            unused.append(key)
        elif pattern is None:
            found[name] = stored[key]
        else:
            groups[name][pattern].append(key)
    for name, sources in groups.items():
        converter = next(each for each in converters if next(iter(sources)) in each.source_patterns)
        found |= _converted(functools.partial(_convert, model, converter, name), sources, stored)
    expected = [re.compile(each) for each in model._keys_to_ignore_on_load_unexpected or ()]
    unused = [key for key in unused if not any(each.search(key) for each in (DERIVED, *expected))]
    # A tied weight may be stored under any of its names.
    names = {parameter: name for name, parameter in model.named_parameters()}
    for alias, parameter in model.named_parameters(remove_duplicate=False):
        if alias in found:
            found.setdefault(names[parameter], found[alias])
    return found, unused


def _convert(model: Any, converter: Any, name: str, sources: Sources, read: Any) -> dict[str, Tensor]:
    converter = copy.deepcopy(converter)
    for pattern, keys in sources.items():
        for key in keys:
            converter.add_tensor(name, key, pattern, read(key))
    made = converter.convert(name, model=model, config=model.config)
    return {target: each[0] if isinstance(each, list) else each for target, each in made.items()}


def _converted(convert: Any, sources: Sources, stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    def described(key: str) -> Tensor:
        return torch.empty(stored[key].shape, dtype=getattr(torch, stored[key].dtype), device="meta")

    def lazily(target: str, like: Tensor, chosen: Sources) -> StoredTensor:
        def make() -> Tensor:
            return convert(chosen, lambda key: stored[key].whole())[target]

        return StoredTensor.computed(tuple(like.shape), str(like.dtype).removeprefix("torch."), make)

    found = {}
    count = len(next(iter(sources.values())))
    experts = [{pattern: keys[at : at + 1] for pattern, keys in sources.items()} for at in range(count)]
    for target, like in convert(sources, described).items():
        if count > 1 and like.ndim == 3 and len(like) == count:
            found[target] = _stacked([lazily(target, like[:1], each) for each in experts])
        else:
            found[target] = lazily(target, like, sources)
    return found


def _stacked(parts: list[StoredTensor]) -> StoredTensor:
    rows = parts[0].rows

    def read(start: int, stop: int, buffer: Tensor | None) -> Tensor:
        experts = range(start // rows, math.ceil(stop / rows))
        return torch.cat(
            [parts[at].read(max(0, start - at * rows), min(rows, stop - at * rows), None) for at in experts]
        )

    return StoredTensor((len(parts), *parts[0].shape[1:]), parts[0].dtype, read)
