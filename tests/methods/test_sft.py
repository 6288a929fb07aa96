import functools
import json
import shlex
import shutil

import pytest
from chat_support import tokenizer_with, turns
from models import reference_model, write_rows
from runs import assert_identical, command, metrics, tensors
from support import snug

from snuglm.methods import sft

PAIRS = {"hi": "ok", "Who paints?": "The miller", "What is warm?": "warm bread"}


@pytest.fixture(scope="module")
def base(prose_data, tmp_path_factory):
    run = tmp_path_factory.mktemp("base")
    assert snug(*command(prose_data, run, "--width", 64, "--context", 64, steps=40)).code == 0
    return run


@pytest.fixture
def tune(base, tmp_path):
    path = tmp_path / "chat.jsonl"
    path.write_text("".join(json.dumps({"prompt": q, "response": a}) + "\n" for q, a in PAIRS.items()))
    return lambda out, *flags: snug(
        "sft", "--init", base, "--data", path, "--out", tmp_path / out, "--json", *flags
    )


def test_default_settings_teach_the_replies_and_their_end(tune, tmp_path):
    assert tune("run").json["status"] == "done"
    for question, answer in PAIRS.items():
        reply = snug("chat", tmp_path / "run", "--prompt", question, "--temperature", 0, "--json").json
        assert (reply["text"], reply["stopped"]) == (answer, True)


@pytest.mark.parametrize("flags", [[], ["--lora-rank", 4], ["--lora-rank", 4, "--weights-dtype", "bf16"]])
def test_tuning_resumes_exactly(tune, tmp_path, flags):
    flags = ["--epochs", 4, "--batch-size", 2, *flags]
    assert tune("whole", *flags).json["step"] == 6
    assert tune("parts", *flags, "--until-step", 3).json["status"] == "paused"
    assert tune("parts", *flags).json["status"] == "done"
    assert_identical(tmp_path / "parts", tmp_path / "whole")
    assert all("lora_" in name for name in tensors(tmp_path / "parts")) == ("--lora-rank" in flags)


def test_adapters_start_as_the_base_and_learn(tune, tmp_path):
    full, adapted = (
        tune(name, "--steps", 30, *flags).json for name, flags in (("full", []), ("lora", ["--lora-rank", 4]))
    )
    first = metrics(tmp_path / "lora")[0]["loss"]
    assert first == pytest.approx(metrics(tmp_path / "full")[0]["loss"], rel=1e-5)
    assert max(full["val_loss"], adapted["val_loss"]) < 0.8 * first


def test_other_conversations_or_another_rank_are_refused(tune, tmp_path):
    assert tune("run", "--steps", 4, "--until-step", 1).code == 0
    assert "--lora-rank" in tune("run", "--lora-rank", 2).err
    (tmp_path / "chat.jsonl").write_text('{"prompt": "a", "response": "b"}\n')
    refused = tune("run")
    assert refused.code == 2 and "conversations" in refused.err


def test_a_full_tune_goes_on_from_a_hub_without_its_base(tune, base, tmp_path):
    shutil.copytree(base, tmp_path / "copy")
    flags = ["--steps", 4, "--hub", tmp_path / "hub", "--init", tmp_path / "copy"]
    assert tune("first", *flags, "--until-step", 2).code == 0
    shutil.rmtree(tmp_path / "copy")
    assert tune("second", *flags).json["status"] == "done" and tune("whole", "--steps", 4).code == 0
    assert_identical(tmp_path / "second", tmp_path / "whole")


def test_a_run_that_began_with_whole_conversations_goes_on_with_them(tmp_path, monkeypatch):
    reference_model(tmp_path / "model", tokenizer=tokenizer_with("reasons in the last turn"))
    rows = write_rows(
        tmp_path / "rows.jsonl", [{"messages": turns(q, a, "More", a)} for q, a in PAIRS.items()]
    )

    def tune(out, *flags):
        return snug(
            "sft", "--init", tmp_path / "model", "--data", rows, "--out", tmp_path / out, "--steps", 4, *flags
        )

    with monkeypatch.context() as earlier:
        earlier.setattr(sft, "Encoding", functools.partial(sft.Encoding, split=False))
        assert tune("whole").code == tune("parts", "--until-step", 2).code == 0
    resumed = tune("parts")
    assert resumed.code == 0 and "split" not in resumed.err and "split" in tune("new").err
    assert_identical(tmp_path / "parts", tmp_path / "whole")


@pytest.mark.parametrize("from_hub", [False, True])
def test_a_run_whose_rows_are_now_read_otherwise_says_why_and_how_to_go_on(tune, tmp_path, from_hub):
    flags = ["--steps", 4, "--lora-rank", 2, "--hub", tmp_path / "hub"]
    assert tune("my run", *flags, "--until-step", 2).code == 0
    # The same examples as before, for a reader that takes no notice of labels.
    rows = [{"prompt": q, "response": a, "label": q != "hi"} for q, a in PAIRS.items()]
    write_rows(tmp_path / "chat.jsonl", rows)
    if from_hub:
        shutil.rmtree(tmp_path / "my run")
    refused = tune("my run", *flags, "--resume")
    assert refused.code == 2 and "labelled as a bad example" in refused.err and "line 1" in refused.err
    result = snug(*shlex.split(refused.err.splitlines()[-1])[1:], "--json").json
    assert (result["status"], result["summary"]["dropped"]) == ("done", 1)
    assert result["path"] == str(tmp_path / "my run-2")
