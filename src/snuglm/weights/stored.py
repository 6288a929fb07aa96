"""A model on disk, whatever wrote it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from snuglm.config.spec import ModelSpec
from snuglm.data.tokenizer.tokenizer import Tokenizer
from snuglm.store.checkpoint import Checkpoint
from snuglm.store.record import RunRecord
from snuglm.store.run import RunFolder
from snuglm.store.tensors import StoredTensor
from snuglm.weights.inherited import Inherited

if TYPE_CHECKING:
    from torch import Tensor

# The file in which an exported folder says what it was made from.
MARKER, MARKER_VERSION = "snug.json", 1


@dataclass(frozen=True)
class SourceRun:
    """The run that a model's weights come from."""

    record: RunRecord
    checkpoint: Checkpoint
    lineage: str  # The same for every checkpoint and stage of one run.
    base: "StoredModel | None" = None  # What the adapters of a LoRA run apply to.


@dataclass(frozen=True)
class StoredModel:
    name: str  # An absolute path or a Hugging Face id.
    folder: Path
    spec: ModelSpec
    tokenizer: Tokenizer
    tensor: Callable[[str], StoredTensor]  # By its name in `spec.shapes()`, with any adapter merged in.
    dtype: str  # fp32, bf16 or fp16: the narrowest type that holds every matrix exactly.
    native: bool  # Whether snuglm trained it from scratch.
    stop_ids: tuple[int, ...]
    hash_weights: Callable[[], str]
    run: SourceRun | None = None
    added_rows: int = 0  # The last of the embedding and the head, which its files lack.

    def weight(self, name: str) -> "Tensor":
        """One whole tensor, on the CPU."""
        return self.tensor(name).whole()

    @cached_property
    def fingerprint(self) -> str:
        """Of the weights' content, wherever they are kept."""
        return self.hash_weights()

    @cached_property
    def inherited(self) -> Inherited:
        if self.run is None:
            return Inherited.read(self.folder)
        kept = Inherited.read(RunFolder(self.folder).tokenizer)
        # Runs of snuglm 0.1 kept none of it, but an adapter's base is at hand.
        return self.run.base.inherited if self.run.base and kept == Inherited() else kept
