"""Group relative policy optimization (Shao et al. 2024): replies that beat their group are made likelier."""

import hashlib
import json
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from snuglm.config.feedback import GROUP_SIZE
from snuglm.config.recipe import Recipe
from snuglm.config.spec import ModelSpec
from snuglm.core.errors import UserError
from snuglm.core.events import Notice, silent
from snuglm.data.batches import BatchSource, Example
from snuglm.data.chat.batches import ChatData
from snuglm.data.chat.encoding import Encoding, Rows
from snuglm.data.tokenizer.tokenizer import Tokenizer
from snuglm.engine.objectives import Objective
from snuglm.evals.metrics import BUILT_IN, Metric, metrics_named
from snuglm.evals.questions import Question, read_questions, room_for_replies
from snuglm.evals.rewards import Rewards
from snuglm.methods.grpo_batches import Rollouts, heaviest_batches
from snuglm.methods.grpo_loss import GrpoLoss
from snuglm.methods.sft import LARGEST_SAMPLED, Sizes
from snuglm.methods.tune import Judged, TuneSft
from snuglm.plan import tune_defaults
from snuglm.runtime.hardware import Hardware
from snuglm.store.metrics import read_metrics
from snuglm.store.record import Position, RunRecord
from snuglm.training.method import changed_flags

if TYPE_CHECKING:
    from snuglm.engine.engine import Engine
    from snuglm.evals.scores import Scored
    from snuglm.plan.memory import Load

# The temperature where a right answer must be hit. Any other reward gains more from varied replies.
COOLER = 0.7
FEWER_ENDED = 0.15
# Before the checksum of a reward's file, once it has failed and is expected to be mended.
FAILED = "failed:"


class Grpo(TuneSft):
    name, command, title = "tune-grpo", "tune --method grpo", "Tuning on rewards"
    trains_on_its_rows = False
    unit, validates = "replies", False
    can_shard = False  # Each process decodes for as long as its own replies go on.
    feedback_defaults = (
        *(("beta", 0.0), ("temperature", 1.0), ("mask_truncated", False)),
        *(("reward", None), ("reward_weights", None), ("group_size", None), ("reward_changed", None)),
    )

    @cached_property
    def rewards(self) -> Rewards:
        """Only the command names code to run. A run's record, which may come from a hub, never does."""
        feedback = self.job.feedback
        weights = feedback.reward_weights
        if not weights and (begun := self.begun()):
            weights = begun.learning_flags.get("reward_weights", ())
        return Rewards.named(feedback.reward, weights if len(weights) == len(feedback.reward) else ())

    @cached_property
    def trained_questions(self) -> dict[str, list[Question]]:
        """By the fingerprint of their data."""
        return {}

    def check(self) -> None:
        super().check()
        job = self.job
        if not job.feedback.reward:
            raise UserError("grpo learns from a reward. Add --reward, with a metric or FILE.py:NAME.")
        if not any(self.rewards.weights):
            raise UserError("Every reward has a weight of 0. Give one of them another.")
        if job.full and job.feedback.beta:
            raise UserError("--beta compares with the adapter turned off, and --full has none. Drop one.")
        begun = self.begun()
        size = job.feedback.group_size or (begun and begun.recipe.group_size) or GROUP_SIZE
        if (job.recipe.batch_size or 0) % size:
            raise UserError(
                f"--batch-size counts replies, which come in groups of {size}. "
                "Give a multiple of that, or another --group-size."
            )

    def _context(self, spec: ModelSpec) -> int:
        return self.job.context or min(
            spec.context, super()._context(spec) + (self.job.scoring.max_tokens or 0)
        )

    def _encoding(self, context: int, spec: ModelSpec) -> Encoding:
        compares = any(
            name.lower() in BUILT_IN for name in (*self.job.feedback.reward, *self.job.scoring.metric)
        )
        rows: Rows = "conversations" if compares else "prompts"
        return replace(super()._encoding(context, spec), rows=rows, uses_every_column=True)

    def _read(self, encoding: Encoding, tokenizer: Tokenizer) -> ChatData:
        """A reward may read any column, so all of them are part of the experiment."""
        try:
            data = super()._read(encoding, tokenizer)
        except UserError as error:
            if encoding.rows == "prompts" or not self._has_prompts(encoding, tokenizer):
                raise
            raise UserError(
                f"A built-in metric compares with the right answer, and {', '.join(self.job.data)} has only "
                "prompts. Name the answer's column with --reply-field, or give a FILE.py:NAME."
            ) from error
        numbers = set(data.train.column("row").tolist())
        questions = read_questions(self.job.data, tokenizer, encoding, silent, only=numbers)
        questions = [each for each in questions if each.prompt and len(each.prompt) < encoding.context]
        if not questions:
            raise UserError(
                f"Found no prompt in {', '.join(self.job.data)}. Name its column with --prompt-field."
            )
        digest = hashlib.sha256(data.fingerprint.encode())
        for question in questions:
            digest.update(json.dumps(question.reference.row, sort_keys=True, default=str).encode())
        self.trained_questions[digest.hexdigest()] = questions
        return replace(data, fingerprint=digest.hexdigest())

    def _has_prompts(self, encoding: Encoding, tokenizer: Tokenizer) -> bool:
        try:
            found = read_questions(
                self.job.data, tokenizer, replace(encoding, rows="prompts"), silent, limit=20
            )
        except UserError:
            return False
        return not any(each.reply_tokens for each in found)

    def sizes(self, data: ChatData, spec: ModelSpec) -> Sizes:
        """An example is one reply, at its longest."""
        questions, begun = self.trained_questions[data.fingerprint], self.begun()
        size = self.job.feedback.group_size or GROUP_SIZE
        limit = self.job.scoring.max_tokens or max(
            tune_defaults.reply_tokens(spec), room_for_replies(questions)
        )
        if begun:
            size, limit = begun.recipe.group_size or size, begun.recipe.max_tokens or limit
        prompts = [len(each.prompt or ()) for each in questions]
        longest = min(max(prompts) + limit, begun.recipe.context if begun else self._context(spec))
        mean = statistics.fmean(prompts) / (1 if self.shared_cost(spec) is None else size) + limit
        return Sizes(
            len(questions) * size, longest, min(mean, longest), {"group_size": size, "max_tokens": limit}
        )

    def defaults(self, sizes: Sizes, batch_size: int | None, spec: ModelSpec) -> tune_defaults.Defaults:
        return tune_defaults.for_rewards(sizes.examples, batch_size, sizes.recipe["group_size"], spec)

    def describe_batch(self, recipe: Recipe) -> str:
        prompts = recipe.batch_size // (recipe.group_size or 1)
        return f"{prompts} prompts x {recipe.group_size} replies of up to {recipe.max_tokens} tokens"

    def objective(self) -> Objective:
        return GrpoLoss(self.setting("beta"), self.setting("temperature"))

    def batches(self, recipe: Recipe, engine: "Engine") -> BatchSource:
        return Rollouts(self, recipe, engine)

    def peak_batches(self, record: RunRecord) -> Iterator[list[Example]]:
        recipe = record.recipe
        if recipe.batch_size <= LARGEST_SAMPLED:
            questions = self.trained_questions[self.data(recipe.context).fingerprint]
            yield from heaviest_batches(questions, recipe, record.most_steps)

    def peak_loads(self, record: RunRecord, hardware: Hardware) -> "list[Load]":
        """Where the longest replies take several passes, shorter ones may fill a pass further."""
        found = super().peak_loads(record, hardware)
        return found if all(load.passes == 1 for load in found) else []

    def usual_share(self, context: int, spec: ModelSpec) -> float:
        """Any reply may take all its tokens, and the micro-batch also says how many are drawn at once."""
        return 1.0

    def recorded_values(self) -> dict[str, Any]:
        parts = self.rewards.parts
        return super().recorded_values() | {
            "temperature": self.job.feedback.temperature or (COOLER if self.has_one_right_reply() else 1.0),
            "reward": [part.name for part in parts],
            "reward_weights": list(self.rewards.weights),
            "reward_files": {part.name: part.checksum for part in parts},
        }

    def asked_values(self) -> dict[str, Any]:
        asked = super().asked_values() | {"reward": [part.name for part in self.rewards.parts]}
        return asked | (
            {"reward_weights": list(weights)} if (weights := self.job.feedback.reward_weights) else {}
        )

    def own_differences(self, record: RunRecord) -> list[str]:
        given = {"group_size": self.job.feedback.group_size, "max_tokens": self.job.scoring.max_tokens}
        asked = {name: value for name, value in given.items() if value}
        if record.learning_flags.get("reward") != self.asked_values()["reward"]:
            return []  # That is told already, and another reward may read the rows in another way.
        return changed_flags(vars(record.recipe), asked) or super().own_differences(record)

    def amended(self, record: RunRecord, position: Position) -> RunRecord:
        was, now = record.learning_flags["reward_files"], self.recorded_values()["reward_files"]
        changed = [name for name in now if was[name].removeprefix(FAILED) != now[name]]
        # Rewards may share a file, so mending one changes them all.
        mended = {value.removeprefix(FAILED) for value in was.values() if value.startswith(FAILED)}
        unexpected = [name for name in changed if was[name].removeprefix(FAILED) not in mended]
        if unexpected and not (self.job.feedback.reward_changed or position.done):
            raise UserError(
                f"The file of the reward {unexpected[0]} has changed since {self.run.folder} was saved, at "
                f"step {position.step:,}. Put it back as it was."
            ).advising("go on with it as it is now", reward_changed=True)
        reasons = record.reasons
        if changed:
            note = f"{', '.join(changed)} changed after step {position.step:,}"
            self.report(Notice(f"The reward {note}, and is used as it is now.", warning=True))
            reasons = reasons | {"reward": "; ".join(filter(None, (reasons.get("reward"), note)))}
        return replace(record, learning_flags=record.learning_flags | {"reward_files": now}, reasons=reasons)

    def expect_mending(self, name: str) -> None:
        """In place, since the loop writes the same record with its next checkpoint."""
        files = self.record.learning_flags["reward_files"]
        files[name] = FAILED + files[name].removeprefix(FAILED)
        self.run.write_record(self.record)

    def metrics(self) -> list[Metric]:
        found = [*metrics_named(self.job.scoring.metric), *self.rewards.metrics()]
        return list({metric.name: metric for metric in found}.values())

    def max_tokens(self, record: RunRecord) -> int:
        return record.recipe.max_tokens or 1

    def has_one_right_reply(self) -> bool:
        return all(part.built_in and part.name != "overlap" for part in self.rewards.parts)

    def judge(self, record: RunRecord, before: "Scored", after: "Scored", groups: Sequence[int]) -> Judged:
        judged, rows, recipe = (
            super().judge(record, before, after, groups),
            read_metrics(self.run.metrics),
            record.recipe,
        )
        size = recipe.group_size or GROUP_SIZE

        def count(of: Callable[[dict[str, Any]], float], each: int) -> int:
            return round(each * sum(map(of, rows)))

        judged.rollouts = {
            "replies": len(rows) * recipe.batch_size,
            "truncated": count(lambda row: row.get("truncated", 0), recipe.batch_size),
            "groups": len(rows) * recipe.batch_size // size,
            "equal_groups": count(lambda row: 1 - row.get("useful_groups", 0), recipe.batch_size // size),
        }
        if judged.rollouts["equal_groups"] == judged.rollouts["groups"]:
            judged.warnings.append("There was no signal to learn from: no reply stood out from its group.")
        ended = [each.summary.stopped or 0 for each in (before, after)]
        if ended[1] < ended[0] - FEWER_ENDED:
            judged.warnings.append(
                f"Fewer replies end within {recipe.max_tokens} tokens than before. A reward that "
                "counts a cut reply does not teach the model to stop."
            )
            judged.remedies.append(
                (
                    "To learn only from replies that end",
                    {"mask_truncated": True, "max_tokens": 2 * self.max_tokens(record)},
                )
            )
        if judged.verdict.word == "better" or judged.verdict.too_few:
            return judged
        if judged.rollouts["equal_groups"] > 0.8 * judged.rollouts["groups"]:
            larger = {"group_size": min(1024, 4 * size), "batch_size": None}
            judged.remedies.append(("Few groups had a reply that stood out, and larger ones may", larger))
        elif judged.verdict.word == "worse":
            judged.remedies.append(
                ("It got worse, so try a lower rate", {"lr": float(f"{recipe.lr / 3:.2g}")})
            )
        else:
            longer = {"steps": 3 * len(rows), "epochs": None, "minutes": None}
            judged.remedies.append(("Rewards teach slowly, so take more steps", longer))
        return judged
