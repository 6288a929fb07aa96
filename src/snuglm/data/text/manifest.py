"""What prepared data's manifest.json holds. msgspec checks a stored one against these types."""

from typing import Annotated

from msgspec import Meta, Struct

from snuglm.data.read.log import Skipped

FileName = Annotated[str, Meta(pattern=r"^\w[\w.-]*\Z")]  # None that leads out of the folder.


class FileEntry(Struct):
    bytes: int
    sha256: Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]  # It also names a file.


class SplitEntry(Struct):
    tokens: int
    bytes: int
    documents: int
    shards: list[str]


class ReadSummary(Struct):
    files: int
    duplicates: int
    skipped: list[Skipped]
    skipped_summary: list[str]


class Provenance(Struct, omit_defaults=True):
    """What data was made from, so that a later `prepare` can recognise its own work."""

    text: str
    val: str | None
    max_mb: float | None
    tokenizer: str | None
    vocab_size: int | None
    documents: int
    # Large data also keeps a hash of its files' names, sizes and times, and what reading them gave.
    stamp: str | None = None
    reading: ReadSummary | None = None
    # False in data from before PDF, HTML and the like were read. Its sources are still read as they were.
    document_formats: bool = False
    # With files in those formats, a hash of the sources' bytes, since their text depends on libraries.
    content: str | None = None


class Manifest(Struct):
    fingerprint: str
    vocab_size: int
    token_bytes: int
    files: dict[FileName, FileEntry]
    origin: Provenance
    train: SplitEntry
    val: SplitEntry

    def __post_init__(self) -> None:
        if not self.files.keys() >= {*self.train.shards, *self.val.shards}:
            raise ValueError("a shard is not among the files")
