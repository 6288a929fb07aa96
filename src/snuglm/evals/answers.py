"""Putting questions to a model: its greedy replies, and its loss on the expected ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from snuglm.config.sampling import Sampling
from snuglm.core.errors import SnugError
from snuglm.core.events import Progress, Reporter
from snuglm.data.batches import Example, common_to_all
from snuglm.data.chat.renderer import chat_tokenizer, stop_ids
from snuglm.engine.microbatch import FEWEST_SHARED, PassLimits
from snuglm.evals.questions import Question
from snuglm.evals.text import batch_tokens_for, each_loss
from snuglm.infer.completions import complete_all
from snuglm.infer.loading import LoadedModel
from snuglm.infer.request import Request
from snuglm.infer.sampler import Sampler

# Under so many nats a reply is likelier than all others together, with room for rounding.
# It is then the greedy one, and need not be decoded.
SURE = 0.5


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
    asked = {at: each.prompt for at, each in enumerate(questions) if each.prompt is not None}
    examples = [example for question in questions for example in question.examples if example.targets]
    pairs = [(each.examples[0], each.rejected) for each in questions if each.rejected]
    batches = [question.examples for question in questions]
    if asked:
        batches = _batches(loaded, [] if pairs else examples)
    nats: list[float] = []
    sure: set[int] = set()
    for batch in batches:
        report(Progress(f"{task}: loss", len(nats) / len(batches)))
        losses = each_loss(loaded, batch, max(len(example.tokens) for example in batch) - 1)
        sure.update(id(example) for example, loss in zip(batch, losses, strict=True) if loss < SURE)
        nats.append(sum(losses))
    pair_nats = _pair_losses(loaded, pairs, f"{task}: loss", report)
    nats += [chosen for chosen, _ in pair_nats]
    report(Progress(f"{task}: loss", 1))
    if not math.isfinite(sum(nats)):
        raise SnugError(f"The loss of {loaded.stored.name} is not finite. Try --dtype fp32, or a lower --lr.")
    replies: list[str | None] = [None] * len(questions)
    stopped = [False] * len(questions)
    if asked:
        nats = [sum(nats)]
        ends = {*loaded.stored.stop_ids, *stop_ids(chat_tokenizer(loaded.stored.tokenizer))}
        greedy = Sampling(temperature=0, max_tokens=max_tokens, repetition_penalty=1.0)
        for at, prompt in list(asked.items()):
            if id(last := questions[at].examples[-1]) in sure:
                request = _replayed(last, Request(prompt, Sampler(greedy), ends, loaded.stored.tokenizer))
                if request.done:
                    replies[at], stopped[at] = request.text, request.stopped
                    del asked[at]
        completions = complete_all(loaded, list(asked.values()), greedy, ends, report, f"{task}: replies")
        for at, completion in zip(asked, completions, strict=True):
            replies[at], stopped[at] = completion.text, completion.stopped
    return Answers(nats, sum(example.targets for example in examples), replies, stopped, pair_nats)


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
