"""snug report"""

from pathlib import Path

from snuglm.cli.console import out
from snuglm.config.events import Report
from snuglm.config.perf_jobs import ReportJob
from snuglm.config.units import format_size
from snuglm.perf.report import Written, write_report

Settings = ReportJob


def run(job: ReportJob, report: Report) -> Written:
    folder = job.runs[0] if len(job.runs) == 1 else Path()
    return write_report(job.runs, job.out or folder / "report.html", report, overwrite=job.overwrite)


def show(result: Written) -> None:
    out().print(f"Wrote {result.path} ({format_size(result.bytes)}). Open it in a browser.", soft_wrap=True)
