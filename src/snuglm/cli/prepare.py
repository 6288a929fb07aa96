"""snug prepare"""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from snuglm.cli.console import quoted, show_table
from snuglm.config.events import Report
from snuglm.config.reading import Preparing
from snuglm.config.settings import REQUIRED, setting
from snuglm.config.units import format_count, format_size

if TYPE_CHECKING:
    from snuglm.data.text.prepare import PrepareResult


@dataclass(frozen=True, kw_only=True)
class Settings:
    sources: tuple[str, ...] = setting(
        (),
        "Files, folders, archives, hf://datasets/OWNER/NAME/FILE, or - for standard input. "
        "Default: Python's standard library.",
        metavar="SOURCE",
        positional=True,
    )
    out: Path = setting(REQUIRED, "The folder to write the tokenizer and tokens to.", metavar="DATA")
    preparing: Preparing = Preparing()


def run(settings: Settings, report: Report) -> "PrepareResult":
    from snuglm.data.text.prepare import prepare

    tokenizer = None
    if settings.preparing.tokenizer is not None:
        from snuglm.infer.locate import load_tokenizer

        tokenizer = load_tokenizer(settings.preparing.tokenizer)
    return prepare(settings.sources, settings.out, settings.preparing, report, tokenizer)


def show(result: "PrepareResult") -> None:
    documents, files = _counted(result.documents, "document"), _counted(result.files, "file")
    rows = [("Read", f"{format_size(result.bytes)} of text: {documents} from {files}")]
    if result.duplicates:
        rows.append(("Dropped", _counted(result.duplicates, "exact duplicate")))
    rows += [("" if at else "Skipped", line) for at, line in enumerate(result.skipped_summary)]
    rows += [
        ("Tokens", f"{result.tokens:,}, of which {result.val_tokens:,} are for validation"),
        ("Tokenizer", f"{result.vocab_size:,} tokens, {result.bytes_per_token:.2f} bytes per token"),
        ("Enough for", f"a model of up to about {format_count(result.supported_parameters)} parameters"),
        ("Next", f"snug train --data {quoted(result.path)} --out runs/first --minutes 5"),
    ]
    show_table((), rows)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
