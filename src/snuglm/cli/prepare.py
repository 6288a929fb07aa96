"""snug prepare"""

from typing import TYPE_CHECKING

from snuglm.cli.console import quoted, show_table
from snuglm.config.jobs import PrepareJob
from snuglm.core.units import counted, format_count, format_size

if TYPE_CHECKING:
    from snuglm.data.text.prepare import PrepareResult


Settings = PrepareJob


def show(result: "PrepareResult") -> None:
    documents, files = counted(result.documents, "document"), counted(result.files, "file")
    rows = [("Read", f"{format_size(result.bytes)} of text: {documents} from {files}")]
    if result.duplicates:
        rows.append(("Dropped", counted(result.duplicates, "exact duplicate")))
    rows += [("" if at else "Skipped", line) for at, line in enumerate(result.skipped_summary)]
    rows += [
        ("Tokens", f"{result.tokens:,}, of which {result.val_tokens:,} are for validation"),
        ("Tokenizer", f"{result.vocab_size:,} tokens, {result.bytes_per_token:.2f} bytes per token"),
        ("Enough for", f"a model of up to about {format_count(result.supported_parameters)} parameters"),
        ("Next", f"snug train --data {quoted(result.path)} --out runs/first --minutes 5"),
    ]
    show_table((), rows)
