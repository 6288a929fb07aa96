"""Writing one self-contained HTML page for one run or several. Imports no torch."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from snuglm.config.perf_jobs import ReportJob
from snuglm.core.errors import ELSEWHERE, UserError
from snuglm.core.events import Notice, Reporter, silent
from snuglm.core.files import write_text
from snuglm.methods import method_named
from snuglm.perf.page.history import History, read_history
from snuglm.perf.page.render import SIGNATURE, render
from snuglm.store.run import RunFolder


@dataclass(frozen=True)
class Written:
    path: Path
    bytes: int
    runs: list[str]


def report_runs(job: ReportJob, report: Reporter) -> Written:
    folder = job.runs[0] if len(job.runs) == 1 else Path()
    return write_report(job.runs, job.out or folder / "report.html", report, overwrite=job.overwrite)


def write_report(
    runs: Sequence[Path], out: Path, report: Reporter = silent, *, overwrite: bool = False
) -> Written:
    """An earlier report at `out` is replaced; any other file only with `overwrite`."""
    if not runs:
        raise UserError("Name at least one run folder to report on.")
    _check_replaceable(out, overwrite)
    folders = list(dict.fromkeys(Path(os.path.abspath(run)) for run in runs))
    histories: list[History] = []
    for folder, name in zip(folders, _short_names(folders), strict=True):
        run = RunFolder(folder, report)
        if not (run.exists or run.chat.exists):
            raise UserError(_not_a_run(folder))
        stages = ((run, name), (run.chat, f"{name}/chat"))
        for stage, label in stages:
            if stage.exists:
                histories.append(read_history(stage, label, method_named(stage.record().method).chats))
    for history in histories:
        if not history.rows:
            report(Notice(f"{history.name} has logged no step yet, so it has no curves.", warning=True))
    # Names and samples may hold bytes that are not Unicode.
    page = render(histories).encode(errors="replace")
    write_text(out, page.decode())
    return Written(out, len(page), [history.name for history in histories])


def _check_replaceable(out: Path, overwrite: bool) -> None:
    if out.exists() and not out.is_file():
        raise UserError(f"--out {out} is not a file. Name one, such as {out / 'report.html'}.")
    if overwrite or not out.exists():
        return
    with out.open("rb") as file:
        start = file.read(1024)
    if start and SIGNATURE.encode() not in start:
        raise UserError(
            f"{out} exists and is not a snuglm report. Choose another --out, or add --overwrite."
        ).advising("write it elsewhere", out=ELSEWHERE)


def _not_a_run(folder: Path) -> str:
    inside = sorted(str(path) for path in folder.glob("*") if RunFolder(path).exists)
    if inside:
        return f"{folder} is not a run, but holds some. Name one or more of: {', '.join(inside[:8])}."
    what = "has no run.json" if folder.exists() else "does not exist"
    return f"{folder} {what}. Name the --out folder of `snug auto`, `train` or `sft`."


def _short_names(folders: Sequence[Path]) -> list[str]:
    """As few of each path's last parts as tell them all apart."""
    for count in range(1, max(len(folder.parts) for folder in folders)):
        names = [Path(*folder.parts[-count:]).as_posix() for folder in folders]
        if len(set(names)) == len(names):
            return names
    return [str(folder) for folder in folders]
