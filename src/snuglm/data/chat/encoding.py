"""The rows of some files as examples that fit the context."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from snuglm.config.fields import Fields
from snuglm.config.reading import Reading
from snuglm.core.events import Progress, Reporter
from snuglm.data.batches import Example
from snuglm.data.chat.conversations import BadRow, Unlearnable
from snuglm.data.chat.reading import Found, read_conversations
from snuglm.data.chat.renderer import Renderer
from snuglm.data.chat.summary import INCOMPLETE, LABELLED_BAD, Note, Tally
from snuglm.data.read.log import ReadLog

TASK = "Preparing conversations"
ROWS_BETWEEN_REPORTS = 2000


@dataclass(frozen=True)
class Encoding:
    """With the files and the tokenizer, everything that decides the examples."""

    context: int
    reading: Reading = Reading()
    fields: Fields = Fields()
    embedding_rows: int | None = None  # A tokenizer may have tokens beyond them.
    split: bool = True  # False only to continue a run that began with every conversation in one piece.


class Encoder:
    def __init__(self, renderer: Renderer, encoding: Encoding, report: Reporter) -> None:
        self.renderer, self.encoding, self.report = renderer, encoding, report
        self.tally, self.longest_uncut = Tally(), 0

    def conversations(self, sources: Sequence[str]) -> Iterator[list[Example]]:
        """The examples of each conversation that gives any."""
        log, count = ReadLog(self.report), 0
        rows = read_conversations(sources, self.encoding.reading, self.encoding.fields, self.tally, log)
        for count, found in enumerate(rows, start=1):
            if count % ROWS_BETWEEN_REPORTS == 0:
                share = min(0.999, log.passed_bytes / log.stored_bytes) if log.stored_bytes else None
                self.report(Progress(TASK, share, f"{count:,}"))
            try:
                if examples := self._examples(found):
                    yield examples
            except BadRow as fault:
                self.tally.drop_bad(found.file, found.place, fault)
        if count >= ROWS_BETWEEN_REPORTS:
            self.report(Progress(TASK, 1, f"{count:,}"))

    def _examples(self, found: Found) -> list[Example]:
        conversation, notes, context = found.conversation, found.notes, self.encoding.context
        if conversation.label is False:
            self.tally.drop(found.file, found.place, LABELLED_BAD, "Its label is false.")
            return []
        if conversation.rejected is not None:
            notes.append(
                Note("left out", "the rejected side of a preference pair; the chosen reply is trained")
            )
        whole = self.renderer.examples(conversation.messages, conversation.tools, notes, self.encoding.split)
        if not whole and any(not message.trained for message in conversation.messages):
            self.tally.drop(found.file, found.place, "every reply is marked as not to be trained")
            return []
        if not whole:
            raise BadRow(INCOMPLETE)
        longest = max(len(example.tokens) for example in whole)
        self.longest_uncut = max(self.longest_uncut, longest)
        examples = whole
        if longest > context:
            examples = [cut for example in whole if (cut := _cut(example, context))]
            remedy = f"It has {longest:,} tokens; raise --context or shorten it."
            if not examples:
                self.tally.drop(found.file, found.place, f"no reply begins within {context:,} tokens", remedy)
                return []
            notes.append(Note("cut", f"longer than {context:,} tokens", remedy))
        self._check_tokens(examples)
        self.tally.keep(found.file, found.place, notes)
        return examples

    def _check_tokens(self, examples: Sequence[Example]) -> None:
        rows, tokenizer = self.encoding.embedding_rows, self.renderer.tokenizer
        if rows is None or tokenizer.vocab_size <= rows:
            return
        highest = max(int(example.tokens.max()) for example in examples)
        if highest >= rows:
            spelling = tokenizer.backend.id_to_token(highest)
            raise Unlearnable("a token that the model has no embedding for", f"It is {spelling!r}.")


def _cut(example: Example, context: int) -> Example | None:
    """Nothing is learned from what follows the last target."""
    assert example.trained is not None
    targets = np.flatnonzero(example.trained[:context])
    if not len(targets):
        return None
    return Example(example.tokens[: targets[-1] + 1], example.trained[: targets[-1] + 1])
