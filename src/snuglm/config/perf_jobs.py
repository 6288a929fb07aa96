"""The full settings of the commands that measure a machine or show a run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from snuglm.config.execution import DeviceName
from snuglm.config.jobs import Workload
from snuglm.config.settings import REQUIRED, flag, given_values, setting
from snuglm.core.errors import UserError


@dataclass(frozen=True)
class DoctorJob:
    device: DeviceName = setting("auto", "The device to prove; AMD GPUs are cuda too.")
    timeout: float = setting(
        120.0, "Seconds after which one check counts as hung.", metavar="S", above=0, maximum=10**6
    )


@dataclass(frozen=True)
class MatmulFlags:
    """bench matmul (also takes --device and --precision)."""

    size: int | None = setting(
        None, "Side of the matrices. Default: doubled while a product stays quick.", minimum=8, maximum=2**16
    )


@dataclass(frozen=True)
class MlpFlags:
    """bench mlp (also takes --device, --precision, --batch-size 64, --steps 100, --lr 0.001, --seed 42)."""

    inputs: int | None = setting(None, "Size of the input. Default: 128.", minimum=1, maximum=2**20)
    hidden: int | None = setting(None, "Size of the hidden layer. Default: 256.", minimum=1, maximum=2**20)
    outputs: int | None = setting(None, "Size of the output. Default: 64.", minimum=1, maximum=2**20)
    data_range: float | None = setting(None, "Inputs and targets lie within ± this. Default: 0.5.", above=0)
    weight_range: float | None = setting(None, "First weights lie within ± this. Default: 0.05.", above=0)
    passes: int | None = setting(None, "Inference passes. Default: 1000.", minimum=1, maximum=10**9)
    repeats: int | None = setting(
        None, "Timed repetitions of the whole. Default: up to 5.", minimum=1, maximum=10**6
    )


@dataclass(frozen=True)
class BenchJob:
    kind: Literal["matmul", "mlp", "step"] = setting(
        REQUIRED,
        "Choose matmul (the device's ceiling), mlp (a small network in each precision) or step (a real "
        "training step; --steps is then the number of steps timed).",
        metavar="matmul|mlp|step",
        positional=True,
    )
    compare: Path | None = setting(None, "Set a saved --json result beside today's.", metavar="FILE")
    matmul: MatmulFlags = MatmulFlags()
    mlp: MlpFlags = MlpFlags()
    workload: Workload = Workload()

    def __post_init__(self) -> None:
        own = given_values({"matmul": self.matmul, "mlp": self.mlp, "step": self.workload}[self.kind])
        shared = {"kind", "compare", "device", "precision"}
        if self.kind == "mlp":
            shared |= {"batch_size", "steps", "lr", "seed"}
        for name in given_values(self):
            if name not in own and name not in shared:
                raise UserError(
                    f"{flag(name)} has no effect on `bench {self.kind}`. Drop it; see `snug bench --help`."
                )


@dataclass(frozen=True)
class ProfileJob:
    phase: Literal["all", "fwd", "bwd", "opt"] = setting(
        "all", "List the operators of this phase only, and let nsys and ncu capture only it."
    )
    trace: Path | None = setting(
        None, "Write a trace that Perfetto opens (.json or .json.gz).", metavar="FILE"
    )
    overwrite: bool = setting(False, "Replace --trace even if it is not a trace.")
    top: int = setting(12, "How many operators to list.", minimum=1)
    ops: bool | None = setting(
        None, "Record operators with PyTorch's profiler. Default: yes, unless nsys or ncu is attached."
    )
    workload: Workload = Workload()

    def __post_init__(self) -> None:
        if self.trace and self.ops is False:
            raise UserError(
                "--trace is written by the profiler that --no-ops turns off. Drop one of the two."
            )


@dataclass(frozen=True)
class ReportJob:
    runs: tuple[Path, ...] = setting(
        REQUIRED, "Run folders; several are drawn over one another.", metavar="RUN", positional=True
    )
    out: Path | None = setting(
        None, "The page. Default: report.html in the run, or here for several runs.", metavar="FILE.html"
    )
    overwrite: bool = setting(False, "Replace --out even if it is not a report.")
