"""A checkpoint's tensors under the names of the model that transformers builds for it.

transformers knows how each family's files differ from its modules. Here that is applied, in either direction,
to one tensor or one expert at a time.
"""

import contextlib
import copy
import functools
import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from snuglm.config.spec import ModelSpec
from snuglm.core.errors import UserError, first_line
from snuglm.model.wrapped import parse_config, quiet, transformers_model
from snuglm.store.tensors import StoredTensor
from snuglm.weights.foreign_config import without_code

# Where a multimodal checkpoint keeps its text model.
TEXT_PREFIX = re.compile(r"(?<![^.])(language_model|text_model)\.")
# Older files store masks and frequencies, which follow from the config.
DERIVED = re.compile(r"\.(inv_freq|masked_bias|attn\.bias|attention\.bias|causal_mask)$")
# For each of a converter's patterns, the keys that match it.
Sources = dict[str, list[str]]


def foreign_tensors(
    spec: ModelSpec, stored: Mapping[str, StoredTensor], place: str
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
        try:
            found |= _converted(functools.partial(_convert, model, converter, name), sources, stored)
        except (RuntimeError, ValueError, KeyError, IndexError) as error:
            raise UserError(
                f"{place}: a tensor that makes up {name} is missing or has the wrong shape "
                f"({first_line(error)}). Copy, download or export the model again."
            ) from error
    expected = [re.compile(each) for each in model._keys_to_ignore_on_load_unexpected or ()]
    unused = [key for key in unused if not any(each.search(key) for each in (DERIVED, *expected))]
    # A tied weight may be stored under any of its names.
    names = {parameter: name for name, parameter in model.named_parameters()}
    for alias, parameter in model.named_parameters(remove_duplicate=False):
        if alias in found:
            found.setdefault(names[parameter], found[alias])
    return found, unused


def as_published(spec: ModelSpec, tensors: Mapping[str, StoredTensor]) -> Mapping[str, StoredTensor]:
    """As `save_pretrained` writes them, which is what other programs read: each expert apart, for example."""
    assert spec.foreign is not None
    model = transformers_model(spec.foreign.config)
    transforms = get_model_conversion_mapping(model, add_legacy=False)
    model._weight_conversions = [each for each in transforms if not isinstance(each, loading.PrefixChange)]

    def revert(name: str, tensor: Tensor) -> dict[str, Tensor]:
        made = loading.revert_weight_conversion(model, {name: tensor})
        return {key: made[key] for key in sorted(made, key=loading.dot_natural_key)}

    def lazily(like: Tensor, name: str, key: str, expert: int | None = None) -> StoredTensor:
        def make() -> Tensor:
            source = tensors[name]
            if expert is None:
                return revert(name, source.whole())[key]
            rows = source.shape[1]
            return revert(name, source.read(expert * rows, (expert + 1) * rows, None)[None])[key]

        return StoredTensor.computed(tuple(like.shape), tensors[name].dtype, make)

    def jointly(like: Tensor, names: list[str], key: str) -> StoredTensor:
        def make() -> Tensor:
            return loading.revert_weight_conversion(model, {name: tensors[name].whole() for name in names})[
                key
            ]

        return StoredTensor.computed(tuple(like.shape), tensors[names[0]].dtype, make)

    described = {name: _described(tensor) for name, tensor in tensors.items()}
    published = loading.revert_weight_conversion(model, described)
    renamed = {tensor: key for key, tensor in published.items()}
    found = {}
    joined: dict[str, list[str]] = defaultdict(list)  # By the module that holds them, such as q, k and v.
    for name, like in described.items():
        if like in renamed:
            found[renamed[like]] = tensors[name]
            continue
        try:
            parts = revert(name, like)
        except (ValueError, KeyError, IndexError):
            parts = {}
        if not parts or any(
            key not in published or published[key].shape != p.shape for key, p in parts.items()
        ):
            joined[name.rsplit(".", 2)[0]].append(name)
            continue
        apart = like.ndim == 3 and len(parts) % len(like) == 0 and all(p.ndim == 2 for p in parts.values())
        of_one = list(revert(name, like[:1])) if apart else []
        for at, (key, part) in enumerate(parts.items()):
            expert, place = divmod(at, max(1, len(of_one)))
            found[key] = lazily(part, name, of_one[place], expert) if apart else lazily(part, name, key)
    for names in joined.values():
        with contextlib.suppress(ValueError, KeyError, IndexError):
            parts = loading.revert_weight_conversion(model, {name: described[name] for name in names})
            found |= {key: jointly(part, names, key) for key, part in parts.items()}
    same = {key: each.shape for key, each in found.items()} == {k: v.shape for k, v in published.items()}
    return found if same else tensors  # transformers reads its modules' own names too.


def names_in_whole(config: Mapping[str, Any]) -> dict[str, str]:
    """Where the text model's modules are in the multimodal one that transformers loads for this config."""
    whole = parse_config(json.dumps(without_code(config)))
    kinds = (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
    kind = next((each[type(whole)] for each in kinds if type(whole) in each), None)
    if kind is None or not isinstance(whole, kind.config_class):  # It loads only the text model.
        return {}
    with torch.device("meta"), quiet():
        model = kind._from_config(whole, attn_implementation="eager")
    return {
        TEXT_PREFIX.sub("", name, 1): name for name, _ in model.named_modules() if TEXT_PREFIX.search(name)
    }


def _described(tensor: StoredTensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=getattr(torch, tensor.dtype), device="meta")


def _convert(model: Any, converter: Any, name: str, sources: Sources, read: Any) -> dict[str, Tensor]:
    converter = copy.deepcopy(converter)
    for pattern, keys in sources.items():
        for key in keys:
            converter.add_tensor(name, key, pattern, read(key))
    made = converter.convert(name, model=model, config=model.config)
    return {target: each[0] if isinstance(each, list) else each for target, each in made.items()}


def _converted(convert: Any, sources: Sources, stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    def lazily(target: str, like: Tensor, chosen: Sources) -> StoredTensor:
        def make() -> Tensor:
            return convert(chosen, lambda key: stored[key].whole())[target]

        return StoredTensor.computed(tuple(like.shape), str(like.dtype).removeprefix("torch."), make)

    found = {}
    count = len(next(iter(sources.values())))
    experts = [{pattern: keys[at : at + 1] for pattern, keys in sources.items()} for at in range(count)]
    for target, like in convert(sources, lambda key: _described(stored[key])).items():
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
