"""`eval --data`: a model's replies to rows, scored, and compared with another model's."""

import gc
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snuglm.config.command_line import as_flags, quoted
from snuglm.config.model_jobs import EvalJob
from snuglm.config.settings import given_values
from snuglm.core.errors import ELSEWHERE, UserError
from snuglm.core.events import Notice, Reporter
from snuglm.core.files import to_plain, written_aside
from snuglm.data.chat.batches import default_context
from snuglm.data.chat.encoding import Encoding
from snuglm.data.chat.near_duplicates import duplicate_groups
from snuglm.data.chat.summary import UnknownColumns
from snuglm.evals import text
from snuglm.evals.answers import answer
from snuglm.evals.questions import Question, read_questions, room_for_replies
from snuglm.evals.scores import Scored, Scores, metrics_for, scored
from snuglm.evals.verdict import judge
from snuglm.infer.loading import load_stored
from snuglm.runtime.device import release_cache
from snuglm.weights.locate import open_model
from snuglm.weights.stored import StoredModel

# The keys that every line of --out has.
WRITTEN_KEYS = {"expected", "reply", "stopped", "scores"}


@dataclass(frozen=True)
class Comparison(Scores):
    against: Scores
    verdict: str
    because: str


def evaluate(job: EvalJob, report: Reporter) -> Scores | text.Score:
    if not job.data:
        return text.evaluate(job, report)
    if job.out:
        _check_replaceable(job.out, job.overwrite)
    models = [open_model(name, report) for name in (job.model, job.against) if name]
    asked = _same_rows([_questions(job, stored, report) for stored in models], report)
    metrics = metrics_for(job.scoring.metric, asked[0])
    if metrics and not job.scoring.metric:
        report(Notice(f"Metric: {metrics[0].name}, {metrics[0].meaning}; --metric chooses another."))
    results = []
    for stored, questions, task in zip(models, asked, ("Scoring", "Scoring the other"), strict=False):
        loaded = load_stored(stored, job.loading, report, "both")
        longest = max(len(example.tokens) for question in questions for example in question.examples)
        text.require_room(loaded, [longest - 1], 0)
        answers = answer(
            loaded, questions, job.scoring.max_tokens or room_for_replies(questions), task, report
        )
        results.append(scored(questions, answers, metrics))
        device = loaded.device
        del loaded
        gc.collect()  # A wrapped model refers to itself.
        release_cache(device)
    if job.out:
        write_replies(job.out, results[0], against=results[1] if job.against else None)
    if not job.against:
        return results[0].summary
    rows = asked[0]
    groups = duplicate_groups(
        len(rows), lambda at: rows[at].asked, lambda at: rows[at].reference.expected
    ).tolist()
    verdict = judge(results[1], results[0], metrics, groups)
    return Comparison(
        **vars(results[0].summary), against=results[1].summary, verdict=verdict.word, because=verdict.because
    )


def _questions(job: EvalJob, stored: StoredModel, report: Reporter) -> list[Question]:
    context = job.context or default_context(stored.spec)
    encoding = Encoding(context, job.reading, job.fields, stored.spec.vocab_size)
    try:
        return read_questions(job.data, stored.tokenizer, encoding, report, job.limit)
    except UnknownColumns as error:
        flags = given_values(job) | dict.fromkeys(("model", "prompt_field", "reply_field", "text_field"))
        command = f"snug eval {quoted(job.model)} {as_flags(flags | error.flags)}"
        raise UserError(f"{error.cause}\nIf these are the right columns, run:\n  {command}") from None


def _same_rows(asked: Sequence[list[Question]], report: Reporter) -> list[list[Question]]:
    """A row can fit one model's context or template and not the other's."""
    shared = set.intersection(*({question.number for question in questions} for questions in asked))
    if not shared:
        raise UserError("No row can be put to both models. Score each by itself.")
    if left_out := max(map(len, asked)) - len(shared):
        report(Notice(f"Rows left out since only one of the models can take them: {left_out:,}.", True))
    return [[question for question in questions if question.number in shared] for questions in asked]


def _check_replaceable(out: Path, overwrite: bool) -> None:
    """An earlier output is replaced; any other file only with `overwrite`."""
    if out.exists() and not out.is_file():
        raise UserError(f"--out {out} is not a file. Name one, such as {out / 'replies.jsonl'}.")
    if overwrite or not out.exists() or not out.stat().st_size:
        return
    try:
        with out.open("rb") as file:
            is_ours = json.loads(file.readline(2**24)).keys() >= WRITTEN_KEYS
    except (ValueError, AttributeError, RecursionError):
        is_ours = False
    if not is_ours:
        raise UserError(
            f"{out} exists and `snug eval` did not write it. Choose another --out, or add --overwrite."
        ).advising("write it elsewhere", out=ELSEWHERE)


def write_replies(out: Path, result: Scored, against: Scored | None = None, name: str = "against") -> None:
    with (
        written_aside(out) as partial,
        partial.open("w", encoding="utf-8", errors="backslashreplace") as file,
    ):
        for line in _lines(result, against, name):
            file.write(json.dumps(to_plain(line), ensure_ascii=False, default=str) + "\n")


def _lines(result: Scored, against: Scored | None, name: str) -> Iterator[dict[str, Any]]:
    """Each is the row, with these keys added. One that the row has already is kept as `input_KEY`."""

    def outcome(of: Scored, at: int) -> dict[str, Any]:
        scores = {metric: values[at] for metric, values in of.by_row.items()}
        return {"reply": of.replies[at], "stopped": of.stopped[at], "scores": scores}

    for at, question in enumerate(result.questions):
        added = {"expected": question.reference.expected, **outcome(result, at)}
        if against:
            added[name] = outcome(against, at)
        row = question.reference.row
        yield {f"input_{key}" if key in added else key: value for key, value in row.items()} | added
