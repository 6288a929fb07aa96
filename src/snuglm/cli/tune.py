"""snug tune"""

from typing import TYPE_CHECKING

from snuglm.cli import preview
from snuglm.cli.console import out, show_table
from snuglm.cli.eval import show_verdict
from snuglm.cli.train import figures
from snuglm.data.chat.preview import Preview
from snuglm.methods.tune_job import TuneJob

if TYPE_CHECKING:
    from snuglm.pipeline.tune_result import TuneResult

Settings = TuneJob


def show(result: "TuneResult | Preview") -> None:
    if isinstance(result, Preview):
        preview.show(result)
        return
    places = {"Model": result.export, "Report": result.report, "Published": result.published}
    rows = figures(result, usable="trained or held out")
    rows += [(name, str(place)) for name, place in places.items() if place]
    if not (result.before and result.after and result.verdict and result.because):
        show_table((), [*rows, ("Next", "run the same command again to continue")])
        return
    if counts := result.rollouts:
        text = "{replies:,}, {truncated:,} cut; {equal_groups:,} of {groups:,} groups had equal rewards"
        rows.insert(1, ("Replies drawn", text.format(**counts)))
    show_table((), [row for row in rows if row[0] != "Validation"])
    after = result.after.shown()
    scores = [(label, was, after[label]) for label, was in result.before.shown().items()]
    unit = {"text": "passages", "dpo": "pairs", "grpo": "prompts"}.get(result.method, "rows")
    out().print()
    show_table((f"On {result.after.examples:,} {unit}", "Before", "After"), scores)
    show_verdict(result.verdict, result.because)
    for warning in result.warnings:
        out().print(f"Warning: {warning}", soft_wrap=True)
    out().print(f"At ordinary text it is {result.ordinary_text}.\n", soft_wrap=True)
    for advice in result.advice:
        out().print(f"{advice.why}:\n  {advice.command}", soft_wrap=True)
