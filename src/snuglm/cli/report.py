"""snug report"""

from snuglm.cli.console import out
from snuglm.config.perf_jobs import ReportJob
from snuglm.core.units import format_size
from snuglm.pipeline.report import Written

Settings = ReportJob


def show(result: Written) -> None:
    out().print(f"Wrote {result.path} ({format_size(result.bytes)}). Open it in a browser.", soft_wrap=True)
