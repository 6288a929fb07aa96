"""How people's files are read and turned into training data."""

from dataclasses import dataclass

from snuglm.config.settings import setting

# One token for each byte, and the three reserved ones.
SMALLEST_VOCABULARY = 259


@dataclass(frozen=True)
class Reading:
    """Reading files."""

    exclude: tuple[str, ...] = setting(
        (), "Skip what matches this pattern, written as in .gitignore. May be repeated.", metavar="GLOB"
    )
    gitignore: bool = setting(True, "Skip what .gitignore files list; --no-gitignore reads that too.")
    text_field: str | None = setting(
        None,
        "The column or key that holds the text; A,B joins two. Found when there is one clear candidate.",
        metavar="NAME",
    )
    json_key: str | None = setting(
        None, "The key that holds the records, in a JSON file with several lists.", metavar="KEY"
    )
    encoding: str | None = setting(
        None,
        "The encoding of files with no byte-order mark, such as cp1251. Default: detected.",
        metavar="NAME",
    )
    records: bool | None = setting(
        None,
        "Read JSON and CSV files as records, or with --no-records as plain text. "
        "Default: records, unless the file is one among others in a tree of code or notes.",
    )


@dataclass(frozen=True)
class Preparing:
    """Preparing data."""

    val: tuple[str, ...] = setting(
        (),
        "Validate on this text and never train on it. Default: a small share of the sources.",
        metavar="SOURCE",
    )
    vocab_size: int | None = setting(
        None,
        "Tokens in the new tokenizer. Default: by the amount of text.",
        minimum=SMALLEST_VOCABULARY,
        maximum=2**20,
    )
    tokenizer: str | None = setting(
        None, "Use this model's tokenizer instead of training one.", metavar="MODEL"
    )
    max_mb: float | None = setting(
        None, "Stop reading after this many megabytes of text.", metavar="N", above=0, maximum=10**9
    )
    reading: Reading = Reading()
