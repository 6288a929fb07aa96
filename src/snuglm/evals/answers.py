"""Putting questions to a model: its greedy replies, and its loss on the expected ones."""

import itertools
import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from snuglm.config.sampling import Sampling
from snuglm.core.errors import SnugError
from snuglm.core.events import Progress, Reporter, silent
from snuglm.data.batches import Example, common_to_all
from snuglm.data.chat.renderer import chat_tokenizer, stop_ids
from snuglm.engine.microbatch import FEWEST_SHARED, PassLimits
from snuglm.evals.questions import Question
from snuglm.evals.text import batch_tokens_for, each_loss
from snuglm.infer.completions import Completion, complete_all
from snuglm.infer.loading import LoadedModel
from snuglm.infer.request import Request
from snuglm.infer.sampler import Sampler
from snuglm.runtime.host import release_freed_memory

# Under so many nats a reply is likelier than all others together, with room for rounding.
# It is then the greedy one, and need not be decoded.
SURE = 0.5
# A pass of decoding scores few tokens, so longer replies are scored in batches of their own.
LONGEST_DRAFT = 32


@dataclass(frozen=True)
class Answers:
    """What does not depend on a metric. Plain text has no replies, and a loss for each passage."""

    nats: list[float]  # Of each passage, or of all conversations together.
    targets: int
    replies: list[str | None]
    stopped: list[bool]
    pair_nats: list[tuple[float, float]] = field(default_factory=list)  # Of each chosen and rejected reply.

    @property
    def loss(self) -> float:
        return sum(self.nats) / max(1, self.targets)


def answer(
    loaded: LoadedModel, questions: Sequence[Question], max_tokens: int, task: str, report: Reporter
) -> Answers:
    targets, scoring = sum(example.targets for example in _examples(questions)), f"{task}: loss"
    if all(question.prompt is None for question in questions):
        losses = _losses(loaded, [question.examples for question in questions], scoring, report)
        return Answers([*map(sum, losses)], targets, [None] * len(questions), [False] * len(questions))
    pairs = [(each.examples[0], each.rejected) for each in questions if each.rejected]
    drafts = [[] if pairs else _draft(loaded, question) for question in questions]
    others = [question for question, draft in zip(questions, drafts, strict=True) if not (draft or pairs)]
    batches = _batches(loaded, _examples(others))
    losses = _losses(loaded, batches, scoring, report)
    pair_nats = _pair_losses(loaded, pairs, scoring, report)
    scored = zip(itertools.chain(*batches), itertools.chain(*losses), strict=True)
    sure = {id(example) for example, loss in scored if loss < SURE}
    found = _completions(loaded, questions, drafts, sure, max_tokens, f"{task}: replies", report)
    drafted = {at: each.draft_nats for at, each in found.items() if each.draft_nats is not None}
    too_long = [each for at, each in enumerate(questions) if drafts[at] and at not in drafted]
    losses += _losses(loaded, _batches(loaded, _examples(too_long)), scoring, silent)
    nats = sum([*map(sum, losses), *(chosen for chosen, _ in pair_nats), *drafted.values()])
    replies = [found[at].text if at in found else None for at in range(len(questions))]
    stopped = [at in found and found[at].stopped for at in range(len(questions))]
    return Answers([nats], targets, replies, stopped, pair_nats)


def _completions(
    loaded: LoadedModel,
    questions: Sequence[Question],
    drafts: Sequence[Sequence[int]],
    sure: Container[int],
    max_tokens: int,
    task: str,
    report: Reporter,
) -> dict[int, Completion]:
    """By the place of each question that has a prompt. `sure` has the `id` of examples under `SURE`."""
    ends = {*loaded.stored.stop_ids, *stop_ids(chat_tokenizer(loaded.stored.tokenizer))}
    greedy = Sampling(temperature=0, max_tokens=max_tokens, repetition_penalty=1.0)
    asked = {at: each.prompt for at, each in enumerate(questions) if each.prompt is not None}
    found = {}
    for at, prompt in list(asked.items()):
        if id(last := questions[at].examples[-1]) in sure:
            request = _replayed(last, Request(prompt, Sampler(greedy), ends, loaded.stored.tokenizer))
            if request.done:
                found[at] = Completion(request.reply, request.text, request.stopped)
                del asked[at]
    release_freed_memory()  # The cache has pages of its own, and would come on top.
    decoded = complete_all(
        loaded, [*asked.values()], greedy, ends, report, task, [drafts[at] for at in asked]
    )
    for at, completion in zip(asked, decoded, strict=True):
        _require_finite(loaded, completion.draft_nats or 0.0)
        found[at] = completion
    return found


def _examples(questions: Sequence[Question]) -> list[Example]:
    return [example for question in questions for example in question.examples if example.targets]


def _draft(loaded: LoadedModel, question: Question) -> list[int]:
    """The expected reply, if scoring it while the prompt is read for decoding is all that the loss needs.

    That spares a CPU reading the prompt twice. A GPU is quicker with whole batches than with such pieces, and
    so is a model with transformers' cache, which reads each alone.
    """
    example, prompt = question.examples[0], question.prompt or []
    foreign = loaded.network.spec.foreign
    if not loaded.hardware.is_cpu or (foreign and not foreign.row_caches) or len(question.examples) > 1:
        return []
    if example.trained is None or example.targets > LONGEST_DRAFT or not prompt:
        return []
    reply = slice(len(prompt), len(prompt) + example.targets)
    follows = (
        example.tokens[: len(prompt)].tolist() == prompt and example.trained[reply].sum() == example.targets
    )
    return example.tokens[reply].tolist() if follows else []


def _losses(
    loaded: LoadedModel, batches: Sequence[list[Example]], task: str, report: Reporter
) -> list[list[float]]:
    losses: list[list[float]] = []
    for batch in batches:
        report(Progress(task, len(losses) / len(batches)))
        losses.append(each_loss(loaded, batch, max(len(example.tokens) for example in batch) - 1))
    if batches:
        report(Progress(task, 1))
    _require_finite(loaded, sum(map(sum, losses)))
    return losses


def _require_finite(loaded: LoadedModel, nats: float) -> None:
    if not math.isfinite(nats):
        raise SnugError(f"The loss of {loaded.stored.name} is not finite. Try --dtype fp32, or a lower --lr.")


def _replayed(example: Example, request: Request) -> Request:
    """With the example's reply as its own, as far as that follows the same prompt and counts in the loss."""
    start = len(request.prompt)
    if example.trained is not None and example.tokens[:start].tolist() == request.prompt:
        for token, is_target in zip(example.tokens[start:].tolist(), example.trained[start:], strict=True):
            if request.done or not is_target:
                break
            request.take(token, len(example.tokens))
    return request


def _pair_losses(
    loaded: LoadedModel, pairs: Sequence[tuple[Example, Example]], task: str, report: Reporter
) -> list[tuple[float, float]]:
    longest = max((len(side.tokens) for pair in pairs for side in pair), default=1)
    at_once, nats = max(1, batch_tokens_for(loaded, longest) // longest), list[float]()
    examples = [side for pair in pairs for side in pair]
    for start in range(0, len(examples), at_once):
        report(Progress(task, start / len(examples)))
        nats += each_loss(loaded, examples[start : start + at_once], longest)
    if pairs:
        report(Progress(task, 1))
    _require_finite(loaded, sum(nats[::2]))
    return list(zip(nats[::2], nats[1::2], strict=True))


def _batches(loaded: LoadedModel, examples: Sequence[Example]) -> list[list[Example]]:
    room = batch_tokens_for(loaded, max(len(example.tokens) for example in examples) if examples else 1)
    # A beginning that all share is computed once in a batch, and takes little of the room after that.
    cost, common = PassLimits.of(loaded.network, 1, room).shared_cost, common_to_all(examples)
    spared = 0 if cost is None or common < FEWEST_SHARED else common * (1 - cost)
    batches: list[list[Example]] = []
    for example in sorted(examples, key=lambda example: len(example.tokens)):
        if not batches or (len(batches[-1]) + 1) * (len(example.tokens) - spared) > room:
            batches.append([])
        batches[-1].append(example)
    return batches
