"""Plain text to tune on, cut into passages that fill the context."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Literal

from snuglm.config.fields import Fields
from snuglm.config.reading import Reading
from snuglm.core.errors import UserError
from snuglm.core.events import Progress, Reporter
from snuglm.data.batches import Example
from snuglm.data.chat.conversations import Conversation, Message
from snuglm.data.chat.reading import SAMPLE_ROWS, Found, read_conversations
from snuglm.data.chat.renderer import Renderer
from snuglm.data.chat.summary import LABELLED_BAD, Tally
from snuglm.data.read.log import ReadLog
from snuglm.data.read.readers import read_documents
from snuglm.data.read.sniffing import has_dataset_suffix
from snuglm.data.read.sources import find_files

# Rows can carry markers and other columns, which documents cannot.
TextKind = Literal["rows", "documents"]
TASK, PASSAGES_BETWEEN_REPORTS = "Preparing text", 2000
TABLE_FORMATS = (".xlsx", ".xlsm", ".parquet", ".arrow")


def text_kind(sources: Sequence[str], reading: Reading, fields: Fields) -> TextKind | None:
    """None for conversations, and for a dataset that is neither: its reader then says what is wrong."""
    if fields.prompt_field or fields.reply_field or fields.rejected_field:
        return None
    try:
        sample = list(itertools.islice(read_conversations(sources, reading, fields, Tally()), SAMPLE_ROWS))
    except UserError:
        sample = []
    if sample:
        return "rows" if all(found.conversation.is_text for found in sample) else None
    names = [file.name for file in find_files(sources, reading, ReadLog())]
    are_datasets = all(has_dataset_suffix(name) or name.lower().endswith(TABLE_FORMATS) for name in names)
    return None if names and are_datasets else "documents"


def passages(
    sources: Sequence[str],
    kind: TextKind,
    reading: Reading,
    renderer: Renderer,
    context: int,
    tally: Tally,
    report: Reporter,
) -> Iterator[tuple[Found, Example]]:
    """They overlap by one token, so that every token is a target exactly once."""
    read, number = _rows if kind == "rows" else _documents, 0
    for file, whole in read(sources, reading, renderer, tally, report):
        assert whole.trained is not None
        for start in range(0, len(whole.tokens) - 1, context - 1):
            tokens, trained = (
                whole.tokens[start : start + context],
                whole.trained[start : start + context].copy(),
            )
            trained[0] = False
            if not trained.any():
                continue
            conversation = Conversation((Message("text", renderer.tokenizer.decode(tokens.tolist())),))
            yield Found(conversation, file, f"passage {number + 1:,}", [], number), Example(tokens, trained)
            if (number := number + 1) % PASSAGES_BETWEEN_REPORTS == 0:
                report(Progress(TASK, None, f"{number:,} passages"))
    if number >= PASSAGES_BETWEEN_REPORTS:
        report(Progress(TASK, 1, f"{number:,} passages"))


def _rows(
    sources: Sequence[str], reading: Reading, renderer: Renderer, tally: Tally, report: Reporter
) -> Iterator[tuple[str, Example]]:
    for found in read_conversations(sources, reading, Fields(), tally, ReadLog(report)):
        if not found.conversation.is_text:
            tally.drop(found.file, found.place, "a conversation among text", "Give --method sft to train it.")
        elif found.conversation.label is False:
            tally.drop(found.file, found.place, LABELLED_BAD, "Its label is false.")
        else:
            (whole,) = renderer.examples(found.conversation.messages, notes=found.notes)
            tally.keep(found.file, found.place, found.notes)
            yield found.file, whole


def _documents(
    sources: Sequence[str], reading: Reading, renderer: Renderer, tally: Tally, report: Reporter
) -> Iterator[tuple[str, Example]]:
    """A long document comes in pieces, which get no start or end token between them."""
    log = ReadLog(report)
    pieces = itertools.chain(read_documents(sources, reading, report, log=log), [None])
    for piece, following in itertools.pairwise(pieces):
        assert piece is not None
        (whole,) = renderer.examples([Message("text", piece.text)])
        assert whole.trained is not None
        if not piece.continues:
            tally.keep("", "", ())
        kept = slice(int(piece.continues), -1 if following and following.continues else None)
        yield "", Example(whole.tokens[kept], whole.trained[kept])
    log.finish(list_skipped=True)
