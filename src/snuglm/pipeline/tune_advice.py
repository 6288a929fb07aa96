"""What to try after a tuning run, as commands to paste."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from snuglm.config.command_line import quoted
from snuglm.config.recipe import Recipe
from snuglm.evals.verdict import ENOUGH_ROWS, Verdict
from snuglm.methods.tune import TuneSft
from snuglm.store.metrics import read_metrics
from snuglm.store.record import RunRecord
from snuglm.training import early_end

# Below each number of parameters, an open model of the next size.
LARGER_MODELS = (
    (300e6, "HuggingFaceTB/SmolLM2-360M-Instruct"),
    (1.2e9, "HuggingFaceTB/SmolLM2-1.7B-Instruct"),
    (3e9, "Qwen/Qwen3-4B-Instruct-2507"),
    (7e9, "Qwen/Qwen3-8B"),
)
GOOD_ENOUGH, SHORT_RUN, STILL_FALLING, LEARNED_BY_HEART = 0.95, 100, 0.03, 0.5
UNMOVED, FEW_ENDED = 0.01, 0.9


@dataclass(frozen=True)
class Advice:
    why: str
    command: str


@dataclass(frozen=True)
class Findings:
    verdict: Verdict
    forgot: bool  # Whether the model got worse at ordinary text.
    score: float | None  # Of a metric whose best is 1.
    stopped: float | None
    loss_before: float
    loss_after: float


def advise(
    method: TuneSft, record: RunRecord, found: Findings, remedies: Sequence[tuple[str, dict[str, Any]]]
) -> list[Advice]:
    """First what would improve the result, then how to use it."""
    advice = [
        _more_rows(method, found),
        *(Advice(why, _again(method, **changes)) for why, changes in remedies),
    ]
    if not method.feedback_defaults:  # Those methods do not lower the loss that this goes by.
        advice.append(_improvement(method, record, found))
    if found.forgot and found.verdict.word == "better":
        remedy, changes = _gentler(record.recipe)
        advice.append(
            Advice(f"If it must do other work too, {remedy} spoils less", _again(method, **changes))
        )
    run = quoted(method.run.folder)
    advice.append(Advice("Try it", f"snug {'chat' if method.chats else 'generate'} {run}"))
    if method.chats and method.job.fields.system:
        advice[-1] = Advice("Try it", f"snug chat {run} --system={quoted(method.job.fields.system)}")
    if found.verdict.word == "better":
        clients = ", to clients that send the same system message" if method.job.fields.system else ""
        advice.append(Advice(f"Serve it{clients}", f"snug serve {run}"))
    return [each for each in advice if each]


def _more_rows(method: TuneSft, found: Findings) -> Advice | None:
    if not found.verdict.too_few:
        return None
    source, enough = (
        (method.job.val[0], ENOUGH_ROWS) if method.job.val else (method.job.data[0], 5 * ENOUGH_ROWS)
    )
    return Advice(f"Add rows to {quoted(source)} until {enough} are distinct, and run", _again(method))


def _improvement(method: TuneSft, record: RunRecord, found: Findings) -> Advice | None:
    recipe, verdict, position = record.recipe, found.verdict, method.run.position()
    rows = list(read_metrics(method.run.metrics))
    train = [row["loss"] for row in rows[-max(1, len(rows) // 10) :] if row.get("loss") is not None]
    held_out = [row["val_loss"] for row in rows if row.get("val_loss") is not None]
    more_rows = f"Add rows to {quoted(method.job.data[0])}"
    if (found.score or 0) >= GOOD_ENOUGH:
        return None
    if found.loss_after > (1 + UNMOVED) * found.loss_before:
        remedy, changes = _gentler(recipe)
        return Advice(f"The loss rose, so try {remedy}", _again(method, **changes))
    if found.loss_after > (1 - UNMOVED) * found.loss_before and method.job.recipe.lr is not None:
        return Advice("Nothing was learned at this rate, so leave it to snug", _again(method, lr=None))
    is_exhausted = early_end.is_exhausted(recipe, position)
    is_falling = position.best_step in (None, position.step) and _fell(held_out)
    is_cut_short = is_falling or (position.step < SHORT_RUN and not position.cooling)
    if not is_exhausted and (is_cut_short or (found.stopped is not None and found.stopped < FEW_ENDED)):
        more = {
            "steps": max(position.step, 2 * SHORT_RUN if method.chats else 0),
            "extend": method.run.folder,
        }
        return Advice("It was still learning, so take more steps", _again(method, **more, **_NO_LENGTH))
    if verdict.too_few:
        return None
    if verdict.ignores_prompts:
        why = "Check that each reply belongs to its prompt, and that the prompt holds what it takes to answer"
        return Advice(why, method.command_line({"preview": True}))
    if recipe.lora_layers and not method.job.adapter.lora_layers:
        why = "Only the upper blocks were tuned, and a task that takes reasoning may need them all"
        return Advice(why, _again(method, lora_layers=record.spec.layers, extend=None))
    if position.cooling and position.best_step == position.step and recipe.steps and not is_exhausted:
        why = "It ended early, and more steps may still help"
        return Advice(why, _again(method, steps=recipe.steps, **_NO_LENGTH))
    larger = next((name for below, name in LARGER_MODELS if record.spec.parameters < below), None)
    if larger is None or (train and sum(train) / len(train) < LEARNED_BY_HEART * found.loss_after):
        like = "like those that it gets wrong" if method.chats else "of the same kind"
        return Advice(
            f"It knows the training rows far better than new ones. {more_rows} {like}", _again(method)
        )
    afresh = dict.fromkeys(("lr", "extend", "lora_layers"))
    return Advice("More steps would not help, but a larger model may", _again(method, init=larger, **afresh))


_NO_LENGTH = {"epochs": None, "minutes": None}


def _fell(losses: list[float]) -> bool:
    """Over the last third of the run."""
    return len(losses) >= 3 and losses[-1] < (1 - STILL_FALLING) * losses[-1 - math.ceil(len(losses) / 3)]


def _gentler(recipe: Recipe) -> tuple[str, dict[str, Any]]:
    """A rate that is given would bring back every block, unless they are given too."""
    remedy = "AdamW at a lower rate" if recipe.polyak_cap else "a lower rate"
    return remedy, {"lr": float(f"{recipe.lr / 3:.2g}"), "lora_layers": recipe.lora_layers}


def _again(method: TuneSft, **changes: Any) -> str:
    """In a new folder, and off the hub and the place of publishing, which hold this run."""
    elsewhere = dict.fromkeys(("hub", "publish", "resume", "until_step", "reward_changed"))
    return method.command_line(elsewhere | changes | {"out": method.run.unused_sibling()})
