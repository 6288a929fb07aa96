"""The rows of some files as examples that fit the context."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from snuglm.config.fields import Fields
from snuglm.config.reading import Reading
from snuglm.core.events import Progress, Reporter
from snuglm.data.batches import Example
from snuglm.data.chat.conversations import BadRow, Unlearnable
from snuglm.data.chat.pairs import EQUAL, are_equal, pair_examples
from snuglm.data.chat.passages import TextKind, passages
from snuglm.data.chat.prompts import read_prompt_rows
from snuglm.data.chat.reading import Found, read_conversations
from snuglm.data.chat.renderer import Renderer
from snuglm.data.chat.summary import INCOMPLETE, LABELLED_BAD, UNUSED_COLUMN, Note, Tally
from snuglm.data.read.log import ReadLog

TASK = "Preparing conversations"
ROWS_BETWEEN_REPORTS = 2000
# A pair gives two examples, the chosen one first. A prompt may have a reply, and otherwise has no targets.
Rows = Literal["conversations", "pairs", "prompts"]


@dataclass(frozen=True)
class Encoding:
    """With the files and the tokenizer, everything that decides the examples."""

    context: int
    reading: Reading = Reading()
    fields: Fields = Fields()
    embedding_rows: int | None = None  # A tokenizer may have tokens beyond them.
    split: bool = True  # False only to continue a run that began with every conversation in one piece.
    text: TextKind | None = None  # If set, the sources are plain text, in passages that fill the context.
    rows: Rows = "conversations"
    uses_every_column: bool = False  # As a reward may.


class Encoder:
    def __init__(self, renderer: Renderer, encoding: Encoding, report: Reporter) -> None:
        self.renderer, self.encoding, self.report = renderer, encoding, report
        self.tally, self.longest_uncut = Tally(), 0

    def rows(
        self, sources: Sequence[str], only: Container[int] | None = None
    ) -> Iterator[tuple[Found, list[Example]]]:
        """Each conversation or passage that gives any examples, or `only` those of some numbers."""
        encoding = self.encoding
        if encoding.text is None:
            return self._conversations(sources, only)
        found = passages(
            sources, encoding.text, encoding.reading, self.renderer, encoding.context, self.tally, self.report
        )
        return ((each, [example]) for each, example in found if only is None or each.number in only)

    def _conversations(
        self, sources: Sequence[str], only: Container[int] | None
    ) -> Iterator[tuple[Found, list[Example]]]:
        log, count = ReadLog(self.report), 0
        read = read_prompt_rows if self.encoding.rows == "prompts" else read_conversations
        rows = read(sources, self.encoding.reading, self.encoding.fields, self.tally, log)
        for count, found in enumerate(rows, start=1):
            if count % ROWS_BETWEEN_REPORTS == 0:
                share = min(0.999, log.passed_bytes / log.stored_bytes) if log.stored_bytes else None
                self.report(Progress(TASK, share, f"{count:,}"))
            try:
                if (only is None or found.number in only) and (examples := self._examples(found)):
                    yield found, examples
            except BadRow as fault:
                self.tally.drop_bad(found.file, found.place, fault)
        if count >= ROWS_BETWEEN_REPORTS:
            self.report(Progress(TASK, 1, f"{count:,}"))

    def _examples(self, found: Found) -> list[Example]:
        conversation, notes, context = found.conversation, found.notes, self.encoding.context
        # Beside a pair or a reward, a label is no verdict on the reply.
        if conversation.label is False and not (
            self.encoding.uses_every_column or self.encoding.rows == "pairs"
        ):
            self.tally.drop(found.file, found.place, LABELLED_BAD, "Its label is false.")
            return []
        if self.encoding.uses_every_column:
            notes[:] = [note for note in notes if not note.reason.startswith(UNUSED_COLUMN)]
        if self.encoding.rows == "pairs":
            return self._pair(found)
        if self.encoding.rows == "prompts" and conversation.awaits_reply:
            return self._prompt(found)
        if conversation.rejected is not None:
            notes.append(
                Note("left out", "the rejected side of a preference pair; the chosen reply is trained")
            )
        whole = self.renderer.examples(conversation.messages, conversation.tools, notes, self.encoding.split)
        messages = conversation.messages
        if not whole and not messages[-1].is_blank and not all(message.trained for message in messages):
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

    def _pair(self, found: Found) -> list[Example]:
        pair, context = pair_examples(found.conversation, self.renderer, found.notes), self.encoding.context
        longest = max(len(example.tokens) for example in pair)
        self.longest_uncut = max(self.longest_uncut, longest)
        if longest > context:
            pair = [cut for example in pair if (cut := _cut(example, context))]
            remedy = f"It has {longest:,} tokens; raise --context or shorten it."
            if len(pair) < 2:
                raise Unlearnable(f"no reply begins within {context:,} tokens", remedy)
            if are_equal(pair):
                raise Unlearnable(f"{EQUAL} within {context:,} tokens", remedy)
            found.notes.append(Note("cut", f"longer than {context:,} tokens", remedy))
        self._check_tokens(pair)
        self.tally.keep(found.file, found.place, found.notes)
        return pair

    def _prompt(self, found: Found) -> list[Example]:
        conversation, context = found.conversation, self.encoding.context
        if not any(each.role != "system" and not each.is_blank for each in conversation.messages):
            raise BadRow("no prompt")
        tokens = self.renderer.prompt(conversation.messages, conversation.tools, found.notes)
        self.longest_uncut = max(self.longest_uncut, len(tokens))
        if len(tokens) >= context:
            remedy = f"It has {len(tokens):,} tokens; raise --context or shorten it."
            raise Unlearnable(f"no reply begins within {context:,} tokens", remedy)
        examples = [Example(np.array(tokens, np.int32)).without_targets()]
        self._check_tokens(examples)
        self.tally.keep(found.file, found.place, found.notes)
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
