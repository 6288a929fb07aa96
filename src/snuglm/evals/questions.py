"""Rows as questions for a model: what it is asked, and what it should reply."""

import itertools
from collections.abc import Container, Sequence
from dataclasses import dataclass

from snuglm.core.errors import UserError
from snuglm.core.events import Reporter
from snuglm.data.batches import Example
from snuglm.data.chat.conversations import Message
from snuglm.data.chat.encoding import Encoder, Encoding
from snuglm.data.chat.reading import Found
from snuglm.data.chat.renderer import Renderer
from snuglm.data.tokenizer.tokenizer import Tokenizer
from snuglm.evals.metrics import Reference

LONGEST_DEFAULT_REPLY = 1024


@dataclass(frozen=True)
class Question:
    """Of a conversation, the last reply is asked for, and all its replies count in the loss."""

    number: int  # Of the row, among those of its sources.
    examples: list[Example]
    prompt: list[int] | None  # None for plain text, which has only a loss.
    asked: str
    reference: Reference
    reply_tokens: int
    rejected: Example | None = None  # Of a pair.


def read_questions(
    sources: Sequence[str],
    tokenizer: Tokenizer,
    encoding: Encoding,
    report: Reporter,
    limit: int | None = None,
    only: Container[int] | None = None,
) -> list[Question]:
    """With `only`, the caller has read the sources before, and has told what became of their rows."""
    renderer = Renderer(tokenizer)
    encoder = Encoder(renderer, encoding, report)
    rows = itertools.islice(encoder.rows(sources, only), limit)
    questions = [_question(found, examples, renderer, encoding) for found, examples in rows]
    if only is None:
        if refusal := encoder.tally.refusal():
            raise refusal.error()
        for notice in encoder.tally.summary().notices():
            report(notice)
    if not questions:
        raise UserError(f"Found nothing to score in {', '.join(sources)}. Give prompts with their replies.")
    return questions


def _question(found: Found, examples: list[Example], renderer: Renderer, encoding: Encoding) -> Question:
    conversation, messages = found.conversation, found.conversation.messages
    if conversation.is_text:
        reference = Reference("", found.as_written(), found.place)
        return Question(found.number, examples, None, messages[0].content, reference, 0)
    if encoding.rows == "prompts" and conversation.awaits_reply:
        reference = Reference("", found.as_written(), found.place)
        return Question(found.number, examples, examples[0].tokens.tolist(), _shown(messages), reference, 0)
    last = max(
        at
        for at, each in enumerate(messages)
        if each.role == "assistant" and each.trained and not each.is_blank
    )
    prompt = renderer.prompt(messages[:last], conversation.tools)
    written = renderer.examples(messages[: last + 1], conversation.tools)[-1].tokens[len(prompt) :]
    expected = messages[last].content
    if messages[last].calls:  # As the template writes them.
        expected = b"".join(map(renderer.tokenizer.token_bytes, written.tolist())).decode(errors="replace")
    reference = Reference(expected, found.as_written(), found.place)
    examples, rejected = (examples[:1], examples[1]) if encoding.rows == "pairs" else (examples, None)
    return Question(
        found.number, examples, prompt, _shown(messages[:last]), reference, len(written), rejected
    )


def _shown(prompt: Sequence[Message]) -> str:
    turns = [each for each in prompt if each.role != "system"]
    return turns[0].content if len(turns) == 1 else "\n".join(f"{e.role}: {e.content}" for e in turns)


def room_for_replies(questions: Sequence[Question]) -> int:
    """The default of --max-tokens: every expected reply fits, with half as much again."""
    longest = max(question.reply_tokens for question in questions)
    return max(longest + 1, min(LONGEST_DEFAULT_REPLY, longest * 3 // 2 + 16))
