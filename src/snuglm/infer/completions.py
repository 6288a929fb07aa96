"""The replies to many prompts, decoded together."""

import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from snuglm.config.sampling import Sampling
from snuglm.core.events import Notice, Progress, Reporter, silent
from snuglm.infer.generator import Generator
from snuglm.infer.loading import LoadedModel
from snuglm.infer.request import Request
from snuglm.infer.sampler import Sampler


@dataclass(frozen=True)
class Completion:
    tokens: list[int]  # Without the stop token.
    text: str
    stopped: bool  # Whether a stop token or a stop string ended it, and not a limit.
    draft_nats: float | None = None  # The loss of its draft, if it had one that fits the context.


def complete_all(
    loaded: LoadedModel,
    prompts: Sequence[list[int]],
    sampling: Sampling,
    stop_ids: Collection[int],
    report: Reporter = silent,
    task: str = "Generating",
    drafts: Sequence[Sequence[int]] = (),
) -> Iterator[Completion]:
    """In the input's order. A prompt that is too long for the context keeps its end.

    `drafts` has a `Request.draft` for each prompt, or none at all.
    """
    for request in finished_requests(loaded, prompts, sampling, stop_ids, report, task, drafts=drafts):
        nats = -sum(each.logprob for each in request.draft_scores) if request.draft else None
        yield Completion(request.reply, request.text, request.stopped, nats)


def finished_requests(
    loaded: LoadedModel,
    prompts: Sequence[Sequence[int]],
    sampling: Sampling,
    stop_ids: Collection[int],
    report: Reporter,
    task: str,
    first: int = 0,
    context: int | None = None,
    drafts: Sequence[Sequence[int]] = (),
) -> Iterator[Request]:
    """From the prompt numbered `first` on. Each has a seed of its own."""
    if first >= len(prompts):
        return
    stored, total = loaded.stored, len(prompts)
    sampling = sampling.with_defaults(stored.inherited.sampling)
    needed = max(map(len, prompts)) + sampling.max_tokens
    generator = Generator.of(loaded, min(context or stored.spec.context, needed), report, sequences=None)
    context = generator.context
    kept = context - min(sampling.max_tokens, context // 4)
    if long := sum(len(prompt) > context for prompt in prompts):
        text = f"{long:,} of {total:,} prompts exceed {context:,} tokens; the model sees their last {kept:,}."
        report(Notice(text, warning=True))

    def request(number: int) -> Request:
        prompt = prompts[number]
        seen = list(prompt if len(prompt) <= context else prompt[-kept:]) or [stored.tokenizer.start_id]
        draft = drafts[number] if drafts and len(prompt) + len(drafts[number]) <= context else ()
        return Request(seen, Sampler(sampling.numbered(number)), stop_ids, stored.tokenizer, draft=draft)

    started, tokens, done = time.perf_counter(), 0, first
    counted: dict[Request, int] = {}  # A draft gives several tokens in one pass.

    def after_pass(moved: list[Request]) -> None:
        nonlocal tokens, done
        for each in moved:
            tokens += each.tokens_generated - counted.pop(each, 0)
            if each.done:
                done += 1
            else:
                counted[each] = each.tokens_generated
        rate = tokens / (time.perf_counter() - started)
        report(Progress(task, done / total, f"{done:,} of {total:,}, {rate:,.0f} tokens a second"))

    yield from generator.in_order(map(request, range(first, total)), after_pass)
