"""Continuing a prompt."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from snuglm.config.errors import UserError
from snuglm.config.events import Notice, Report, Text, silent
from snuglm.config.model_jobs import GenerateJob
from snuglm.config.sampling import Sampling
from snuglm.data.chat import leading_ids
from snuglm.data.tokenizer import Tokenizer
from snuglm.infer.decoder import Decoder, whole_characters
from snuglm.infer.loaded import Loaded, load_stored
from snuglm.infer.locate import open_model
from snuglm.infer.room import decoding_context
from snuglm.infer.sampler import Sampler


@dataclass(frozen=True)
class Generated:
    text: str  # Without the prompt.
    tokens: int
    tokens_per_second: float  # Reading the prompt included, loading not.
    stopped: bool  # Whether the model ended the text itself.


def checked_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"The text is not valid UTF-8 at character {error.start + 1}. Convert it.") from None
    return text


def prompt_ids(prompt: str, tokenizer: Tokenizer) -> list[int]:
    """The ids that transformers would give; for no text at all, the start of a document."""
    return leading_ids(tokenizer) + tokenizer.encode(checked_text(prompt)) or [tokenizer.start_id]


def remembered(loaded: Loaded, wanted: int, report: Report) -> int:
    """The tokens to keep in the KV cache."""
    context = decoding_context(loaded, wanted)
    if context < wanted:
        text = f"{wanted:,} tokens do not fit in memory, so the model remembers at most {context:,}."
        report(Notice(text, warning=True))
    return context


def continuation(loaded: Loaded, prompt: str, sampling: Sampling, report: Report = silent) -> Iterator[int]:
    """The new tokens, up to a stop token, which is the last one given."""
    stored = loaded.stored
    tokens = prompt_ids(prompt, stored.tokenizer)
    context = remembered(loaded, min(stored.spec.context, len(tokens) + sampling.max_tokens), report)
    if len(tokens) > context:
        report(Notice(f"The prompt has {len(tokens):,} tokens; the model sees its last {context:,}.", True))
        tokens = tokens[-context:]
    decoder = Decoder(loaded, context)
    sample = Sampler(sampling)
    for _ in range(sampling.max_tokens):
        if len(tokens) > context:
            # Sliding means reading the window again, so it moves by half at a time.
            tokens = tokens[-max(1, context // 2) :]
        tokens.append(sample(decoder.logits_after(tokens)))
        yield tokens[-1]
        if tokens[-1] in stored.stop_ids:
            return


def generate(job: GenerateJob, report: Report = silent) -> Generated:
    loaded = load_stored(open_model(job.model, report), job.loading, report)
    stored, tokens, pieces = loaded.stored, [], []

    def spoken() -> Iterator[int]:
        for token in continuation(loaded, job.prompt, job.sampling, report):
            tokens.append(token)
            if token not in stored.stop_ids:
                yield token

    # The tokenizer builds its tables at their first use, which is part of loading.
    stored.tokenizer.token_bytes(prompt_ids("a", stored.tokenizer)[0])
    started = time.perf_counter()
    for piece in whole_characters(spoken(), stored.tokenizer):
        pieces.append(piece)
        report(Text(piece))
    speed = len(tokens) / (time.perf_counter() - started)
    return Generated("".join(pieces), len(tokens), speed, tokens[-1] in stored.stop_ids)
