"""Checkpoints for people's own models and optimizers."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from snuglm.core.errors import SnugError, UserError
from snuglm.core.events import Event, Notice
from snuglm.core.files import clear_partials
from snuglm.store.checkpoint import STATE, write_checkpoint
from snuglm.store.checkpoint_folder import KEEP, CheckpointFolder
from snuglm.store.state_tree import Packer, unpack

# What torch.compile adds to the names of a module's weights.
COMPILED = "_orig_mod."


class CheckpointStore:
    """Saves a model and its optimizer so that a kill or a full disk never costs the last checkpoint.

    `extra` names other things to keep: a `torch.Generator`, or anything with `state_dict` and
    `load_state_dict`, such as a scheduler. The newest `keep` checkpoints stay in the folder.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None = None,
        *,
        extra: Mapping[str, Any] | None = None,
        keep: int = KEEP,
    ) -> None:
        folder = Path(folder).expanduser()
        if folder.exists() and not folder.is_dir():
            raise UserError(f"{folder} is a file. Name a folder for the checkpoints.")
        if keep < 1:
            raise UserError(f"keep must be at least 1, not {keep}.")
        self._parts = dict(extra or {})
        for name, part in self._parts.items():
            if name == "optimizer" or not (isinstance(part, torch.Generator) or hasattr(part, "state_dict")):
                raise UserError(
                    f"extra[{name!r}] must be a torch.Generator or have state_dict and load_state_dict, "
                    "under any name but 'optimizer'."
                )
        if optimizer is not None:
            self._parts["optimizer"] = optimizer
        self._checkpoints, self._model, self._keep = CheckpointFolder(folder, _warn), _unwrapped(model), keep
        self._step: int | None = None  # The last one saved or loaded.

    def save(self, step: int) -> Path:
        """Write the checkpoint of a step, and return its folder."""
        if not isinstance(step, int) or step < 0:
            raise UserError(f"The step must be a whole number from 0 up, not {step!r}.")
        folder, newest = self._checkpoints.folder, max(self._checkpoints.steps(), default=-1)
        if step <= newest and not step == newest == self._step:
            raise UserError(
                f"{folder} already holds step {newest}, so step {step} cannot follow it. "
                "Call load() and go on from the step it returns, or use another folder."
            )
        for name, parameter in self._model.named_parameters():
            if parameter.isnan().any():
                raise SnugError(f"{name} holds NaN at step {step}, so nothing was saved. Lower the rate.")
        packer = Packer()
        weights = {key.replace(COMPILED, ""): value for key, value in self._model.state_dict().items()}
        meta = {
            "model": {key: packer.pack(value, key) for key, value in weights.items()},
            "parts": {name: packer.pack(_state_of(part), STATE + name) for name, part in self._parts.items()},
            "types": {name: type(part).__name__ for name, part in self._parts.items()},
        }
        clear_partials(folder)
        saved = write_checkpoint(self._checkpoints.path(step), step, packer.tensors(), meta)
        self._checkpoints.prune(keep=self._keep)
        self._step = step
        return saved.folder

    def load(self) -> int:
        """Restore the newest sound checkpoint in place, and return its step; 0 if there is none."""
        found = self._checkpoints.newest(set_aside=True)
        if found is None:
            return 0
        if "types" not in found.meta:
            raise UserError(f"{found.folder} was not written by a CheckpointStore. Use another folder.")
        own = self._model.state_dict()
        weights = {key: unpack(packed, found.tensor) for key, packed in found.meta["model"].items()}
        # Cloned, or an optimizer would keep pages of a file that is later removed.
        states = {
            name: unpack(packed, lambda key: found.tensor(key).clone())
            for name, packed in found.meta["parts"].items()
            if name in self._parts
        }
        mismatch = _weights_mismatch(own, weights) or self._parts_mismatch(found.meta["types"], states)
        if mismatch:
            raise UserError(f"{found.folder} {mismatch}. Build what was saved, or use another folder.")
        for key in own:
            own[key] = weights[key.replace(COMPILED, "")]
        self._model.load_state_dict(own)
        for name, part in self._parts.items():
            (part.set_state if isinstance(part, torch.Generator) else part.load_state_dict)(states[name])
        self._step = found.step
        return found.step

    def _parts_mismatch(self, types: Mapping[str, str], states: Mapping[str, Any]) -> str | None:
        for name, part in self._parts.items():
            if name not in types:
                return f"holds no {name}"
            if types[name] != type(part).__name__:
                return f"holds {types[name]} as its {name}, not {type(part).__name__}"
            if isinstance(part, torch.optim.Optimizer):
                saved, built = (
                    [len(group["params"]) for group in groups]
                    for groups in (states[name]["param_groups"], part.param_groups)
                )
                if saved != built:
                    return f"has {name} groups of {saved} parameters, not {built}"
        return None


def _unwrapped(model: nn.Module) -> nn.Module:
    """Without the wrappers that rename its weights, so that it loads with or without them."""
    inner = getattr(model, COMPILED.rstrip("."), model)
    is_parallel = isinstance(inner, nn.DataParallel | nn.parallel.DistributedDataParallel)
    return _unwrapped(inner.get_submodule("module")) if is_parallel else inner


def _state_of(part: Any) -> Any:
    return part.get_state() if isinstance(part, torch.Generator) else part.state_dict()


def _weights_mismatch(own: Mapping[str, Any], saved: Mapping[str, Any]) -> str | None:
    """Checked beforehand, since PyTorch loads what it can before it complains."""
    own = {key.replace(COMPILED, ""): value for key, value in own.items()}
    if odd := sorted(own.keys() ^ saved.keys()):
        return f"has no {odd[0]}" if odd[0] in own else f"has a {odd[0]}, which the model lacks"
    for key, value in own.items():
        if isinstance(value, Tensor) and not nn.parameter.is_lazy(value) and value.shape != saved[key].shape:
            return f"has {key} of shape {list(saved[key].shape)}, not {list(value.shape)}"
    return None


def _warn(event: Event) -> None:
    if isinstance(event, Notice):
        warnings.warn(event.text, stacklevel=4)
