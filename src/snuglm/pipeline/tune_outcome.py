"""The end of a tuning run: its scores before and after, the verdict, the replies shown, and the export."""

from dataclasses import dataclass, replace
from typing import Any

from snuglm.config.model_jobs import ExportJob
from snuglm.data.chat.holdout import SPLIT, write_sides
from snuglm.evals.data import write_replies
from snuglm.evals.ordinary import TOLERATED_RISE
from snuglm.evals.scores import Scored, Scores, scored
from snuglm.evals.verdict import Verdict, judge_loss
from snuglm.methods.tune import TuneSft
from snuglm.pipeline.export import export_opened
from snuglm.pipeline.tune_advice import Advice, Findings, advise
from snuglm.pipeline.tune_result import OrdinaryText, TuneResult
from snuglm.store.record import WORSE
from snuglm.training.result import TrainResult
from snuglm.weights.locate import open_run_model
from snuglm.weights.stored import StoredModel

MOST_SHOWN, MOST_CHARACTERS = 200, 2000
# A larger model is exported in the type of its base, where fp32 would double its files.
MOST_PARAMETERS_IN_FP32 = 1e9


@dataclass(frozen=True)
class Reply:
    text: str
    score: float
    stopped: bool


@dataclass(frozen=True)
class SideBySide:
    place: str
    asked: str
    expected: str
    before: Reply
    after: Reply


@dataclass(frozen=True)
class Outcome:
    before: Scores
    after: Scores
    verdict: str
    because: str
    ordinary_text: OrdinaryText
    advice: list[Advice]
    warnings: list[str]
    rollouts: dict[str, int] | None
    worse: bool


def finish(method: TuneSft, result: TrainResult) -> TuneResult:
    run, record = method.run, method.run.record()
    write_sides(run.folder / SPLIT, method.split(record).sides)
    tuned = open_run_model(run.folder, method.report)
    outcome = _judged(method, tuned)
    dtype: Any = method.stored_dtype if record.spec.parameters > MOST_PARAMETERS_IN_FP32 else None
    folder = export_opened(
        tuned, ExportJob(tuned.name, run.folder / "export", dtype=dtype), method.report
    ).path
    return replace(TuneResult(**vars(result)), **vars(outcome), export=folder)


def _judged(method: TuneSft, tuned: StoredModel) -> Outcome:
    """Also writes RUN/scores/replies.jsonl, and what the report shows."""
    run, record, questions = method.run, method.run.record(), method.questions
    assert method.base is not None
    first = method.trial(record, method.base, "before")
    last = method.trial(record, tuned, "after")
    metrics, split = method.metrics(), method.split(record)
    before, after = scored(questions, first.answers, metrics), scored(questions, last.answers, metrics)
    judged = method.judge(record, before, after, [split.judged[question.number] for question in questions])
    before, after, verdict, metric = judged.before, judged.after, judged.verdict, judged.metric
    if split.judged_are_trained:
        because = (
            "There are too few rows to hold any out, and these scores are of rows that it was trained on."
        )
        verdict = Verdict("same", because, too_few=True)
    passages = range(len(first.ordinary_nats))
    forgot = judge_loss(first.ordinary_nats, last.ordinary_nats, passages, TOLERATED_RISE).word == "worse"
    ordinary = OrdinaryText(first.ordinary_loss, last.ordinary_loss, forgot)
    score = (
        after.summary.metrics[metric]
        if metrics and metric == metrics[0].name and metrics[0].built_in
        else None
    )
    found = Findings(verdict, forgot, score, after.summary.stopped, first.answers.loss, last.answers.loss)
    loss_rose = not method.feedback_defaults and last.answers.loss > WORSE * first.answers.loss
    if loss_rose and verdict.word != "better":
        rise = f"from {first.answers.loss:.3f} to {last.answers.loss:.3g}"
        judged.warnings.append(f"It ended worse than it began: the held-out loss rose {rise}.")
    worse = verdict.word == "worse" or (loss_rose and verdict.word != "better")
    advice = advise(method, record, found, judged.remedies)
    outcome = Outcome(
        before.summary,
        after.summary,
        verdict.word,
        verdict.because,
        ordinary,
        advice,
        judged.warnings,
        judged.rollouts,
        worse,
    )
    if metrics:
        write_replies(run.scores / "replies.jsonl", after, before, name="before")
    shown = {
        "figures": [
            [label, was, after.summary.shown()[label]] for label, was in before.summary.shown().items()
        ],
        "ordinary": str(ordinary),
        "metric": metric,
        "is_share": score is not None,
        "rows": _side_by_side(before, after, metric) if metric else [],
    }
    run.write_outcome(vars(outcome) | shown)
    return outcome


def _side_by_side(before: Scored, after: Scored, metric: str) -> list[SideBySide]:
    """The failures first, and of those, first the ones that it once got right."""

    def short(text: str) -> str:
        return text if len(text) <= MOST_CHARACTERS else f"{text[:MOST_CHARACTERS]}…"

    def reply(of: Scored, at: int) -> Reply:
        return Reply(short(of.replies[at]), of.by_row[metric][at], of.stopped[at])

    rows = [
        SideBySide(
            each.reference.place,
            short(each.asked),
            short(each.reference.expected),
            reply(before, at),
            reply(after, at),
        )
        for at, each in enumerate(after.questions)
    ]
    return sorted(rows, key=lambda row: (row.after.score, -row.before.score))[:MOST_SHOWN]
