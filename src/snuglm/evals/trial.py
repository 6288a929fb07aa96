"""A tuning run's held-out rows, put to a model. The answers are kept in the run, so a rerun costs nothing."""

import gc
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from snuglm.config.model_jobs import Loading
from snuglm.core.events import Notice, Reporter
from snuglm.core.files import Damaged, from_plain, read_versioned, sha256_of_json, write_versioned
from snuglm.evals.answers import Answers, answer
from snuglm.evals.ordinary import ordinary_losses
from snuglm.evals.questions import Question
from snuglm.infer.loading import load_stored
from snuglm.runtime.detect import detect
from snuglm.runtime.device import activate, release_cache
from snuglm.runtime.host import release_freed_memory
from snuglm.weights.stored import StoredModel

KIND, VERSION = "answers", 1


@dataclass(frozen=True)
class Trial:
    key: str  # Of the model, the questions and the settings.
    answers: Answers
    ordinary_nats: list[float]
    ordinary_tokens: int
    seconds: float

    @property
    def ordinary_loss(self) -> float:
        return sum(self.ordinary_nats) / self.ordinary_tokens


def trial(
    stored: StoredModel,
    questions: Sequence[Question],
    max_tokens: int,
    loading: Loading,
    path: Path,
    task: str,
    report: Reporter,
) -> Trial:
    examples = ([*question.examples, question.rejected] for question in questions)
    tokens = [[example.tokens.tolist() for example in each if example] for each in examples]
    key = sha256_of_json([stored.fingerprint, tokens, max_tokens, loading.dtype])
    if (kept := _kept(path, report)) and kept.key == key:
        return kept
    started = time.monotonic()
    _release(activate(detect(loading.device)))
    loaded = load_stored(stored, loading, report, "both")
    answers, ordinary = answer(loaded, questions, max_tokens, task, report), ordinary_losses(loaded)
    device = loaded.device
    del loaded
    _release(device)
    found = Trial(key, answers, *ordinary, time.monotonic() - started)
    write_versioned(path, KIND, VERSION, found)
    return found


def _release(device: torch.device) -> None:
    gc.collect()  # An engine or a wrapped model refers to itself, and would stay beside the next.
    release_cache(device)
    release_freed_memory()


def _kept(path: Path, report: Reporter) -> Trial | None:
    try:
        return from_plain(Trial, read_versioned(path, KIND, VERSION)) if path.exists() else None
    except (Damaged, ValueError):
        report(Notice(f"{path} is damaged, so the model is scored again.", warning=True))
        return None
