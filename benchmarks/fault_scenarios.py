"""Tiny runs of every method for `faults.py`, and the processes that they run in."""

import hashlib
import importlib
import json
import multiprocessing
import os
import random
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from safetensors.numpy import load_file

# Each command is a real process, forked from one that has imported torch, which saves seconds.
PROCESSES = multiprocessing.get_context("forkserver")
PRELOADED = ["snuglm.cli.main", "snuglm.training.run", "snuglm.pipeline.auto", "snuglm.pipeline.tune"]
PRELOADED += [
    "snuglm.pipeline.export",
    "snuglm.pipeline.tune_outcome",
    "torch.distributed.fsdp",
    "torch._dynamo",
]
PROCESSES.set_forkserver_preload(PRELOADED)
CPU = "--device cpu --precision fp32 --muon-precision fp32 --no-compile"
SHAPE = "--layers 3 --width 32 --context 32 --batch-size 4"
PRETRAIN = f"train --data data {SHAPE} {CPU}"
TUNE = f"--batch-size 4 --lora-rank 2 --lr 0.01 {CPU}"
PAUSE, STEPS, SECONDS_ALLOWED = 4, 8, 180
REWARD = "def vowels(reply, row):\n    return sum(letter in 'aeiou' for letter in reply)\n"


@dataclass(frozen=True)
class Scenario:
    name: str
    command: str
    weight: float  # How often it is drawn. Those that start more processes are slower.
    inputs: tuple[str, ...]
    processes: int = 1
    launcher: str = "fork"  # Or "snug", which starts its own workers, or "torchrun".


_LORA, _GRPO = (
    f"sft --init model --data chat.jsonl {TUNE}",
    "--reward reward.py:vowels --group-size 2 --max-tokens 4",
)
_AUTO = f"auto text --vocab-size 300 {SHAPE} {CPU}"
SCENARIOS = {
    each.name: each
    for each in (
        Scenario("pretrain", PRETRAIN, 24, ("data",)),
        Scenario("auto", _AUTO, 12, ()),
        Scenario("lora", _LORA, 12, ("model", "chat.jsonl", "cache")),
        Scenario("lora-of-a-live-run", _LORA.replace("model", "half"), 8, ("half", "data")),
        Scenario("streamed", f"{_LORA} --base-dtype nf4 --offload disk", 12, ("model", "cache")),
        Scenario(
            "dpo", f"tune model pairs.jsonl --max-tokens 2 {TUNE}", 10, ("model", "pairs.jsonl", "cache")
        ),
        Scenario("grpo", f"tune model chat.jsonl {_GRPO} {TUNE}", 10, ("model", "reward.py", "cache")),
        Scenario("pretrain-in-two", PRETRAIN, 5, ("data",), 2),
        Scenario("dpo-in-two", f"tune model pairs.jsonl --max-tokens 2 {TUNE}", 2, ("cache",), 2),
        Scenario("grpo-in-two", f"tune model chat.jsonl {_GRPO} {TUNE}", 2, ("cache",), 2),
        Scenario("auto-with-workers", f"{_AUTO} --nproc 2", 0.8, (), 2, "snug"),
        Scenario("auto-under-torchrun", _AUTO, 0.8, (), 2, "torchrun"),
    )
}
Trouble = tuple[Callable[..., None], tuple] | None


def _snug(folder: Path, arguments: list[str], environment: dict[str, str], trouble: Trouble) -> None:
    import torch

    os.setsid()
    os.chdir(folder)
    os.environ.update(environment)
    torch.set_num_threads(1)
    log = os.open(folder.with_suffix(".log"), os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1), os.dup2(log, 2)
    _train_in_this_process()
    if trouble:
        trouble[0](*trouble[1])
    sys.argv = ["snug", *arguments]
    importlib.import_module("snuglm.cli.main").main()


def _train_in_this_process() -> None:
    """In place of a worker, which would import torch again. Two scenarios start real ones."""
    supervisor, methods = importlib.import_module("snuglm.pipeline.train"), sys.modules.get("snuglm.methods")

    def launch(command: str, job: object, nproc: int, report: object, resolved: object) -> dict:
        run_training = importlib.import_module("snuglm.training.run").run_training
        return vars(run_training(methods.by_command()[command], job, resolved, report))

    supervisor.launch = launch


def _sentence(draw: random.Random) -> str:
    words = "miller sailor aunt paints counts carries green boats warm bread copper keys".split()  # noqa: SIM905
    return " ".join(draw.choices(words, k=5)) + f" {draw.randrange(1000)}."


class Workspace:
    """A scenario's inputs, its paused run and its hub, which `reset` puts back."""

    def __init__(self, scenario: Scenario, root: Path) -> None:
        self.scenario, self.root, self.folder, self.hub = scenario, root, root / "work", True
        self._write_inputs()
        self.succeed(self.arguments("--until-step", str(PAUSE)), scenario)
        shutil.copytree(self.folder, root / "paused")
        # The reference has never been paused, and has no hub.
        shutil.rmtree(self.folder / "run")
        self.hub, began = False, time.monotonic()
        self.succeed(self.arguments(), scenario)
        self.unbroken, self.seconds = self.result(), time.monotonic() - began

    def _write_inputs(self) -> None:
        draw, inputs = random.Random(0), self.scenario.inputs
        (self.folder / "text").mkdir(parents=True)
        for number in range(20):
            (self.folder / f"text/{number}.txt").write_text("\n".join(_sentence(draw) for _ in range(30)))
        asked = [_sentence(draw)[-12:] for _ in range(40)]
        rows = {"chat": {"response": "bread"}, "pairs": {"chosen": "bread", "rejected": "boats"}}
        for name, rest in rows.items():
            (self.folder / f"{name}.jsonl").write_text(
                "".join(json.dumps({"prompt": each} | rest) + "\n" for each in asked)
            )
        (self.folder / "reward.py").write_text(REWARD)
        if not self.scenario.command.startswith("auto"):
            self.succeed(shlex.split("prepare text --out data --vocab-size 300"))
        if "half" in inputs or " model " in self.scenario.command:
            self.succeed(self.base_command("--until-step", "6"))
        if " model " in self.scenario.command:
            self.succeed(shlex.split("export half --out model"))
            (
                self.folder / "model/snug.json"
            ).unlink()  # As if it were somebody else's, of which no copy is kept.

    def base_command(self, *flags: str) -> list[str]:
        return [*shlex.split(f"{PRETRAIN} --context 64 --out half --steps 12 --save-every 1"), *flags]

    def arguments(self, *flags: str) -> list[str]:
        """Once the run is there, its number of layers is left to it, as a flag may be."""
        command = self.scenario.command
        command = command.replace("--layers 3", "") if (self.folder / "run").exists() else command
        line = f"{command} --out run --steps {STEPS} --save-every 2"
        return [*shlex.split(line), *(["--hub", "hub"] if self.hub else []), *flags]

    def reset(self, hub: bool) -> None:
        shutil.rmtree(self.folder)
        shutil.copytree(self.root / "paused", self.folder)
        self.hub = hub

    def result(self) -> str:
        """The last checkpoint's tensors, and the tokenizer that goes with them."""
        digest, run = hashlib.sha256(), self.folder / "run"
        for path in sorted(max(run.glob("checkpoints/step-*")).glob("*.safetensors")):
            for name, tensor in sorted(load_file(path).items()):
                digest.update(name.encode() + tensor.tobytes())
        for path in (run / "tokenizer/tokenizer.json", run / "export/model.safetensors"):
            digest.update(path.read_bytes() if path.exists() else b"")
        return digest.hexdigest()

    def succeed(self, arguments: list[str], scenario: Scenario | None = None) -> None:
        status, said = self._run(arguments, scenario, None, None)
        assert status == 0, said

    def run(
        self, trouble: Trouble = None, meanwhile: Callable[[list[int]], None] | None = None
    ) -> tuple[int, str]:
        """The exit status, and all that was printed. `meanwhile` is given the processes' ids."""
        return self._run(self.arguments(), self.scenario, trouble, meanwhile)

    def _run(
        self, arguments: list[str], scenario: Scenario | None, trouble: Trouble, meanwhile: Callable | None
    ) -> tuple[int, str]:
        log, size = self.folder.with_suffix(".log"), scenario.processes if scenario else 1
        log.write_bytes(b"")
        own = {"SNUG_CACHE": str(self.folder / "cache"), "SNUG_HUB_PATIENCE": "0.3", "OMP_NUM_THREADS": "1"}
        own["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        if scenario and scenario.launcher != "fork":
            return self._launched(arguments, scenario, own, meanwhile), log.read_text(errors="replace")
        group = {
            "WORLD_SIZE": str(size),
            "SNUG_RENDEZVOUS": f"file://{self.root}/meeting-{time.monotonic_ns()}",
        }
        ranks = [own | (group | {"RANK": str(rank)} if size > 1 else {}) for rank in range(size)]
        processes = [
            PROCESSES.Process(target=_snug, args=(self.folder, arguments, each, trouble)) for each in ranks
        ]
        for process in processes:
            process.start()
        if meanwhile:
            meanwhile([process.pid for process in processes])
        processes[0].join(SECONDS_ALLOWED)
        for process in processes:  # As torchrun does once the first has failed.
            process.join(0.3 if processes[0].exitcode else 10)
            process.kill()
            process.join()
        return processes[0].exitcode, log.read_text(errors="replace")

    def _launched(
        self, arguments: list[str], scenario: Scenario, own: dict, meanwhile: Callable | None
    ) -> int:
        import psutil

        torchrun = [
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            "--nproc-per-node=2",
        ]
        command = [
            sys.executable,
            *(torchrun if scenario.launcher == "torchrun" else []),
            "-m",
            "snuglm",
            *arguments,
        ]
        with self.folder.with_suffix(".log").open("ab") as log:
            job = subprocess.Popen(command, cwd=self.folder, env=os.environ | own, stdout=log, stderr=log)
        if meanwhile:
            meanwhile([job.pid])
        try:
            return job.wait(SECONDS_ALLOWED)
        except subprocess.TimeoutExpired:
            for process in (*psutil.Process(job.pid).children(recursive=True), job):
                process.send_signal(signal.SIGKILL)
            return job.wait()
