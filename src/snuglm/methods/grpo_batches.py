"""GRPO's batches: the replies that the model draws, and their rewards."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from snuglm.config.feedback import GROUP_SIZE
from snuglm.config.recipe import Recipe
from snuglm.core.errors import SnugError, UserError
from snuglm.core.events import Notice
from snuglm.core.seeds import derive
from snuglm.data.batches import BatchSource, Example, heavy_and_usual, visited
from snuglm.data.chat.renderer import stop_ids
from snuglm.evals.metrics import MetricFailed
from snuglm.evals.questions import Question
from snuglm.methods.grpo_loss import Rollout, advantages
from snuglm.runtime import policy

if TYPE_CHECKING:
    from snuglm.engine.engine import Engine
    from snuglm.methods.grpo import Grpo

# A reward is said to give no signal after so many batches without any.
BATCHES_TRIED = 3
SHOWN_CHARACTERS = 300


@dataclass(frozen=True)
class Reply:
    tokens: list[int]  # With the one that ended it.
    text: str
    stopped: bool
    scores: list[float]


def heaviest_batches(questions: Sequence[Question], recipe: Recipe, steps: int) -> Iterator[list[Example]]:
    """Of a run's prompts, with made-up replies that all differ and take all their room."""
    prompts, size = [each.prompt or [] for each in questions], recipe.group_size or GROUP_SIZE

    def example(prompt: list[int], token: int) -> Example:
        tokens = np.array([*prompt, *[token] * (recipe.max_tokens or 1)][: recipe.context])
        return Example(tokens, np.arange(len(tokens)) >= len(prompt))

    for chosen in heavy_and_usual(
        np.array([*map(len, prompts)]), recipe.batch_size // size, steps, recipe.seed
    ):
        yield [example(prompts[at], token) for token, at in enumerate(np.repeat(chosen, size))]


class Rollouts(BatchSource):
    """A batch follows from the seed, the step and the weights, so nothing of it needs saving."""

    prefetch = False

    def __init__(self, method: "Grpo", recipe: Recipe, engine: "Engine") -> None:
        data, base = method.data(recipe.context), method.record.base
        self.method, self.recipe, self.engine, self.fingerprint = method, recipe, engine, data.fingerprint
        self.questions, self.tokenizer = method.trained_questions[data.fingerprint], method.tokenizer()
        self.stop_ids = {*stop_ids(self.tokenizer), *(base.stop_ids if base else ())}
        self.size, self._figures = recipe.group_size or GROUP_SIZE, dict[str, Any]()

    def validation(self, tokens: int) -> list[Example]:
        return []

    def figures(self) -> dict[str, Any]:
        return self._figures

    def batch(self, step: int, pieces: int = 1) -> list[Example]:
        asked, replies, rewards = self._draw(step)
        if step == 1:
            self._tell_of_the_signal(replies, rewards)
        self._figures = self._measure(asked, replies, rewards)
        rollouts = []
        for question, reply, advantage in zip(asked, replies, advantages(rewards).flat, strict=True):
            tokens = np.array([*(question.prompt or ()), *reply.tokens], np.int32)
            trained = np.arange(len(tokens)) >= len(tokens) - len(reply.tokens)
            rollout = Rollout(tokens, trained, float(advantage))
            masked = self.method.setting("mask_truncated") and not reply.stopped
            rollouts.append(rollout.without_targets() if masked else rollout)
        if not self.method.setting("beta"):
            return list(rollouts)
        with self.engine.model.without_adapter():
            references = self.engine.log_probs(rollouts, self.method.setting("temperature"))
        return [replace(each, reference=found) for each, found in zip(rollouts, references, strict=True)]

    def _draw(self, step: int) -> tuple[list[Question], list[Reply], np.ndarray]:
        """Each process draws and scores a part. All get the whole, or the same error."""
        recipe, group = self.recipe, self.engine.group
        chosen = visited(step, recipe.batch_size // self.size, len(self.questions), recipe.seed)
        asked = [self.questions[at] for at in chosen for _ in range(self.size)]
        own = range(group.rank * len(asked) // group.size, (group.rank + 1) * len(asked) // group.size)
        try:
            found: dict[str, Any] = {"replies": [vars(each) for each in self._replies(asked, own, step)]}
        except SnugError as error:
            found = {"error": str(error), "reward": error.name if isinstance(error, MetricFailed) else None}
        parts = group.gather(found)
        for failure in (part for part in parts if "error" in part):
            if not failure["reward"]:
                raise SnugError(failure["error"])
            if group.leads:
                self.method.expect_mending(failure["reward"])
            raise UserError(failure["error"])
        replies = [Reply(**each) for part in parts for each in part["replies"]]
        totals = [self.method.rewards.total(reply.scores) for reply in replies]
        return asked, replies, np.reshape(totals, (-1, self.size))

    def _replies(self, asked: Sequence[Question], own: range, step: int) -> list[Reply]:
        from snuglm.infer.rollouts import roll_out

        engine, recipe = self.engine, self.recipe
        prompts = [(asked[at].prompt or [], derive(recipe.seed, "rollout", step, at)) for at in own]
        at_once = policy.rollouts_at_once(engine.hardware, recipe, engine.execution)
        limits = recipe.max_tokens or 1, engine.recipe.context, at_once, self.method.setting("temperature")
        requests = roll_out(engine.model, engine.device, self.tokenizer, prompts, self.stop_ids, *limits)
        return [
            Reply(
                each.reply + ([] if each.stop_token is None else [each.stop_token]),
                each.text,
                each.stopped,
                self.method.rewards.scores(each.text, asked[at].reference),
            )
            for at, each in zip(own, requests, strict=True)
        ]

    def _useful(self, replies: list[Reply], rewards: np.ndarray) -> np.ndarray:
        """For each group, whether any reply of it is learned from."""
        counted = [reply.stopped or not self.method.setting("mask_truncated") for reply in replies]
        return (advantages(rewards) * np.reshape(counted, rewards.shape)).any(1)

    def _measure(self, asked: list[Question], replies: list[Reply], rewards: np.ndarray) -> dict[str, Any]:
        parts = self.method.rewards.parts
        each = np.mean([reply.scores for reply in replies], axis=0).tolist() if len(parts) > 1 else []
        return {
            "reward": float(rewards.mean()),
            **{f"reward/{part.name}": mean for part, mean in zip(parts, each, strict=False)},
            "reply_tokens": statistics.fmean(len(reply.tokens) for reply in replies),
            "truncated": statistics.fmean(not reply.stopped for reply in replies),
            "useful_groups": float(self._useful(replies, rewards).mean()),
            "rollout": {
                "asked": asked[0].asked[-SHOWN_CHARACTERS:],
                "reply": replies[0].text[:SHOWN_CHARACTERS],
                "reward": float(rewards[0, 0]),
            },
        }

    def _tell_of_the_signal(self, replies: list[Reply], rewards: np.ndarray) -> None:
        for step in range(2, 1 + BATCHES_TRIED):
            if not self._useful(replies, rewards).any():
                _, more, totals = self._draw(step)
                replies, rewards = replies + more, np.concatenate((rewards, totals))
        useful, cut = int(self._useful(replies, rewards).sum()), sum(not each.stopped for each in replies)
        tried = f"Tried the reward on {len(replies)} replies to {len(rewards)} prompts"
        if useful:
            text = (
                f"{tried}: it is {rewards.mean():.3g} on average, and differs within {useful} of the groups."
            )
        else:
            same = (
                f"each got {rewards[0, 0]:g}"
                if not np.ptp(rewards)
                else "no reply that counts stood out from its group"
            )
            text = (
                f"{tried}, and there is no signal to learn from: {same}. One was {replies[0].text[:80]!r}. "
                "Reward a partly right reply too, raise --group-size, or first tune on a few examples."
            )
        self.method.report(Notice(text, warning=not useful))
        if 2 * cut > len(replies):
            fate = "not learned from" if self.method.setting("mask_truncated") else "scored as they stand"
            text = f"{cut} of them were cut by --max-tokens or --context, and are {fate}."
            self.method.report(Notice(text, warning=True))
