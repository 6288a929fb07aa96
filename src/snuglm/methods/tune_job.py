"""The flags of `tune`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from snuglm.config.feedback import Feedback
from snuglm.config.jobs import EXTEND
from snuglm.config.scoring import Scoring
from snuglm.config.settings import REQUIRED, flag, given_values, setting
from snuglm.core.errors import UserError
from snuglm.methods.sft import SftJob
from snuglm.plan import tune_defaults


@dataclass(frozen=True, kw_only=True)
class TuneJob(SftJob):
    init: str = setting(
        REQUIRED, "A Hugging Face id, a model's folder or a run.", metavar="MODEL", positional=True
    )
    data: tuple[str, ...] = setting(
        REQUIRED,
        "Conversations, text, pairs or prompts: files, folders, or hf://datasets/OWNER/NAME.",
        metavar="SOURCE",
        positional=True,
    )
    val: tuple[str, ...] = setting(
        (), "Judge the result on these rows. Default: a share of the sources.", metavar="SOURCE"
    )
    method: Literal["sft", "text", "dpo", "grpo"] | None = setting(
        None, "Learn from replies, a text, preference pairs or a reward. Default: by the data and --reward."
    )
    full: bool = setting(False, "Train every weight, not an adapter.")
    publish: str | None = setting(None, "Upload the finished export here.", metavar="LOCATION")
    extend: Path | None = setting(None, EXTEND, metavar="RUN")
    scoring: Scoring = Scoring()
    feedback: Feedback = Feedback()

    def __post_init__(self) -> None:
        if self.full and (given := given_values(self.adapter)):
            raise UserError(
                f"--full trains every weight, and {flag(min(given))} is for an adapter. Drop one."
            )
        if "-" in (*self.data, *self.val):
            raise UserError(
                "`tune` reads its rows more than once, so not from standard input. Save them to a file."
            )
        super().__post_init__()

    @property
    def has_length(self) -> bool:
        given = self.recipe
        return bool(self.epochs or given.steps or given.minutes) or given.decay_fraction is not None

    @property
    def flags_for_adamw(self) -> set[str]:
        given = given_values(self.recipe).keys() | given_values(self.adapter).keys()
        return given & tune_defaults.FLAGS_FOR_ADAMW
