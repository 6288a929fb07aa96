"""Uses of the stored files, through the command line and the public API alone.

make.py runs them with the release and records what they see; the tests run them with today's code.
"""

import contextlib
import io
import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path
from unittest import mock

import torch
from release import names
from safetensors.torch import load_file
from support import SNUG, snug

import snuglm

STORED = Path(__file__).resolve().with_name("stored")
# Nothing that is learned may depend on the CPU: no half precision, and no draw that a CPU's library makes.
CPU = "--device cpu --precision fp32 --muon-precision fp32 --no-compile"
SHAPE = "--layers 2 --width 8 --heads 2 --kv-heads 1 --mlp 16 --context 64"
RECIPE = f"--batch-size 4 --dropout 0 --seed 7 {CPU}"
PRETRAINING = f"{SHAPE} {RECIPE} --no-priors --negatives 0"
TUNING = f"--data chat.jsonl --steps 12 --lr 0.01 {RECIPE}"
# By the folder that each writes. The same command again continues the run.
COMMANDS = {
    "data": "prepare text --out data --vocab-size 280",
    "finished": "auto text --chat chat.jsonl --out finished --vocab-size 280 --tie "
    f"--steps 60 --lr 0.05 --embedding-lr 0.05 {PRETRAINING}",
    "paused": f"train --data data --out paused --steps 12 --context-warmup 0.6 {PRETRAINING}",
    "full": f"sft --init finished/export --out full --optimizer adamw {TUNING}",
    "lora": f"sft --init finished --out lora --lora-rank 2 {TUNING}",
    "restored": f"train --data data --out restored --hub hub --steps 12 --optimizer lion --tie {PRETRAINING}",
}
TRAINED = "status step parameters tokens train_loss val_loss val_bpb"
PREPARED = "documents bytes tokens val_tokens vocab_size fingerprint reused files duplicates"
SCORED = "loss perplexity bpb tokens bytes context"
SCENARIOS = {}


class Seen:
    """What a scenario saw: `names` must go on existing, and `values` must stay as they are."""

    def __init__(self):
        self.names, self.values = set(), {}

    def command(self, line, keep="", status=0):
        """Run a command line. Note the keys of its JSON, and the values of those in `keep`."""
        outcome = snug(*line.split(), "--json")
        assert outcome.code == status, outcome.err
        result = json.loads(outcome.out)
        self.names.update(names.json_keys(f"{line.split()[0]} --json", result))
        if keep:
            self.values[line] = {key: result[key] for key in keep.split()}
        return result

    def returned(self, place, result, keep=""):
        self.names.update(names.attributes(place, result))
        if keep:
            self.values[place] = {key: getattr(result, key) for key in keep.split()}

    def event(self, event):
        self.names.update(names.attributes(f"event {type(event).__name__}", event))

    def metrics(self, run):
        rows = [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]
        self.names.update(names.json_keys("metrics.jsonl", rows))
        for key in ("step", "tokens", "lr", "loss", "grad_norm"):
            self.values[f"{key} in {run}"] = [row[key] for row in rows]

    def logits(self, model):
        """A few stand for all: every weight of a block bears on each."""
        logits = snuglm.load(model, device="cpu").logits("The miller paints 12 green boats.")
        self.values[f"logits of {model}"] = logits[-1, ::20].tolist()


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def observe(name, scratch):
    """Run a scenario inside a copy of the stored files."""
    seen = Seen()
    with contextlib.chdir(shutil.copytree(STORED, scratch / "copy")):
        SCENARIOS[name](seen)
    return seen


@scenario
def prepared_data(seen):
    seen.command(COMMANDS["data"], PREPARED)
    Path("text/picture.png").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(64))
    seen.command("prepare text --out again --tokenizer data", PREPARED)
    seen.command(
        "prepare text/0.txt text/1.txt --val text/2.txt --val text/3.txt --out split --tokenizer data",
        PREPARED,
    )
    Path("settings.toml").write_text('tokenizer = "data"\nmax-mb = 1\nexclude = ["0.txt", "1.txt"]\n')
    seen.command("prepare text --out fewer --config settings.toml", PREPARED)
    seen.returned("prepare()", snuglm.prepare(["text"], out="third", tokenizer="data"), PREPARED)


@scenario
def finished_run(seen):
    result = seen.command(COMMANDS["finished"], f"{TRAINED} samples")
    seen.values["chat stage"] = {key: result["chat"][key] for key in TRAINED.split()}
    seen.returned("auto()", snuglm.auto(out="finished", device="cpu", report=seen.event), TRAINED)


@scenario
def finished_model(seen):
    for model in ("finished", "finished/export"):
        seen.logits(model)
        seen.command(f"info {model}", "spec parameters dtype architecture chat_template stop_tokens")
        seen.command(f"eval {model} --text text/0.txt text/1.txt --device cpu", SCORED)
        greedy = f"{model} --temperature 0 --max-tokens 6 --device cpu"
        seen.command(f"generate {greedy} --prompt The", "text tokens stopped")
        seen.command(f"chat {greedy} --prompt Hello --system Sail", "text tokens stopped")
    with mock.patch("sys.stdin", io.StringIO("Hello\nAgain\n")):
        seen.command(f"chat {greedy}", "text stopped messages")
    seen.command("sft --init finished --data chat.jsonl --preview", "examples target_tokens fingerprint")
    seen.command("grow finished --layers 3 --out grown", "spec parameters_before")
    seen.command("report finished paused lora", "runs")
    config = Path("finished/export/config.json")
    scaling = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    scaling["original_max_position_embeddings"] = 16
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rope_scaling": scaling}))
    seen.command("info finished/export")


@scenario
def exports(seen):
    # An export is replaced unasked only if it is recognised as this run's.
    seen.command("export finished --out finished/export --dtype fp16", "format dtype")
    seen.command("export finished --out model.gguf", "format dtype")
    seen.command("export lora --out adapter --format peft", "format dtype")
    adapter = load_file("adapter/adapter_model.safetensors")
    seen.values["adapter"] = {name: tensor.norm().item() for name, tensor in adapter.items()}
    seen.returned("export()", snuglm.export("lora", out="merged", dtype="fp32"), "format dtype")
    seen.logits("merged")


def continued(seen, run):
    """The losses follow the data order, and the last weights the optimizer's state."""
    seen.command(f"{COMMANDS[run]} --resume", TRAINED)
    seen.metrics(run)
    seen.logits(run)
    seen.command(f"info {run}", "spec parameters")


@scenario
def paused_pretraining(seen):
    continued(seen, "paused")


@scenario
def paused_full_tuning(seen):
    continued(seen, "full")


@scenario
def paused_lora(seen):
    continued(seen, "lora")


@scenario
def hub_copy(seen):
    shutil.rmtree("data")
    continued(seen, "restored")
    # What was added to the old hub must be whole too.
    shutil.rmtree("restored")
    seen.values["restored again"] = seen.command(f"{COMMANDS['restored']} --resume")["val_loss"]


class OwnModel:
    """Somebody's own training loop, with each kind of thing that a CheckpointStore keeps."""

    def __init__(self, folder):
        self.model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3, affine=False))
        self.optimizer = torch.optim.AdamW([self.model[0].weight], lr=0.1)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, step_size=2, gamma=0.5)
        self.generator = torch.Generator().manual_seed(7)
        extra = {"scheduler": self.scheduler, "generator": self.generator}
        self.store = snuglm.CheckpointStore(folder, self.model, self.optimizer, extra=extra)

    def train(self, steps):
        for _ in range(steps):
            inputs = torch.randint(10, (8, 4), generator=self.generator).float()
            (self.model(inputs) - inputs[:, :3]).square().mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()


@scenario
def checkpoint_store(seen):
    own = OwnModel("own")
    seen.values["step"] = own.store.load()
    own.train(steps=3)
    seen.values["model"] = {name: value.tolist() for name, value in own.model.state_dict().items()}
    seen.values["saved"] = own.store.save(6).as_posix()
    seen.returned("CheckpointStore()", own.store)


@scenario
def commands_and_flags(seen):
    for command in re.findall(r"^  (\w+)  ", snug("--help").out, re.MULTILINE):
        seen.names.update(names.flags(command))
    seen.values["--version"] = snug("--version").out.split()[0]


@scenario
def measuring(seen):
    step = f"{SHAPE} --batch-size 2 --steps 2 {CPU}"
    matmul = "bench matmul --size 256 --device cpu --precision fp32"
    Path("saved.json").write_text(json.dumps(seen.command(matmul)))
    seen.command(f"{matmul} --compare saved.json")
    seen.command("bench mlp --steps 2 --passes 2 --repeats 1 --device cpu --precision fp32")
    seen.command(f"bench step --vocab-size 280 {step}")
    seen.command(f"profile --data data --trace trace.json {step}")
    seen.command("plan --gpu T4 --gpus 2 --preset tiny --steps 10")


@scenario
def doctor(seen):
    seen.command("doctor --device cpu", "ok device")
    seen.command("doctor --device cpu --timeout 0.001", "ok", status=1)


@scenario
def python_api(seen):
    for name in snuglm.__all__:
        public = getattr(snuglm, name)
        if isinstance(public, type) and issubclass(public, Exception):
            seen.names.update(f"{name} is a {base.__name__}" for base in public.__mro__)
            seen.values[f"{name}.exit_code"] = public.exit_code
        else:
            seen.names.update(names.signature(name, public))
    cpu = {"device": "cpu", "precision": "fp32", "muon_precision": "fp32", "report": seen.event}
    seen.returned("train()", snuglm.train("data", out=Path("paused"), until_step=6, **cpu), TRAINED)
    tuned = snuglm.sft("finished", ["chat.jsonl"], out="lora", lora_rank=2, until_step=6, **cpu)
    seen.returned("sft()", tuned, TRAINED)
    seen.returned("evaluate()", snuglm.evaluate("finished", "text", context=16, device="cpu"), SCORED)
    meter = snuglm.StepMeter("cpu")
    with meter.step() as reading:
        meter.sample()
    seen.returned("StepMeter()", meter)
    seen.returned("StepMeter().step()", reading)


@scenario
def python_model(seen):
    model = snuglm.load("finished", device="cpu", dtype="fp32", report=seen.event)
    seen.returned("load()", model)
    greedy = {"max_tokens": 6, "temperature": 0, "top_k": 5, "top_p": 0.9, "seed": 1}
    ids = model.tokenizer.encode("The old dog")
    seen.values |= {
        "generate": model.generate("The", **greedy),
        "stream": list(model.stream("The", **greedy)),
        "chat": model.chat([{"role": "user", "content": "Hello"}], **greedy),
        "logits": list(model.logits(ids).shape),
        "spec": [model.spec.parameters, model.spec.describe()],
        "tokenizer": [ids, model.tokenizer.decode(ids), model.tokenizer.vocab_size, model.tokenizer.eos_id],
    }


@scenario
def exit_statuses(seen):
    for weights in Path("full").rglob("weights-*"):
        weights.write_bytes(b"")
    lines = {
        "no command": "",
        "unknown command": "fly",
        "unknown flag": "info finished --fly",
        "missing flag": "train",
        "bad value": "train --data data --steps many",
        "missing input": "prepare absent --out new",
        "another run in --out": "train --data data --out paused --steps 99",
        "nothing to resume": "train --data data --out new --resume",
        "damaged checkpoint": "generate full",
        "cannot write": "report paused --out chat.jsonl/page.html",
        "paused as asked": f"{COMMANDS['paused']} --until-step 6",
    }
    seen.values = {case: snug(*line.split()).code for case, line in lines.items()}


@scenario
def signals(seen):
    def heed_ctrl_c():  # A job in the background of a shell inherits it ignored.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    for number in (signal.SIGINT, signal.SIGTERM):
        command = [*SNUG, "prepare", "-", "--out", "new"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, preexec_fn=heed_ctrl_c) as process:
            # More than a pipe holds, so this returns only once the command is reading.
            os.write(process.stdin.fileno(), b"A sailor counts boats.\n" * 10_000)
            process.send_signal(number)
        seen.values[number.name] = process.returncode

    def stop_at_first_step(event):
        if getattr(event, "task", None) and event.detail.startswith("step"):
            signal.raise_signal(signal.SIGTERM)

    stopped = snuglm.train("data", out="paused", device="cpu", report=stop_at_first_step)
    seen.returned("train()", stopped, "status signal exit_code")
