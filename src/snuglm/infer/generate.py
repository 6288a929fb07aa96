"""Continuing a prompt."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from snuglm.config.model_jobs import GenerateJob
from snuglm.config.sampling import Sampling
from snuglm.core.errors import UserError
from snuglm.core.events import Notice, Reporter, Text, silent
from snuglm.data.chat.renderer import leading_ids
from snuglm.data.tokenizer.tokenizer import Tokenizer
from snuglm.infer.generator import Generator
from snuglm.infer.loading import LoadedModel, load_stored
from snuglm.infer.request import Request
from snuglm.infer.sampler import Sampler
from snuglm.weights.locate import open_model


@dataclass(frozen=True)
class Generated:
    text: str  # Without the prompt.
    tokens: int
    tokens_per_second: float  # Reading the prompt included, loading not.
    stopped: bool  # Whether the model ended the text itself, or a stop string did.

    @classmethod
    def of(cls, request: Request, text: str, started: float) -> "Generated":
        tokens = request.tokens_generated
        return cls(text, tokens, tokens / (time.perf_counter() - started), request.stopped)


def checked_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"The text is not valid UTF-8 at character {error.start + 1}. Convert it.") from None
    return text


def prompt_ids(prompt: str, tokenizer: Tokenizer) -> list[int]:
    """The ids that transformers would give; for no text at all, the start of a document."""
    return leading_ids(tokenizer) + tokenizer.encode(checked_text(prompt)) or [tokenizer.start_id]


def continuation(
    loaded: LoadedModel, prompt: str, sampling: Sampling, report: Reporter
) -> tuple[Request, Iterator[str]]:
    stored = loaded.stored
    tokens = prompt_ids(prompt, stored.tokenizer)
    generator = Generator.of(loaded, min(stored.spec.context, len(tokens) + sampling.max_tokens), report)
    context = generator.context
    if len(tokens) > context:
        report(Notice(f"The prompt has {len(tokens):,} tokens; the model sees its last {context:,}.", True))

    def slide(seen: list[int], reply: list[int]) -> list[int]:
        # Sliding means reading the window again, so it moves by half at a time.
        return seen[-max(1, context // 2) :]

    sampler = Sampler(sampling.with_defaults(stored.inherited.sampling))
    request = Request(tokens[-context:], sampler, stored.stop_ids, stored.tokenizer, slide)
    return request, generator.stream(request)


def generate(job: GenerateJob, report: Reporter = silent) -> Generated:
    loaded = load_stored(open_model(job.model, report), job.loading, report)
    tokenizer = loaded.stored.tokenizer
    # The tokenizer builds its tables at their first use, which is part of loading.
    tokenizer.token_bytes(prompt_ids("a", tokenizer)[0])
    started, text = time.perf_counter(), ""
    request, pieces = continuation(loaded, job.prompt, job.sampling, report)
    for piece in pieces:
        text += piece
        report(Text(piece))
    return Generated.of(request, text, started)
