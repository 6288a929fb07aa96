"""A finished run goes on in a new one, and each line that an error offers works."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from chat_support import tokenizer_with
from feedback import pair_rows, without_workers, write_rows
from models import reference_model
from runs import FP32, SMALL, command
from support import offered, pasted, prose, snug

from snuglm.data.text.shards import Dataset
from snuglm.engine.engine import Engine
from snuglm.pipeline import train as supervisor

AUTO = ["auto", "text", "--vocab-size", 300, *SMALL, "--steps", 6, "--out", "run", "--json"]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(supervisor, "launch", supervisor.launch)
    without_workers()


def snapshot(folder):
    paths = [path for path in Path(folder).rglob("*") if path.suffix in (".safetensors", ".bin")]
    return {path: path.read_bytes() for path in paths}


def text_of(split, tokenizer):
    ids = split.read(0, split.tokens)
    documents = np.split(ids, np.flatnonzero(ids == tokenizer.start_id))
    return [tokenizer.decode(each.tolist()) for each in documents]


@pytest.mark.parametrize("layout", ["many files", "one file that grows", "no punctuation"])
def test_added_text_is_one_command_that_keeps_the_model_and_the_held_out_text(layout):
    def write(documents):
        for number, text in enumerate(documents if layout == "many files" else ["".join(documents)]):
            Path(f"text/{number}.txt").write_text(
                re.sub(r"\.\n", " ", text) if layout == "no punctuation" else text
            )

    Path("text").mkdir()
    write([prose(seed) for seed in range(30)])
    first, kept = snug(*AUTO).json, snapshot("run")
    write([prose(seed) for seed in range(40, -1, -1)])
    refused = snug(*AUTO)
    assert refused.code == 2 and "delete" not in refused.err.lower()
    extended = pasted(refused)
    assert "The schedule begins anew" in extended.err and "held-out text is the same" in extended.err
    assert extended.json["path"] == "run-2" and extended.json["val_loss"] < first["val_loss"]
    old, new = Dataset.open("run/data"), Dataset.open("run-2/data")
    assert snapshot("run") == kept and text_of(new.val, new.tokenizer) == text_of(old.val, old.tokenizer)
    trained = "".join(text_of(new.train, new.tokenizer))
    for held in filter(None, text_of(old.val, old.tokenizer)):
        assert held[100:300] not in trained
    assert new.train.bytes == pytest.approx(
        old.train.bytes + len("".join(map(prose, range(30, 41)))), rel=0.02
    )
    assert "nothing to do" in pasted(refused).err


def test_training_longer_is_one_command_even_without_the_sources(prose_folder):
    shutil.copytree(prose_folder, "text")
    first = snug(*AUTO).json
    assert pasted(snug(*AUTO)).json["val_loss"] < first["val_loss"]
    assert pasted(snug(*AUTO, "--steps", 9)).json["path"] == "run-3"
    shutil.rmtree("text")
    assert snug("auto", "--extend", "run-3", "--steps", 2, "--json").json["path"] == "run-4"
    assert "text does not exist here" in snug(*AUTO).err
    slip = snug("auto", "txet", *AUTO[2:])
    assert slip.code == 2 and "txet does not exist" in slip.err and pasted(slip).code == 0


def judged(run):
    return {json.loads(line)["prompt"] for line in Path(run, "scores/replies.jsonl").read_text().splitlines()}


def test_added_rows_leave_every_earlier_row_on_its_side(monkeypatch):
    reference_model(Path("model"), tokenizer=tokenizer_with("plain"))
    rows = [{"prompt": row["prompt"], "reply": "warm bread"} for row in pair_rows(260)]
    trained, real = set(), Engine.load

    def load(engine, examples, *others):
        trained.update(
            re.findall(
                r"user\n(.*\?)",
                tokenizer_with("plain").decode(np.concatenate([e.tokens for e in examples]).tolist()),
            )
        )
        return real(engine, examples, *others)

    monkeypatch.setattr(Engine, "load", load)
    tune = [
        "tune",
        "model",
        "rows.jsonl",
        "--epochs",
        1,
        "--batch-size",
        32,
        "--max-tokens",
        3,
        "--out",
        "run",
        *FP32,
    ]
    write_rows(Path("rows.jsonl"), rows[:130])
    first, kept = snug(*tune, "--json").json, snapshot("run")
    write_rows(Path("rows.jsonl"), rows[::-1])
    extended = pasted(snug(*tune), 0)
    assert "The 130 rows that the earlier run had stay on their sides; 130 are new" in extended.err
    assert judged("run") < judged("run-2") and len(trained) > 180 and not judged("run-2") & trained
    assert snapshot("run") == kept
    assert extended.json["before"]["loss"] == pytest.approx(first["after"]["loss"], rel=0.03)


def test_an_extension_has_another_order_even_with_the_first_seed(prose_folder):
    shutil.copytree(prose_folder, "text")
    assert snug(*AUTO, "--seed", 5).code == 0
    for _ in range(2):
        assert snug(*AUTO, "--seed", 5, "--extend", "run", "--out", "more").code == 0
    assert json.loads(Path("more/run.json").read_text())["recipe"]["seed"] == 6


def test_a_chat_stage_added_to_its_base_does_not_strand_a_run(prose_folder):
    shutil.copytree(prose_folder, "text")
    write_rows(Path("rows.jsonl"), [{"prompt": f"{n}?", "response": "bread"} for n in range(4)])
    tune = ["sft", "--init", "run", "--data", "rows.jsonl", "--lora-rank", 2, "--steps", 2]
    for line in (AUTO, [*tune, "--until-step", 1], [*AUTO, "--chat", "rows.jsonl"], tune):
        assert (found := snug(*line)).code == 0, found.err


def test_a_later_stage_judges_the_prompts_that_the_earlier_one_held_out():
    reference_model(Path("model"), tokenizer=tokenizer_with("plain"))
    flags = [write_rows(Path("pairs.jsonl"), pair_rows(100)), "--steps", 1, "--max-tokens", 2]
    for line in (["model", *flags, "--method", "sft"], ["runs/tune", *flags], ["runs/tune", *flags]):
        assert (found := snug("tune", *line)).code == 0, found.err
    assert judged("runs/tune") == judged("runs/tune-dpo")


def _ruined(*_):
    for path in Path("run").glob("checkpoints/*/manifest.json"):
        path.write_text("")


def _out_of_memory(monkeypatch):
    real = Engine.step

    def step(engine, *others):
        if engine.execution.micro_batch > 3:
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory")
        return real(engine, *others)

    monkeypatch.setattr(Engine, "step", step)


# What to do first, and the flags that are then wrong for a paused run, or a whole command.
MISTAKES = {
    "another rate": (None, "--lr 0.5"),
    "another length": (None, "--steps 9"),
    "another shape": (None, "--layers 3"),
    "nothing to resume": (None, "--out new --resume"),
    "a folder of other files": (None, "--out notes"),
    "a file for a folder": (None, "--out notes/note.txt"),
    "a run as its own start": (None, "--init run"),
    "another run's hub": (None, "--out new --seed 5 --hub hub"),
    "a hub inside the run": (None, "--hub run/hub"),
    "a run inside a run": (None, "--out run/checkpoints"),
    "no sound checkpoint": (_ruined, "--seed 0"),
    "too little memory": (_out_of_memory, "--seed 0"),
    "divergence": (None, "--out new --lr 1e30 --steps 30"),
    "other data": (None, "snug prepare notes --out data"),
    "another vocabulary": (None, "snug prepare notes --out data --vocab-size 270"),
    "an export among other files": (None, "snug export run --out notes"),
    "a report over a file": (None, "snug report run --out notes/note.txt"),
    "no run to extend": (None, "snug auto notes --extend none --steps 2 --layers 1 --width 16 --context 16"),
    "another kind of run to extend": (None, "snug auto notes --extend run --steps 2"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_each_line_that_an_error_offers_works_and_loses_nothing(prose_data, monkeypatch, mistake):
    shutil.copytree(prose_data, "data")
    Path("notes").mkdir()
    Path("notes/note.txt").write_text(prose(99, 200))
    train, (prepare, wrong) = command("data", "run"), MISTAKES[mistake]
    assert snug(*train, "--until-step", 4, "--hub", "hub").code == 0
    if prepare:
        prepare(monkeypatch)
    kept = snapshot(".")
    failed = snug(*(wrong.split()[1:] if wrong.startswith("snug") else [*train, *wrong.split()]))
    assert failed.code and offered(failed)
    for at in range(len(offered(failed))):
        assert (found := pasted(failed, at)).code == 0, found.err
    assert kept.items() <= snapshot(".").items() and Path("notes/note.txt").read_text() == prose(99, 200)
