"""From rows to a judged and exported model, with a tiny one that can learn to name a colour."""

import csv
import itertools
import json
import math
import random
import shlex
import shutil
import signal
import statistics
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import peft
import pytest
import torch
from chat_support import tokenizer_with
from models import in_transformers, reference_model
from runs import FP32, assert_identical, metrics
from safetensors.torch import load_file, save_file
from support import prose, snug
from transformers import AutoTokenizer

import snuglm
from snuglm.core.errors import OutOfMemory
from snuglm.core.units import format_count
from snuglm.engine import whitening
from snuglm.engine.engine import Engine
from snuglm.evals import answers
from snuglm.methods import by_command
from snuglm.methods.tune import TuneSft
from snuglm.perf.page.history import read_history
from snuglm.pipeline import train as supervisor
from snuglm.pipeline import tune_advice
from snuglm.plan import usual_step
from snuglm.store.run import RunFolder
from snuglm.training import early_end
from snuglm.training.validation import Validator

ANSWERS = {"#": "bread", "%": "keys", "&": "boats"}
LEARNS = ["--steps", 50, "--batch-size", 8, "--lr", 0.01, *FP32]


def rows(count, seed=0):
    draw = random.Random(seed)
    signs = draw.choices(list(ANSWERS), k=count)
    return [("".join(draw.choices("0123456789", k=5)) + sign * 3, ANSWERS[sign]) for sign in signs]


def write(path, pairs):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("prompt", "reply"), *pairs])
    return path


@pytest.fixture(scope="module", autouse=True)
def launches():
    """Skips starting a worker. An error put in the list is raised in place of the next start."""
    from snuglm.training.run import run_training

    errors = []

    def launch(command, job, nproc, report, resolved):
        if errors and (resolved.out / "run.json").exists():
            raise errors.pop()
        return vars(run_training(by_command()[command], job, resolved, report))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(supervisor, "launch", launch)
        yield errors


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    reference_model(folder, tokenizer=tokenizer_with("plain"))
    return folder


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write(tmp_path_factory.mktemp("data") / "signs.csv", rows(150))


@pytest.fixture(scope="module")
def tuned(base, data, tmp_path_factory):
    run = tmp_path_factory.mktemp("tuned") / "run"
    return run, snug("tune", base, data, "--out", run, *LEARNS, "--json").json


def test_the_opening_lines_give_the_peak_of_scoring_where_that_is_higher(base, data, tmp_path, monkeypatch):
    monkeypatch.setattr("snuglm.plan.scoring.predict_scoring", lambda *given: 3 * 2**29)
    snug("tune", base, data, "--out", tmp_path / "run", "--steps", 1, "--max-tokens", 2, *FP32)
    assert RunFolder(tmp_path / "run", print).record().reasons["memory"].startswith("about 1.50 GiB of ")


def test_a_task_is_learned_and_transformers_agrees_on_fresh_rows(tuned):
    run, found = tuned
    assert (found["status"], found["method"], found["verdict"]) == ("done", "sft", "better")
    assert found["before"]["metrics"] == {"exact": 0} and found["after"]["metrics"]["exact"] > 0.9
    assert found["after"]["stopped"] == 1 and found["after"]["loss"] < found["before"]["loss"]
    model, tokenizer = in_transformers(run / "export"), AutoTokenizer.from_pretrained(run / "export")
    for prompt, answer in rows(4, seed=1):
        ids = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)
        reply = model.generate(torch.tensor([ids["input_ids"]]), max_new_tokens=8, do_sample=False)[0]
        assert tokenizer.decode(reply[len(ids["input_ids"]) :], skip_special_tokens=True) == answer


def test_the_worker_ends_the_run_and_leaves_its_failures_to_the_parent(tuned, base, data, tmp_path):
    run, expected = shutil.copytree(tuned[0], tmp_path / "run"), tuned[1]
    (run / "scores/after.json").unlink()
    shutil.rmtree(run / "export")
    program = (
        "import sys; from snuglm.cli.main import run; run(sys.argv[1:]); sys.exit('torch' in sys.modules)"
    )
    line = [sys.executable, "-c", program, *map(str, ["tune", base, data, "--out", run, *LEARNS, "--json"])]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    found = json.loads(done.stdout)
    assert found.keys() == expected.keys() and found["export"] == str(run / "export")
    assert [found[key] for key in ("verdict", "because", "before")] == [
        expected[key] for key in ("verdict", "because", "before")
    ]
    shutil.rmtree(run / "export")
    (run / "export").write_text("mine")
    assert str(run / "export") in subprocess.run(line, capture_output=True, text=True).stderr
    assert (run / "export").read_text() == "mine"


@pytest.mark.parametrize("max_tokens", [1, 16])
def test_a_reply_that_is_sure_is_not_decoded_and_is_the_same(sure_model, tmp_path, monkeypatch, max_tokens):
    asked, complete_all = [], answers.complete_all
    monkeypatch.setattr(answers, "complete_all", lambda *a: asked.append(len(a[1])) or complete_all(*a))
    pairs = write(tmp_path / "rows.csv", [*rows(6, seed=1), ("12345###", "keys"), ("12345%%%", "keys too")])
    ways, losses = {"spared": (answers.SURE, 0), "decoded": (0, 0), "drafted": (0, answers.LONGEST_DRAFT)}, []
    for name, (nats, longest) in ways.items():
        monkeypatch.setattr(answers, "SURE", nats)
        monkeypatch.setattr(answers, "LONGEST_DRAFT", longest)
        flags = ["--data", pairs, "--max-tokens", max_tokens, "--out", tmp_path / f"{name}.jsonl", "--json"]
        losses.append(snug("eval", sure_model, *flags).json["loss"])
    assert asked == [2, 8, 8]
    assert len({(tmp_path / f"{name}.jsonl").read_text() for name in ways}) == 1
    assert losses == pytest.approx(losses[:1] * 3, rel=1e-4)


def test_a_prompt_with_a_short_reply_is_read_once(sure_model, tmp_path, monkeypatch):
    monkeypatch.setattr(answers, "each_loss", lambda *_: pytest.fail("It was read for the loss alone."))
    pairs = write(tmp_path / "rows.csv", [*rows(6, seed=1), ("12345###", "keys")])
    assert snug("eval", sure_model, "--data", pairs, "--json").json["metrics"] == {"exact": 6 / 7}


@pytest.mark.parametrize("longest", [0, answers.LONGEST_DRAFT])
def test_a_loss_that_is_not_finite_names_the_model_and_the_rate(base, tmp_path, monkeypatch, longest):
    monkeypatch.setattr(answers, "LONGEST_DRAFT", longest)
    overflowed = shutil.copytree(base, tmp_path / "overflowed")
    weights = load_file(overflowed / "model.safetensors")
    weights["model.norm.weight"].fill_(3e38)
    save_file(weights, overflowed / "model.safetensors", {"format": "pt"})
    result = snug("eval", overflowed, "--data", write(tmp_path / "rows.csv", rows(6, seed=1)))
    assert result.code and "overflowed is not finite" in result.err and "a lower --lr" in result.err


@pytest.fixture(scope="module")
def sure_model(base, data, tmp_path_factory):
    run = tmp_path_factory.mktemp("sure") / "run"
    assert snug("sft", "--init", base, "--data", data, "--out", run, *LEARNS).code == 0
    return run


UNBOUNDED = ["--batch-size", 8, "--lr", 0.01, *FP32, "--json"]


def loosened(patch, nats=3.0):
    """Behind its frozen head, the tiny model is never as sure as a real one."""
    patch.setattr(early_end, "LEARNED", nats)
    patch.setattr(early_end, "SURE", 2 * nats)


@pytest.fixture(scope="module")
def ended_early(base, data, tmp_path_factory):
    run = tmp_path_factory.mktemp("early") / "run"
    with pytest.MonkeyPatch.context() as patch:
        loosened(patch)
        return run, snug("tune", base, data, "--out", run, *UNBOUNDED)


def test_with_no_length_given_it_cools_down_and_ends_once_the_rows_are_learned(ended_early):
    run, said = ended_early
    steps, planned = metrics(run), json.loads((run / "run.json").read_text())["recipe"]["steps"]
    assert said.json["step"] == len(steps) < planned and said.json["after"]["metrics"]["exact"] > 0.9
    assert f"ends at step {len(steps)}" in said.err
    rates = [row["lr"] for row in steps[-6:]]
    assert rates == sorted(rates, reverse=True) and 0 < rates[-1] < 0.01 / 6


def test_an_early_end_comes_at_the_same_step_through_pauses(ended_early, base, data, tmp_path, monkeypatch):
    loosened(monkeypatch)
    run, said = ended_early
    for step in (said.json["step"] - 10, said.json["step"] - 3, 10**6):
        assert snug("tune", base, data, "--out", tmp_path, *UNBOUNDED, "--until-step", step).code == 0
    assert_identical(tmp_path, run)


def test_a_validation_that_a_signal_cut_short_is_made_up_for(base, data, tmp_path, monkeypatch):
    scored, score = [], Validator.score

    def interrupted_once(validator, final, interrupted):
        scored.append(final)
        if len(scored) == 1:
            signal.raise_signal(signal.SIGTERM)
        return score(validator, final, interrupted)

    monkeypatch.setattr(Validator, "score", interrupted_once)
    flags = [base, data, "--out", tmp_path, *UNBOUNDED, "--eval-every", 4]
    snug("tune", *flags)
    assert RunFolder(tmp_path).position().best_step is None
    snug("tune", *flags, "--until-step", 5)
    assert RunFolder(tmp_path).position().best_step == 4


def test_a_length_that_is_given_is_kept(base, data, tmp_path, monkeypatch):
    loosened(monkeypatch, 1e9)
    assert snug("tune", base, data, "--out", tmp_path, *UNBOUNDED, "--steps", 20).json["step"] == 20


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deep")
    reference_model(folder, tokenizer=tokenizer_with("plain"), num_hidden_layers=16)
    return folder


def test_labels_get_adapters_on_the_upper_half_and_other_replies_on_all(deep, data, tmp_path):
    def recipe(name, source, *flags):
        assert (
            snug("tune", deep, source, "--out", tmp_path / name, "--until-step", 1, *FP32, *flags).code == 0
        )
        return RunFolder(tmp_path / name).record().recipe

    digits = write(tmp_path / "digits.csv", [(prompt, prompt[:3]) for prompt, _ in rows(150)])
    labels, other = recipe("labels", data), recipe("other", digits)
    assert (labels.lora_layers, other.lora_layers) == (8, None)
    assert labels.lr == pytest.approx(2 * other.lr)
    assert recipe("asked", data, "--lora-targets", "q_proj").lora_layers is None
    assert recipe("rate", data, "--lr", 0.001).lora_layers is None
    long = write(tmp_path / "long.csv", [(prompt, f"{label} " * 13) for prompt, label in rows(150)])
    assert recipe("long", long).lora_layers is None
    assert recipe("other", digits, "--lora-layers", 16) == other


@pytest.mark.parametrize(
    ("pairs", "flags", "is_exact"),
    [
        (rows(150), [], True),
        ([(p, json.dumps({"id": p[:3]})) for p, _ in rows(150)], ["--system", "Be brief. " * 3], True),
        ([(p, f"it is a or b {p[:4]} no") for p, _ in rows(150)], [], False),
        ([(p * 4, r) for p, r in rows(150)], [], False),
        ([(f"name {at % 20}", f"w{at}") for at in range(150)], [], False),
        (rows(150), ["--metric", "overlap"], False),
        (rows(150), ["--optimizer", "adamw"], False),
        (rows(150), ["--lr", 0.001], False),
        (rows(150), ["--lora-rank", 8], False),
        (rows(150), ["--clip", 0], False),
        (rows(150), ["--lora-tokens", "#"], False),
    ],
)
def test_short_exact_replies_get_polyak_steps(deep, tmp_path, monkeypatch, pairs, flags, is_exact):
    monkeypatch.setattr("snuglm.plan.tune_defaults.LONGEST_EXACT_ROW", 42)
    monkeypatch.setattr(TuneSft, "before_training", lambda *given: 0.0)
    line = [deep, write(tmp_path / "rows.csv", pairs), "--out", tmp_path / "run", "--until-step", 1, *FP32]
    said, stored = snug("tune", *line, *flags), json.loads((tmp_path / "run/run.json").read_text())
    assert said.code == 0 and ("Polyak steps at up to" in said.err) == is_exact
    assert ("polyak_cap" in stored["recipe"]) == ("whitened" in stored["recipe"]) == is_exact
    by_depth = is_exact and "lora_layers" not in stored["recipe"]
    assert stored["recipe"].get("rates_by_depth", False) == by_depth
    assert (stored["version"] == 9) == ({"peak_steps", "known_nats"} <= stored["recipe"].keys()) == is_exact


def test_rare_labels_get_more_turns_under_polyak_steps_and_go_on_bit_for_bit(deep, tmp_path, monkeypatch):
    monkeypatch.setattr("snuglm.plan.tune_defaults.KNOWN_NATS", 0.0)
    seen, load = [], Engine.load
    monkeypatch.setattr(Engine, "load", lambda *given: seen.append(given[1]) or load(*given))
    pairs = rows(26) + [(f"{word} !!!", "rain") for word in ("north", "seven", "glass")]
    pairs += [(p + " again", r) for p, r in rows(30, seed=1)]
    line = ["tune", deep, write(tmp_path / "rows.csv", pairs), "--max-tokens", 2, "--batch-size", 13, *FP32]
    line += ["--val", write(tmp_path / "val.csv", [("qwertz", "keys")])]

    def turns(name, *flags):
        seen.clear()
        said = snug(*line, "--out", tmp_path / name, *flags)
        is_new = json.loads((tmp_path / name / "run.json").read_text())["version"] == 8
        assert said.code == 0 and is_new == ("rare-turns" in said.err)
        found = Counter(each.tokens.tobytes() for batch in seen[: 4 + is_new] for each in batch)
        return sorted(count for count in found.values() if count > 1)

    assert turns("whole", "--steps", 6) == [3, 3, 3]
    assert turns("epochs", "--epochs", 1) == turns("adamw", "--steps", 6, "--optimizer", "adamw") == []
    assert snug(*line, "--out", tmp_path / "open", "--until-step", 1).code == 0
    assert RunFolder(tmp_path / "open").record().recipe.steps * 13 >= 10 * (len(pairs) + 6)
    for more in (["--until-step", 2], []):
        assert snug(*line, "--out", tmp_path / "paused", "--steps", 6, *more).code == 0
    assert_identical(tmp_path / "paused", tmp_path / "whole")


@pytest.mark.parametrize("is_shared", [True, False])
def test_a_long_beginning_is_shared_where_one_row_would_fill_a_pass(base, tmp_path, monkeypatch, is_shared):
    monkeypatch.setattr("snuglm.runtime.policy.micro_batch_tokens", lambda *given: 16)
    monkeypatch.setattr("snuglm.runtime.policy.most_lanes", lambda hardware: 1)
    monkeypatch.setattr(answers, "batch_tokens_for", lambda loaded, longest: longest)
    sizes, each_loss = [], answers.each_loss
    monkeypatch.setattr(answers, "each_loss", lambda *given: sizes.append(len(given[1])) or each_loss(*given))
    pairs = [("x" * 60 + p if is_shared else p + "x" * 60, reply) for p, reply in rows(100)]
    line = [base, write(tmp_path / "rows.csv", pairs), "--out", tmp_path / "run", "--max-tokens", 2, *FP32]
    for more in (["--until-step", 1], ["--until-step", 2, "--no-compile"]):  # Another flag plans anew.
        assert snug("tune", *line, *more, "--json").json["execution"]["micro_batch"] == 1 + is_shared
    assert (max(sizes) > 2) == is_shared


def test_a_conversation_is_exact_by_its_last_reply(deep, tmp_path, monkeypatch):
    monkeypatch.setattr(TuneSft, "before_training", lambda *given: 0.0)
    with (tmp_path / "chats.jsonl").open("w") as file:
        for at, (prompt, _) in enumerate(rows(60)):
            turns = zip(["user", "assistant"] * 2, ["a", "b a b a b", prompt, f"[{at}]"], strict=True)
            print(json.dumps({"messages": [{"role": r, "content": c} for r, c in turns]}), file=file)
    said = snug("tune", deep, file.name, "--out", tmp_path / "run", "--until-step", 1, *FP32, "--json")
    assert said.json["execution"]["polyak_cap"] > 0


@pytest.mark.parametrize("flags", [[], ["--base-dtype", "nf4", "--offload", "disk"]])
def test_polyak_steps_learn_and_go_on_bit_for_bit(deep, data, tmp_path, monkeypatch, flags):
    calls, whiten = [], whitening.whiten
    monkeypatch.setattr(whitening, "whiten", lambda *given: calls.append(len(given[2])) or whiten(*given))
    line = ["tune", deep, data, "--steps", 6, "--max-tokens", 2, *FP32, *flags, "--json"]
    whole = snug(*line, "--out", tmp_path / "whole").json
    for more in (["--until-step", 2], []):
        assert snug(*line, "--out", tmp_path / "paused", *more).code == 0
    assert calls == [16, 16] and whole["after"]["loss"] < whole["before"]["loss"]
    assert_identical(tmp_path / "paused", tmp_path / "whole")
    for name, value in (("--optimizer", "adamw"), ("--weight-decay", 0)):
        assert f"{name} turns them off" in snug(*line, "--out", tmp_path / "whole", name, value).err
    assert tune_advice._gentler(RunFolder(tmp_path / "whole").record().recipe)[0].startswith("AdamW")


def test_known_batches_are_logged_and_not_validated_again(deep, data, tmp_path, monkeypatch):
    monkeypatch.setattr(TuneSft, "before_training", lambda *given: 0.0)
    scored, score, step = [], Validator._score, Engine.step
    monkeypatch.setattr(Validator, "_score", lambda *given: scored.append(1) or score(*given))

    def known_after_three(engine, batch, number, *more):
        if engine.recipe.polyak_cap:  # Not the one that times the device.
            engine.recipe = replace(engine.recipe, known_nats=1e3 * (number > 3 and number != 12))
        return step(engine, batch, number, *more)

    monkeypatch.setattr(Engine, "step", known_after_three)
    line = ["tune", deep, data, "--steps", 20, "--eval-every", 4, "--max-tokens", 2, *FP32, "--json"]
    whole = snug(*line, "--out", tmp_path / "whole")
    logged = metrics(tmp_path / "whole")
    assert [row["step"] for row in logged if row["grad_norm"]] == [1, 2, 3, 12]
    assert not any(row["skipped"] for row in logged)
    losses = [row["val_loss"] for row in logged if "val_loss" in row]
    assert losses[0] == losses[1] != losses[2] == losses[3] == losses[4]
    assert len(scored) == 2
    assert RunFolder(tmp_path / "whole").position().best_step == 20 and "was best at" not in whole.err
    full = statistics.median(logged[at]["tokens_per_second"] for at in (1, 2, 11))
    assert whole.json["tokens_per_second"] == pytest.approx(full, abs=0.01)
    assert read_history(RunFolder(tmp_path / "whole"), "whole", True).summary()["Tokens/s"] == format_count(
        full
    )
    paused, resumed = (
        snug(*line, "--out", tmp_path / "paused", *more) for more in (["--until-step", 13], [])
    )
    assert resumed.json["tokens_per_second"] == paused.json["tokens_per_second"]
    assert_identical(tmp_path / "paused", tmp_path / "whole")


def test_a_row_that_stays_wrong_spares_validations_in_the_first_pass(deep, data, tmp_path, monkeypatch):
    monkeypatch.setattr(TuneSft, "before_training", lambda *given: 0.0)
    monkeypatch.setattr(early_end, "LEARNED", 1e9)
    asked, nats_of_row = [], Validator.nats_of_row

    def checked(validator, row):
        asked.append(nats_of_row(validator, row))
        assert asked[-1] == pytest.approx(validator.score(False, bool).each[row], rel=1e-4)
        return asked[-1]

    def validated(name, *flags):
        line = [deep, data, "--batch-size", 24, "--out", tmp_path / name, *FP32, *flags]
        assert snug("tune", *line).code == 0
        return [row["step"] for row in metrics(tmp_path / name) if "val_loss" in row]

    monkeypatch.setattr(Validator, "nats_of_row", checked)
    assert validated("whole", "--until-step", 13) == [4, 12] and len(asked) == 3  # At steps 5, 8 and 9.
    for step in (4, 8, 13):
        validated("paused", "--until-step", step)
    assert_identical(tmp_path / "paused", tmp_path / "whole")
    assert validated("asked", "--until-step", 5, "--eval-every", 1) == [1, 2, 3, 4, 5]


def test_a_few_rows_end_once_known_by_heart_and_are_not_offered_more_steps(deep, tmp_path, monkeypatch):
    monkeypatch.setattr(early_end, "BY_HEART", 1e9)
    loosened(monkeypatch, 1e9)
    line = ["tune", deep, write(tmp_path / "few.csv", rows(40)), "--max-tokens", 2, *FP32, "--json"]
    whole = snug(*line, "--out", tmp_path / "whole")
    assert "rare-turns" in whole.err  # Their repeats make a pass nine steps, not eight.
    assert "It knows every training row" in whole.err and whole.json["step"] == 2 * 9 + 3
    assert not any("--steps" in each["command"] for each in whole.json["advice"])
    for more in (["--until-step", 5], ["--until-step", 17], []):
        assert snug(*line, "--out", tmp_path / "paused", *more).code == 0
    assert_identical(tmp_path / "paused", tmp_path / "whole")


def test_an_extension_ends_early_only_once_it_knows_every_row(deep, data, tmp_path, monkeypatch):
    monkeypatch.setattr("snuglm.plan.tune_defaults.KNOWN_NATS", 0.0)
    loosened(monkeypatch, 1e9)
    line = ["tune", deep, data, "--max-tokens", 2, "--batch-size", 40, "--lora-layers", 16, *FP32, "--json"]
    assert snug(*line, "--out", tmp_path / "first", "--steps", 1).code == 0
    line += ["--extend", tmp_path / "first"]
    monkeypatch.setattr(early_end, "BY_HEART", 0.0)
    unknown = snug(*line, "--out", tmp_path / "unknown", "--until-step", 12)
    assert unknown.json["step"] == 12 and "ends at step" not in unknown.err
    monkeypatch.setattr(early_end, "BY_HEART", 1e9)
    rising, score = itertools.count(1), Validator.score
    monkeypatch.setattr(Validator, "score", lambda *given: replace(score(*given), loss=9.0 * next(rising)))
    known, run = snug(*line, "--out", tmp_path / "known"), RunFolder(tmp_path / "known")
    assert "It knows every training row" in known.err and known.json["step"] == 2 * 3 + 3
    assert run.position().best_step == known.json["step"] and next(rising) > 2
    assert json.loads((run.folder / "run.json").read_text())["version"] == 8
    assert not any("--steps" in each["command"] for each in known.json["advice"])
    assert not any(name in (run.folder / "report.html").read_text() for name in ("by-heart", "rare-turns"))
    monkeypatch.setattr("snuglm.plan.tune_defaults.MOST_EPOCHS", 2)
    for name, flags in (("adamw", ["--optimizer", "adamw"]), ("two-passes", [])):
        said = snug(*line, "--out", tmp_path / name, "--until-step", 1, *flags)
        assert said.code == 0 and "at most" not in said.err


def test_a_run_that_may_end_early_is_predicted_to_reuse_fewer_lower_blocks(deep, data, tmp_path, monkeypatch):
    monkeypatch.setattr(TuneSft, "before_training", lambda *given: 0.0)
    ratios, usual = [], usual_step.at_usual_speed

    def compared(plan, batches, count, most, hardware, *_):
        early, whole = (usual(plan, batches, count, each, hardware) for each in (most, math.inf))
        ratios.append(early.step_seconds / whole.step_seconds)
        return early

    monkeypatch.setattr(usual_step, "at_usual_speed", compared)
    for name, flags in (("early", []), ("whole", ["--steps", 200])):
        assert snug("tune", deep, data, "--out", tmp_path / name, "--until-step", 1, *FP32, *flags).code == 0
    assert ratios[0] > 1.05 and ratios[-1] == 1


def test_adamw_is_kept_where_the_whitening_pass_would_not_fit(deep, data, tmp_path, monkeypatch):
    monkeypatch.setattr(TuneSft, "before_training", lambda *given: 0.0)
    monkeypatch.setattr("snuglm.plan.memory.WHITENING_TOKENS", 10**12)
    assert "AdamW at" in snug("tune", deep, data, "--out", tmp_path, "--until-step", 1, *FP32).err


def test_the_upper_half_exports_to_peft_and_a_poor_score_is_offered_every_block(
    deep, data, tmp_path, monkeypatch
):
    monkeypatch.setattr(tune_advice, "SHORT_RUN", 0)
    monkeypatch.setattr(tune_advice, "FEW_ENDED", 0)
    run = tmp_path / "run"
    result = snug("tune", deep, data, "--out", run, "--steps", 2, *FP32, "--json").json
    assert "--lora-layers 16" in result["advice"][0]["command"]
    assert snug("export", run, "--format", "peft", "--out", tmp_path / "adapter").code == 0
    theirs = peft.PeftModel.from_pretrained(in_transformers(deep), tmp_path / "adapter")
    assert len([name for name, _ in theirs.named_parameters() if "lora_A" in name]) == 8 * 7
    tokens = torch.arange(20)[None]
    merged = in_transformers(run / "export")(tokens).logits
    torch.testing.assert_close(theirs(tokens).logits, merged, atol=1e-3, rtol=1e-3)


def test_the_report_shows_failures_first_and_rows_as_text(base, tmp_path, opened):
    markup = "<b>&amp;</b>"
    pairs = [(prompt + markup, reply) for prompt, reply in rows(100)]
    val = write(tmp_path / "val.csv", [*[(p + markup, r) for p, r in rows(8, 1)], ("%%%" + markup, "never")])
    flags = ["--val", val, "--out", tmp_path / "run", *LEARNS]
    assert snug("tune", base, write(tmp_path / "rows.csv", pairs), *flags).code == 0
    page = opened(tmp_path / "run")
    cells = page.locator("#replies tr:has(td)").evaluate_all(
        "rows => rows.map(row => [...row.cells].map(cell => [cell.firstChild.innerText, cell.className]))"
    )
    assert (
        len(cells) == 9
        and all(markup in row[0][0] for row in cells)
        and not page.locator("#replies b").count()
    )
    marks = [row[3][1] for row in cells]
    assert marks == sorted(marks, reverse=True) and set(marks) == {"wrong", "right"}
    assert page.locator(".verdict h2").is_visible()


def test_a_task_with_one_right_reply_is_answered_as_it_was_judged(tuned):
    for model in (tuned[0], tuned[0] / "export"):
        assert len({snug("generate", model, "--max-tokens", 9, "--seed", seed).out for seed in range(3)}) == 1


def test_other_rows_are_offered_a_new_run_from_the_base(tuned, base, tmp_path):
    said = snug("tune", base, write(tmp_path / "more.csv", rows(160)), "--out", tuned[0], *LEARNS).err
    assert f"snug tune {base} {tmp_path / 'more.csv'}" in said


def test_unknown_columns_are_offered_both_readings(base, tmp_path):
    (tmp_path / "a.csv").write_text("subject,body,team\nLate parcel,It has not come for a week,shipping\n")
    said = " ".join(snug("tune", base, tmp_path / "a.csv", "--out", tmp_path / "run").err.split())
    assert "--prompt-field subject,body --reply-field team" in said and "--reply-field body" in said


def test_eval_gives_the_same_scores_and_verdict(tuned, base, tmp_path):
    run, found = tuned
    lines = [json.loads(line) for line in (run / "scores/replies.jsonl").read_text().splitlines()]
    judged = write(tmp_path / "judged.csv", [(line["prompt"], line["expected"]) for line in lines])
    again = snug("eval", run, "--data", judged, "--against", base, "--json").json
    assert again["verdict"] == "better" and again["metrics"] == found["after"]["metrics"]
    assert again["against"]["loss"] == pytest.approx(found["before"]["loss"], rel=1e-3)


def test_a_rerun_prints_the_result_and_scores_nothing_again(tuned, base, data):
    again = snug("tune", base, data, "--out", tuned[0], *LEARNS)
    assert "Verdict: better" in again.out and "snug serve" in again.out and "replies" not in again.err


def test_it_goes_on_through_a_hub_and_after_running_out_of_memory(tuned, base, data, tmp_path, launches):
    run = tmp_path / "run"
    command = ["tune", base, data, "--out", run, *LEARNS, "--hub", tmp_path / "hub", "--json"]
    paused = snug(*command, "--until-step", 49).json
    assert (paused["status"], paused["verdict"]) == ("paused", None)
    shutil.rmtree(run)
    found = snug(*command).json
    assert_identical(run, tuned[0])
    assert [found[key] for key in ("before", "after")] == [tuned[1][key] for key in ("before", "after")]

    short = ["tune", base, data, "--out", tmp_path / "short", "--steps", 2, "--max-tokens", 1]
    assert snug(*short, "--until-step", 1).code == 0
    launches.append(OutOfMemory("No room."))
    recovered = snug(*short)
    assert "Trying again" in recovered.err and "Verdict" in recovered.out


def test_a_rate_too_low_to_learn_is_the_same_and_its_advice_works(base, data, tmp_path):
    found = snuglm.tune(base, data, out=tmp_path / "run", lr=1e-9, steps=2, max_tokens=2)
    assert found.verdict == "same" and not found.ordinary_text.worse
    advised = shlex.split(found.advice[0].command)
    assert "--lr" not in " ".join(advised) and snug(*advised[1:]).code == 0


def test_shuffled_replies_are_not_called_better(base, tmp_path):
    pairs = [(prompt, answer) for (prompt, _), (_, answer) in zip(rows(150), rows(150, 7), strict=True)]
    path = write(tmp_path / "shuffled.csv", pairs)
    found = snug("tune", base, path, "--out", tmp_path / "run", *LEARNS, "--json").json
    assert found["verdict"] == "same" and found["after"]["metrics"]["exact"] > 0.15


def test_plain_text_is_recognised_and_judged_by_its_loss(base, tmp_path):
    (tmp_path / "notes.txt").write_text(prose(5, 400))
    flags = ["--out", tmp_path / "run", "--context", 64, "--steps", 4, "--full", "--json"]
    found = snug("tune", base, tmp_path / "notes.txt", *flags).json
    assert (found["method"], found["verdict"], found["after"]["stopped"]) == ("text", "better", None)


def test_with_a_handful_of_rows_there_is_no_verdict(base, tmp_path):
    few = write(tmp_path / "few.csv", rows(5))
    done = snug("tune", base, few, "--out", tmp_path / "run", "--steps", 1, "--max-tokens", 1)
    assert "Verdict: same" in done.out and "too few rows" in done.out and "Add rows" in done.out


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--metric", "exakt"], "Choose from exact"),
        (["--full", "--lora-rank", 4], "Drop one"),
        (["--reply-field", "answer"], "'answer'"),
    ],
)
def test_mistakes_are_refused_before_any_work(base, data, tmp_path, flags, said):
    refused = snug("tune", base, data, "--out", tmp_path / "run", *flags)
    assert refused.code == 2 and said in refused.err and not (tmp_path / "run/run.json").exists()
