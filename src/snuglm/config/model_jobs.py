"""The full settings of the commands that use a finished model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from snuglm.config.execution import DeviceName, OffloadName
from snuglm.config.fields import Fields
from snuglm.config.reading import Reading
from snuglm.config.sampling import Sampling
from snuglm.config.scoring import Scoring
from snuglm.config.settings import REQUIRED, flag, given_values, setting
from snuglm.core.errors import UserError


def model_setting() -> Any:
    return setting(
        REQUIRED,
        "A run folder, a Hugging Face folder or a Hugging Face id.",
        metavar="MODEL",
        positional=True,
    )


@dataclass(frozen=True)
class Loading:
    """Loading the model."""

    device: DeviceName = setting("auto", "Where to run; AMD GPUs are cuda too.")
    dtype: Literal["auto", "fp32", "bf16", "fp16", "nf4"] = setting(
        "auto", "Type of the weights; auto halves only big models, and nf4 is 4 bits."
    )
    offload: OffloadName | None = setting(
        None, "Where the weights wait until they are used. Default: on disk, if they do not fit."
    )
    memory_limit: int | None = setting(None, "Most memory to use, such as 8GiB.", metavar="SIZE", minimum=1)


@dataclass(frozen=True)
class EvalJob:
    model: str = model_setting()
    text: tuple[str, ...] = setting((), "Files or folders of text to score.", metavar="SOURCE...")
    data: tuple[str, ...] = setting(
        (), "Rows to reply to, in any shape that `tune` reads.", metavar="FILE..."
    )
    against: str | None = setting(None, "Compare with this model on --data.", metavar="MODEL")
    limit: int | None = setting(None, "Score only the first rows of --data.", minimum=1)
    out: Path | None = setting(None, "Write every row with its reply and scores.", metavar="FILE.jsonl")
    overwrite: bool = setting(False, "Write --out although it is some other file.")
    context: int | None = setting(
        None,
        "Tokens per window. Default: the model's context, halved until it fits in memory.",
        minimum=1,
        maximum=2**22,
    )
    scoring: Scoring = Scoring()
    fields: Fields = Fields()
    loading: Loading = Loading()
    reading: Reading = Reading()

    def __post_init__(self) -> None:
        if bool(self.text) == bool(self.data):
            raise UserError("One of --data (rows to reply to) and --text (text to predict) is required.")
        for_data = {"against", "limit", "out", *vars(self.scoring), *vars(self.fields)}
        if self.text and (unused := for_data & given_values(self).keys()):
            raise UserError(f"{flag(min(unused))} is for --data, not --text. Drop it.")


@dataclass(frozen=True)
class PromptRows:
    """Many prompts."""

    prompts: str | None = setting(
        None, "Answer every row of this file, or every line of a .txt file.", metavar="FILE"
    )
    out: Path | None = setting(
        None, "Where the rows go, with their replies. The same command continues it.", metavar="FILE.jsonl"
    )
    prompt_field: str | None = setting(
        None, "The column that holds the prompt; A.B is nested, and A,B joins two.", metavar="NAME"
    )
    reading: Reading = Reading()

    def check(self, prompt: str | None) -> None:
        if self.prompts and prompt:
            raise UserError("Give either --prompt or --prompts.")
        if self.prompts and not self.out:
            raise UserError("--prompts needs a file for the replies. Add --out replies.jsonl.")
        if self.out and self.out.suffix.lower() in (".csv", ".tsv", ".xlsx", ".parquet"):
            raise UserError(f"--out {self.out} would hold JSON lines. Give {self.out.with_suffix('.jsonl')}.")
        if not self.prompts and (given := given_values(self)):
            raise UserError(f"{flag(next(iter(given)))} goes with --prompts FILE. Add that, or leave it out.")


@dataclass(frozen=True)
class GenerateJob:
    model: str = model_setting()
    prompt: str = setting("", "The text to continue. Default: the start of a new document.", metavar="TEXT")
    sampling: Sampling = Sampling()
    loading: Loading = Loading()
    rows: PromptRows = PromptRows()

    def __post_init__(self) -> None:
        self.rows.check(self.prompt)


@dataclass(frozen=True)
class ChatJob:
    model: str = model_setting()
    prompt: str | None = setting(None, "Answer this one message and exit.", metavar="TEXT")
    system: str | None = setting(None, "The system message.", metavar="TEXT")
    context: int | None = setting(
        None, "Tokens to remember. Default: the model's context, up to 8192.", minimum=2, maximum=2**22
    )
    sampling: Sampling = Sampling()
    loading: Loading = Loading()
    rows: PromptRows = PromptRows()

    def __post_init__(self) -> None:
        self.rows.check(self.prompt)


@dataclass(frozen=True)
class ExportJob:
    model: str = model_setting()
    out: Path = setting(REQUIRED, "The folder, or the .gguf file, to write.", metavar="PATH")
    format: Literal["hf", "gguf", "peft"] | None = setting(
        None, "peft is a LoRA run's adapter alone. Default: gguf if --out ends in .gguf, otherwise hf."
    )
    dtype: Literal["fp32", "bf16", "fp16", "q8_0", "q4_k_m"] | None = setting(
        None, "Type of the weights; q8_0 and q4_k_m are for GGUF. Default: as the model stores them."
    )
    max_shard_mb: float | None = setting(
        None,
        "Split the weights into files of at most this size. Default: 5000.",
        metavar="N",
        above=0,
        maximum=10**9,
    )
    overwrite: bool = setting(False, "Write into --out although it holds another model or other files.")

    @property
    def kind(self) -> str:
        return self.format or ("gguf" if self.out.suffix.lower() == ".gguf" else "hf")

    def __post_init__(self) -> None:
        if self.dtype in ("q8_0", "q4_k_m") and self.kind != "gguf":
            raise UserError(
                f"--dtype {self.dtype} exists only in GGUF. Add --format gguf, or choose fp32, bf16 or fp16."
            )
        if self.max_shard_mb and self.kind != "hf":
            raise UserError(f"--max-shard-mb splits only --format hf, not {self.kind}. Leave it out.")
        if self.kind != "gguf" and self.out.suffix.lower() == ".gguf":
            raise UserError(f"--format {self.kind} writes a folder, but --out ends in .gguf. Change one.")


@dataclass(frozen=True)
class GrowJob:
    model: str = model_setting()
    out: Path = setting(REQUIRED, "The folder to write the grown model to.", metavar="PATH")
    layers: int | None = setting(None, "The new number of blocks.", minimum=1, maximum=1024)
    width: int | None = setting(None, "The new width; heads and MLP follow.", minimum=2, maximum=2**17)
    mlp: int | None = setting(None, "The new hidden size of the MLP.", minimum=1, maximum=2**20)
    overwrite: bool = setting(False, "Write into --out although it holds another model or other files.")

    def __post_init__(self) -> None:
        if not (self.layers or self.width or self.mlp):
            raise UserError("Say how large the model should become: give --layers, --width or --mlp.")


@dataclass(frozen=True)
class InfoJob:
    model: str = model_setting()
