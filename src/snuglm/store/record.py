"""What a run is, and where it stands: the content of run.json and of a checkpoint's `meta`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from snuglm.config.execution import Execution
from snuglm.config.recipe import Recipe
from snuglm.config.spec import ModelSpec
from snuglm.core.files import from_plain, since_version, to_plain

# The keys of run.json that differ from the fields' names.
STORED_AS = {"method": "stage", "base": "origin"}
WORSE = 1.01


@dataclass(frozen=True)
class BaseRecord:
    """The model that a run started from: its --init."""

    name: str  # An absolute path or a Hugging Face id.
    fingerprint: str
    native: bool  # Whether snuglm trained it from scratch.
    stop_ids: tuple[int, ...] = ()


@dataclass(frozen=True)
class RunRecord:
    id: str  # Random: tells two starts of the same experiment apart.
    method: str
    spec: ModelSpec
    recipe: Recipe
    data_fingerprint: str
    base: BaseRecord | None
    planned_steps: int  # Under a time budget, the estimate made at the start.
    epochs: float | None  # If the length was given in epochs.
    keep_best: bool  # Whether the data repeats so often that a later checkpoint may be worse.
    # The rest may change at a resume.
    execution: Execution
    machine: str
    execution_flags: dict[str, Any] = field(default_factory=dict)
    learning_flags: dict[str, Any] = field(default_factory=dict)  # The shape and recipe flags first given.
    reasons: dict[str, str] = field(default_factory=dict)  # One line for each automatic choice.
    # snuglm 0.1 wrote none of the rest, and reads past them.
    tokenizer_files: dict[str, str] = field(default_factory=dict)  # The SHA-256 of each.
    named: list[str] | None = None  # Its sources and its model, as the command spelled them.
    # The validation loss before the first step and after the last, on the same examples.
    first_loss: float | None = None
    last_loss: float | None = None

    @property
    def most_steps(self) -> int:
        """A time budget may have room for more than were planned."""
        return self.recipe.steps or 2 * self.planned_steps

    @property
    def ended_worse(self) -> bool:
        return bool(self.first_loss and self.last_loss and self.last_loss > WORSE * self.first_loss)

    def encode(self) -> dict[str, Any]:
        return {STORED_AS.get(name, name): value for name, value in to_plain(self).items()}

    @classmethod
    def decode(cls, stored: Mapping[str, Any]) -> "RunRecord":
        """Raises ValueError if it is not a record."""
        names = {key: name for name, key in STORED_AS.items()}
        record = from_plain(cls, {names.get(key, key): value for key, value in stored.items()})
        # A misspelled key would otherwise become its field's default, and change the experiment.
        for part in ("spec", "recipe"):
            if unknown := stored[part].keys() - vars(getattr(record, part)).keys():
                raise ValueError(f"{part} has no field {min(unknown)}")
        return record

    @property
    def experiment(self) -> tuple[object, ...]:
        """Equal for two copies of one run, wherever they are kept."""
        return self.method, self.spec, self.recipe, self.data_fingerprint, self.base and self.base.fingerprint


@dataclass
class Position:
    step: int = 0
    progress: float = 0.0  # Share of the schedule behind us.
    elapsed_seconds: float = 0.0  # Over all invocations, up to this checkpoint.
    tokens: int = 0
    done: bool = False
    train_loss: float | None = None
    # Of the model that the run stands for: the last one validated, or at the end the best.
    val_loss: float | None = None
    val_bpb: float | None = None
    best_step: int | None = None
    best_loss: float | None = None
    tokens_per_second: float = 0.0
    peak_memory_bytes: int = 0
    # With rounded frozen weights: the last step's validation loss on them, and on the original ones.
    rounded_val_loss: float | None = since_version(2, None)
    merged_val_loss: float | None = since_version(2, None)
    # Of a run that may end early: each recent step's loss for an example, the last validation with the rows
    # learned, the held-out loss that the next must beat, and the steps between which the rate falls to zero.
    recent_nats: list[float] | None = since_version(4, None)
    validated_at: int | None = since_version(4, None)
    loss_to_beat: float | None = since_version(4, None)
    cooling: list[int] | None = since_version(4, None)
    owes_validation: bool | None = since_version(4, None)  # This step's was interrupted.
    # The step of the last validation of all held-out rows, and the hardest of them.
    scored_at: int | None = since_version(9, None)
    hardest_row: int | None = since_version(9, None)

    def encode(self) -> dict[str, Any]:
        """Without the unused fields that earlier versions would not know."""
        later = {each.name for each in fields(self) if "version" in each.metadata}
        return {name: value for name, value in vars(self).items() if value is not None or name not in later}
