"""The parts of the device report. To add one, write a function of a `Trial` and add a line to `PARTS`."""

import functools
import importlib.util
import json
import shutil
import statistics
import sys
import time
from pathlib import Path

from device_trial import ROOT, Failed, Part, Skipped, Trial, end
from running import GIB, SNUG, metrics, verdict

# Python's standard library is the text, so nothing is downloaded.
TEXT = ["--max-mb", 2, "--vocab-size", 2048]
# Flags for a CPU, and for a GPU. Compiling alone would take a part's time.
STEP = ("--preset 5m --batch-size 4", "--preset 30m --batch-size 16")
PREDICTED = [
    ("--preset 5m --batch-size 4 --steps 8", "--preset 30m --batch-size 16 --steps 20"),
    (
        "--preset 15m --batch-size 2 --optimizer adamw --grad-checkpoint --steps 4",
        "--preset 135m --batch-size 2 --optimizer adamw --grad-checkpoint --steps 10",
    ),
]
MEMORY_TARGET, SPEED_TARGET = 0.1, 0.25
STEPS = 60
# A GPU's kernels need not add in the same order twice.
RESUMED_TOLERANCE = 0.02


@functools.cache
def device(trial: Trial) -> str:
    """Fails if the device asked for is absent, where the GPU tests would only skip themselves."""
    plan = trial.snug("plan", "--preset", "tiny", "--steps", 1, "--device", trial.device)
    return plan["execution"]["device"]


def sized(trial: Trial, flags: tuple[str, str]) -> list[object]:
    on_cpu, on_gpu = flags
    chosen = on_cpu if device(trial) == "cpu" else on_gpu
    return [*chosen.split(), "--device", device(trial), "--nproc", 1, "--no-compile"]


@functools.cache
def prepared(trial: Trial) -> Path:
    trial.snug("prepare", *TEXT, "--out", trial.folder / "data")
    return trial.folder / "data"


@functools.cache
def base_model(trial: Trial) -> Path:
    """Made on the CPU, so that a fault in pretraining on the device does not fail the other parts."""
    run, model = trial.folder / "base-run", trial.folder / "base"
    flags = ["--preset", "tiny", "--steps", 30, "--batch-size", 4, "--device", "cpu", "--no-compile"]
    trial.snug("train", "--data", prepared(trial), "--out", run, *flags)
    trial.snug("export", run, "--out", model)
    return model


def doctor(trial: Trial) -> None:
    trial.say(trial.run(*SNUG, "doctor", "--device", trial.device, "--timeout", 40))


def pretraining(trial: Trial) -> None:
    """Through `auto`, which has the worker processes, the samples and the export as well."""
    killed_and_resumed(trial, "auto", *TEXT, "--preset", "tiny")


@functools.cache
def chats(trial: Trial) -> Path:
    sums = [(a, b) for a in range(2, 22) for b in range(2, 12)]
    rows = [
        [
            {"role": "user", "content": f"What is the sum of {a} and {b}?"},
            {"role": "assistant", "content": f"The sum of {a} and {b} is {a + b}."},
        ]
        for a, b in sums
    ]
    path = trial.folder / "chats.jsonl"
    path.write_text("".join(json.dumps({"messages": row}) + "\n" for row in rows), encoding="utf-8")
    return path


def lora(trial: Trial) -> None:
    killed_and_resumed(trial, "sft", "--init", base_model(trial), "--data", chats(trial), "--lora-rank", 8)


def frozen(trial: Trial) -> None:
    """The CPU says what NF4 should give, and resident weights what streamed ones should."""
    on_cpu = tuned(trial, base_model(trial), "cpu", "none")
    resident = on_cpu if device(trial) == "cpu" else tuned(trial, base_model(trial), device(trial), "none")
    agree(resident, on_cpu, "the CPU's")
    for offload in ("host", "disk"):
        agree(tuned(trial, base_model(trial), device(trial), offload), resident, "the resident run's")
    flags = ["--prompt", "import", "--max-tokens", 8, "--temperature", 0, "--dtype", "nf4", "--offload"]
    line = ["generate", base_model(trial), "--device", device(trial), *flags]
    if trial.snug(*line, "none")["text"] != trial.snug(*line, "disk")["text"]:
        raise Failed("Streamed weights generate another text.")


def wrapped(trial: Trial) -> None:
    """The same weights under another family's name, which transformers runs."""
    model = shutil.copytree(base_model(trial), trial.folder / "wrapped")
    config = json.loads((model / "config.json").read_text("utf-8"))
    config |= {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "num_experts": 0}
    (model / "config.json").write_text(json.dumps(config), encoding="utf-8")
    own = tuned(trial, base_model(trial), "cpu", "none")
    agree(tuned(trial, model, device(trial), "disk"), own, "those of our own model on the CPU")


@functools.cache
def tuned(trial: Trial, model: Path, where: str, offload: str) -> list[float]:
    out = trial.folder / f"{model.name}-{where}-{offload}"
    flags = ["--lora-rank", 8, "--base-dtype", "nf4", "--offload", offload, "--steps", 8, "--batch-size", 4]
    trial.snug("sft", "--init", model, "--data", chats(trial), "--out", out, *flags, "--device", where)
    losses = [row["loss"] for row in metrics(out)]
    trial.say(f"{model.name} in NF4 on {where}, offload {offload}: from {losses[0]} to {losses[-1]}.")
    return losses


def agree(losses: list[float], expected: list[float], whose: str) -> None:
    if None in losses or any(
        abs(a / b - 1) > RESUMED_TOLERANCE for a, b in zip(losses, expected, strict=True)
    ):
        raise Failed(f"The losses differ from {whose} by more than {RESUMED_TOLERANCE:.0%}.")


def frozen_speed(trial: Trial) -> str:
    flags = [
        "--shape",
        "135m" if device(trial) == "cpu" else "1.7b",
        "--rounds",
        3,
        "--device",
        device(trial),
    ]
    script = Path(__file__).with_name("tuning_speed.py")
    table = trial.run(sys.executable, script, *flags, "--folder", trial.folder / "speed")
    trial.say(table)
    return "off target" if verdict(False) in table else "ok"


def killed_and_resumed(trial: Trial, name: str, *flags: object) -> None:
    command = [name, *flags, "--steps", STEPS, "--batch-size", 8, "--device", trial.device, "--no-compile"]
    unbroken, broken = trial.folder / f"{name}-unbroken", trial.folder / f"{name}-killed"
    trial.snug(*command, "--out", unbroken)
    expected = [row["loss"] for row in metrics(unbroken)]
    trial.say(f"Unbroken: the loss went from {expected[0]} to {expected[-1]} in {len(expected)} steps.")
    if None in (expected[0], expected[-1]) or expected[-1] >= expected[0]:
        raise Failed("The loss did not fall.")

    command += ["--out", broken, "--save-every", 2]
    with trial.started(*SNUG, *command) as process:
        while not any(broken.glob("checkpoints/step-*")):
            if process.poll() is not None:
                raise Failed("The run ended before it could be killed.")
            trial.check_time()
            time.sleep(0.01)
        end(process)
    saved = max(int(path.name.removeprefix("step-")) for path in broken.glob("checkpoints/step-*"))
    trial.say(f"Killed with step {saved} saved.")
    if saved == STEPS:
        raise Failed("The kill came after the last step, so there was nothing to resume.")

    result = trial.snug(*command, "--resume")
    rows = metrics(broken)
    losses = [row["loss"] for row in rows]
    same = "the same as" if losses == expected else "not exactly"
    trial.say(f"Resumed: ended at {losses[-1]}. Its losses are {same} the unbroken run's.")
    trial.say(f"Execution: {json.dumps(result['execution'])}")
    if [row["step"] for row in rows] != list(range(1, STEPS + 1)):
        raise Failed("The log does not have each step once.")
    if abs(losses[-1] / expected[-1] - 1) > RESUMED_TOLERANCE:
        raise Failed(f"The last losses differ by more than {RESUMED_TOLERANCE:.0%}.")


def gpu_tests(trial: Trial) -> None:
    require("pytest")
    if device(trial) == "cpu":
        raise Skipped("They need a GPU.")
    files = sorted(ROOT.glob("tests/**/*_on_gpu.py"))
    options = ["-v", "--no-header", "--tb=short", "-p", "no:cacheprovider"]
    trial.say(trial.run(sys.executable, "-m", "pytest", *options, *files))


def predictions(trial: Trial) -> str:
    met = True
    for number, case in enumerate(PREDICTED):
        flags = sized(trial, case)
        plan = trial.snug("plan", "--data", prepared(trial), *flags)
        trial.say(" ".join(map(str, flags)))
        if not plan["fits"]:
            trial.say(f"  {plan['advice']}")
            continue
        run = trial.snug("train", "--data", prepared(trial), *flags, "--out", trial.folder / f"case-{number}")
        for key, show, target in (
            ("peak_memory_bytes", lambda size: f"{size / GIB:.2f} GiB", MEMORY_TARGET),
            ("tokens_per_second", "{:,.0f} tokens/s".format, SPEED_TARGET),
        ):
            error = plan[key] / run[key] - 1
            met = met and abs(error) <= target
            aim = f"within {target:.0%}: {verdict(abs(error) <= target)}"
            trial.say(f"  predicted {show(plan[key])}, measured {show(run[key])}: {error:+.0%} ({aim})")
    return "ok" if met else "off target"


def bench(trial: Trial) -> None:
    for flags in (["step", *sized(trial, STEP)], ["matmul", "--device", trial.device]):
        trial.say(trial.run(*SNUG, "bench", *flags) + "\n")


def graphs(trial: Trial) -> None:
    """So few tokens a step that any card replays them."""
    off_and_on(trial, "SNUG_CUDA_GRAPHS", "--batch-size", 8)


def fused(trial: Trial) -> None:
    off_and_on(trial, "SNUG_FUSED_KERNELS", "--batch-size", 128, "--base-dtype", "nf4")


def off_and_on(trial: Trial, variable: str, *flags: object) -> None:
    """The GPU tests check their results."""
    if device(trial) != "cuda":
        raise Skipped("They need an NVIDIA GPU.")
    tune = ["sft", "--init", wide_model(trial), "--data", chats(trial), "--lora-rank", 16, *flags]
    tune += ["--steps", 40, "--device", "cuda", "--nproc", 1]
    generate = ["generate", wide_model(trial), "--prompt", "import", "--max-tokens", 300, "--temperature", 0]
    for setting in "01":
        trial.variables = {variable: setting}
        speed = trial.snug(*generate, "--device", "cuda")["tokens_per_second"]
        run = trial.snug(*tune, "--out", out := trial.folder / f"{variable}-{setting}")
        step = statistics.median(row["step_ms"] for row in metrics(out))
        trial.say(
            f"With {variable}={setting}, decoding gives {speed:,.0f} tokens/s, "
            f"and a LoRA step takes {step:.0f} ms and {run['peak_memory_bytes'] / GIB:.2f} GiB."
        )


def against_transformers(trial: Trial) -> None:
    require("transformers")
    folder, where = Path(__file__).parent, ["--device", device(trial)]
    flags = ["--model", base_model(trial), "--tokens", 32, "--rounds", 3, *where]
    trial.say("Greedy decoding of a tiny model, which must give the same text:")
    trial.say(trial.run(sys.executable, folder / "generate_vs_transformers.py", *flags))
    flags = ["--presets", "5m", "--tokens", 512] if device(trial) == "cpu" else ["--presets", "30m"]
    trial.say("\nA training step:")
    trial.say(trial.run(sys.executable, folder / "step_vs_transformers.py", *flags, "--seconds", 3, *where))


def against_peft(trial: Trial) -> str:
    require("peft")
    on_cpu, script = device(trial) == "cpu", Path(__file__).with_name("sft_vs_transformers.py")
    precision = trial.snug("plan", "--preset", "tiny", "--steps", 1, "--device", device(trial))["execution"][
        "precision"
    ]
    flags = ["--model", wide_model(trial), "--device", device(trial), "--steps", 8]
    flags += [
        "--precision",
        "bf16" if precision == "bf16" else "fp32",
        "--their-micro-batches",
        2 if on_cpu else 8,
    ]
    trial.say("A LoRA step, on short rows under a long system message:")
    trial.say(table := trial.run(sys.executable, script, "--shared", *flags))
    return "off target" if verdict(False) in table else "ok"


@functools.cache
def wide_model(trial: Trial) -> Path:
    """The tiny one has too short a context, and would leave a GPU idle."""
    run, model = trial.folder / "wide-run", trial.folder / "wide"
    flags = [
        "--preset",
        "5m" if device(trial) == "cpu" else "135m",
        "--context",
        1024,
        "--steps",
        1,
        "--batch-size",
        1,
        "--optimizer",
        "adamw",
        "--no-compile",
    ]
    trial.snug(
        "train", "--data", prepared(trial), "--out", run, *flags, "--device", device(trial), "--nproc", 1
    )
    trial.snug("export", run, "--out", model)
    return model


def require(package: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise Skipped(f"{package} is not installed.")


# Most telling first: the limits add up to more than the whole may take.
PARTS = {
    "doctor": Part("doctor", 90, doctor),
    "pretraining": Part("Pretraining, killed and resumed", 110, pretraining),
    "lora": Part("LoRA, killed and resumed", 100, lora),
    "frozen": Part("4-bit and streamed weights", 100, frozen),
    "wrapped": Part("A family that transformers runs", 60, wrapped),
    "tests": Part("The GPU tests", 150, gpu_tests),
    "plan": Part("Predicted against measured", 100, predictions),
    "bench": Part("bench", 70, bench),
    "transformers": Part("Against transformers", 120, against_transformers),
    "peft": Part("Against peft", 120, against_peft),
    "frozen-speed": Part("The speed of 4-bit and streamed weights", 90, frozen_speed),
    "graphs": Part("With CUDA graphs and without", 120, graphs),
    "fused": Part("With fused kernels and without", 120, fused),
}
