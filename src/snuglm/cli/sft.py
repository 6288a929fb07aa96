"""snug sft"""

from snuglm.cli import preview
from snuglm.cli.console import show_table
from snuglm.cli.train import figures, next_step
from snuglm.config.events import Report
from snuglm.config.jobs import SftJob
from snuglm.training.result import Conditions, TrainResult

Settings = SftJob


def run(settings: SftJob, report: Report) -> TrainResult | preview.Preview:
    if settings.preview:
        return preview.preview(settings, report)
    conditions = Conditions()
    from snuglm.pipeline.train import train

    return train(settings, conditions, report)


def show(result: TrainResult | preview.Preview) -> None:
    if isinstance(result, preview.Preview):
        preview.show(result)
    else:
        show_table((), [*figures(result), next_step(result, "chat")])
