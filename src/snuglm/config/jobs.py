"""The full settings of the commands that take training steps."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from snuglm.config.adapter import AdapterFlags
from snuglm.config.execution import ExecutionFlags
from snuglm.config.reading import Preparing, Reading
from snuglm.config.recipe import RecipeFlags
from snuglm.config.rules import check_together
from snuglm.config.settings import REQUIRED, flag, given_values, setting
from snuglm.config.shape import Shape
from snuglm.core.errors import UserError

DEFAULT_MINUTES = 5.0
EXTEND = "Go on from this run's model in a new run, for longer or with more data. What it held out stays so."


@dataclass(frozen=True)
class RunFlags:
    """The run folder (the same command again continues the run)."""

    out: Path | None = setting(None, "Run folder. Default: runs/ and the command's name.", metavar="RUN")
    save_every: int | None = setting(None, "Save every so many steps, as well as by the clock.", minimum=1)
    eval_every: int | None = setting(
        None, "Validate every so many steps; 0 only at the end. Default: ten times a run.", minimum=0
    )
    until_step: int | None = setting(None, "Pause after this step.", minimum=1)
    stop_after: float | None = setting(
        None,
        "Pause in time to be saved and uploaded within this many minutes.",
        metavar="MINUTES",
        above=0,
        maximum=10**7,
    )
    hub: str | None = setting(
        None, "Keep a copy in a folder, at hf://user/repo or at a URL such as s3://.", metavar="LOCATION"
    )
    resume: bool = setting(False, "Make it an error if there is nothing to continue.")
    tensorboard: bool = setting(False, "Also log to RUN/tensorboard.")


@dataclass(frozen=True)
class Workload:
    """A step to measure or plan, without data."""

    vocab_size: int | None = setting(
        None, "Vocabulary. Default: 8192, or 49152 for the 135m preset.", minimum=2, maximum=2**24
    )
    data: Path | None = setting(None, "Prepared data, for its vocabulary and its size.", metavar="DATA")
    shape: Shape = Shape()
    recipe: RecipeFlags = RecipeFlags()
    execution: ExecutionFlags = ExecutionFlags()

    def __post_init__(self) -> None:
        check_together(self.recipe, self.execution, self.execution.nproc)


@dataclass(frozen=True)
class PlanJob:
    gpu: str | None = setting(None, "Plan for a card that is not here, such as T4.", metavar="NAME")
    gpus: int | None = setting(None, "How many of them.", minimum=1, maximum=4096)
    init: str | None = setting(None, "Plan for tuning this model. Downloads no weights.", metavar="MODEL")
    method: Literal["sft", "dpo", "grpo"] | None = setting(None, "With --init: plan this method of `tune`.")
    group_size: int | None = setting(None, "For grpo: replies to each prompt.", minimum=2, maximum=1024)
    max_tokens: int | None = setting(None, "For grpo: most tokens in a reply.", minimum=1, maximum=2**22)
    adapter: AdapterFlags = AdapterFlags()
    workload: Workload = Workload()

    def __post_init__(self) -> None:
        if self.gpus and not self.gpu:
            raise UserError("--gpus counts the cards named by --gpu. Add --gpu NAME, or use --nproc.")
        if self.method and not self.init:
            raise UserError("--method is for tuning a model. Add --init MODEL.")
        if (self.group_size or self.max_tokens) and self.method != "grpo":
            raise UserError("--group-size and --max-tokens are for learning from rewards. Add --method grpo.")
        if not self.init and (given := given_values(self.adapter)):
            raise UserError(f"{flag(min(given))} is for tuning a model. Add --init MODEL.")
        sizes = given_values(self.workload).keys() - vars(self.workload.recipe).keys()
        if self.init and (unused := sizes - vars(self.workload.execution).keys() - {"context"}):
            raise UserError(f"{flag(min(unused))} is for a new model, and --init has its own. Drop one.")


@dataclass(frozen=True, kw_only=True)
class TrainingJob:
    """What the settings of every method have."""

    init: str | None = setting(None, "The model to start from.", metavar="MODEL")
    recipe: RecipeFlags = RecipeFlags()
    execution: ExecutionFlags = ExecutionFlags()
    run: RunFlags = RunFlags()

    def __post_init__(self) -> None:
        check_together(self.recipe, self.execution, self.execution.nproc)


@dataclass(frozen=True, kw_only=True)
class PrepareJob:
    sources: tuple[str, ...] = setting(
        (),
        "Files, folders, archives, hf://datasets/OWNER/NAME/FILE, or - for standard input. "
        "Default: Python's standard library.",
        metavar="SOURCE",
        positional=True,
    )
    out: Path = setting(REQUIRED, "The folder to write the tokenizer and tokens to.", metavar="DATA")
    preparing: Preparing = Preparing()


@dataclass(frozen=True)
class AutoJob:
    sources: tuple[str, ...] = setting(
        (), "Files or folders of text. Default: Python's standard library.", metavar="SOURCE", positional=True
    )
    chat: tuple[str, ...] = setting((), "Conversations to tune on after pretraining.", metavar="FILE")
    init: str | None = setting(None, "Start from this model, grown if the shape is larger.", metavar="MODEL")
    publish: str | None = setting(None, "Upload the finished export here.", metavar="LOCATION")
    extend: Path | None = setting(None, EXTEND, metavar="RUN")
    preparing: Preparing = Preparing()
    shape: Shape = Shape()
    recipe: RecipeFlags = RecipeFlags()
    execution: ExecutionFlags = ExecutionFlags()
    run: RunFlags = RunFlags()

    def __post_init__(self) -> None:
        check_together(self.recipe, self.execution, self.execution.nproc)

    @property
    def minutes(self) -> float:
        return self.recipe.minutes or DEFAULT_MINUTES

    @property
    def chat_reading(self) -> Reading:
        """The flags about a text column are for the sources, not for the conversations."""
        return Reading(exclude=self.preparing.reading.exclude, encoding=self.preparing.reading.encoding)
