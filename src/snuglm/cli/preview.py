"""snug sft --preview"""

import codecs
import itertools
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rich.text import Text

from snuglm.cli.console import out, show_table
from snuglm.config.events import Report
from snuglm.config.jobs import SftJob

if TYPE_CHECKING:
    from snuglm.data.batches import Example
    from snuglm.data.tokenizer import Tokenizer

SHOWN = 3
# Control characters in a data set must not reach the terminal.
VISIBLE = {code: f"\\x{code:02x}" for code in [*range(32), *range(127, 160)] if chr(code) not in "\n\t"}


@dataclass(frozen=True)
class Span:
    text: str
    trained: bool


@dataclass(frozen=True)
class Preview:
    examples: int
    target_tokens: int
    dropped: int
    truncated: int
    fingerprint: str
    held_out: int
    context: int
    longest: int
    mean_length: float
    samples: list[list[Span]]


def preview(job: SftJob, report: Report) -> Preview:
    from snuglm.data.chat_batches import default_context, load_chat_data
    from snuglm.infer.locate import open_model

    stored = open_model(job.init, report)
    context = job.context or default_context(stored.spec)
    data = load_chat_data(job.data, job.val, job.reading, stored.tokenizer, context, report)
    return Preview(
        examples=data.examples,
        target_tokens=data.target_tokens,
        dropped=data.dropped,
        truncated=data.truncated,
        fingerprint=data.fingerprint,
        held_out=len(data.val) if job.val else data.examples - len(data.train),
        context=context,
        longest=data.longest,
        mean_length=data.mean_length,
        samples=[_spans(example, stored.tokenizer) for example in data.train[:SHOWN]],
    )


def _spans(example: "Example", tokenizer: "Tokenizer") -> list[Span]:
    assert example.trained is not None
    spelled = {token: text.encode() for text, token in tokenizer.special_ids.items()}
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    pairs = zip(example.tokens.tolist(), example.trained.tolist(), strict=True)
    return [
        Span(
            decoder.decode(b"".join(spelled.get(token) or tokenizer.token_bytes(token) for token, _ in run)),
            trained,
        )
        for trained, run in itertools.groupby(pairs, key=lambda pair: pair[1])
    ]


def show(result: Preview) -> None:
    console = out()
    coloured = console.is_terminal and console.color_system is not None and not console.no_color
    for spans in result.samples:
        text = Text()
        for span in spans:
            shown = span.text.translate(VISIBLE)
            if span.trained:
                text.append(shown if coloured else f"[[{shown}]]", style="bold green")
            else:
                text.append(shown, style="dim")
        console.print(text, end="\n\n", soft_wrap=True)
    rows = [
        (
            "Trained",
            f"{result.target_tokens:,} tokens, shown {'in green' if coloured else 'in [[brackets]]'}",
        ),
        ("Conversations", f"{result.examples:,}"),
        ("Held out", f"{result.held_out:,} for validation"),
        ("Length", f"{result.mean_length:,.0f} tokens on average, {result.longest:,} at most"),
        ("Dropped", f"{result.dropped:,}"),
        ("Truncated", f"{result.truncated:,}, at a context of {result.context:,}"),
        ("Fingerprint", result.fingerprint[:16]),
    ]
    show_table((), rows)
