"""DPO and GRPO as a user meets them."""

import json
import math
import shlex

import pytest
import torch
from chat_support import save, turns
from feedback import kill_in_step, pair_rows, write_pairs, write_prompts
from frozen_support import write_model
from models import in_transformers, write_rows
from runs import (
    FP32,
    assert_close,
    assert_identical,
    checkpoints,
    finish,
    in_processes,
    metrics,
    run_commands,
    snug_main,
    start,
)
from support import pasted, snug
from tiny_families import tiny_model
from transformers import AutoTokenizer

from snuglm.engine.engine import Engine

pytestmark = pytest.mark.usefixtures("in_this_process")
SMALL_GROUPS = ["--group-size", 4, "--batch-size", 8, "--max-tokens", 6]


@pytest.fixture
def task(chat_model, tmp_path):
    """Makes the command of a method."""
    pairs, (prompts, rewards) = write_pairs(tmp_path), write_prompts(tmp_path)

    def command(method, out, *flags, steps=6, model=chat_model, reward="vowels"):
        own = [pairs] if method == "dpo" else [prompts, "--reward", f"{rewards}:{reward}", *SMALL_GROUPS]
        return [
            "tune",
            model,
            *own,
            "--out",
            tmp_path / out,
            "--steps",
            steps,
            "--lr",
            0.01,
            *FP32,
            "--json",
            *flags,
        ]

    return command


def log_prob(model, tokenizer, prompt, reply):
    start = len(tokenizer.apply_chat_template(turns(prompt), add_generation_prompt=True)["input_ids"])
    ids = torch.tensor(tokenizer.apply_chat_template(turns(prompt, reply))["input_ids"][:-1])
    return model(ids[None]).logits[0, start - 1 : -1].log_softmax(-1).gather(1, ids[start:, None]).sum()


def test_a_preference_is_learned_and_transformers_agrees_on_fresh_pairs(task, chat_model, tmp_path):
    found = snug(*task("dpo", "run", "--likelihood-weight", 0, steps=12)).json
    assert (found["method"], found["verdict"]) == ("dpo", "better")
    assert (found["before"]["metrics"]["preferred"], found["after"]["metrics"]["preferred"]) == (0.5, 1)
    assert metrics(tmp_path / "run")[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    tokenizer, models = AutoTokenizer.from_pretrained(chat_model), (chat_model, found["export"])
    for row in pair_rows(3, seed=1):
        before, after = (
            log_prob(model, tokenizer, row["prompt"], row["chosen"])
            - log_prob(model, tokenizer, row["prompt"], row["rejected"])
            for model in map(in_transformers, models)
        )
        assert after > before + 1


def test_chosen_replies_that_fall_too_get_a_warning_and_a_remedy_that_works(chat_model, tmp_path):
    rows = [
        row | {"chosen": "warm bread and keys", "rejected": "warm bread and boats"} for row in pair_rows()
    ]
    said = write_rows(
        tmp_path / "said.jsonl", [{"prompt": row["prompt"], "reply": row["chosen"]} for row in rows]
    )
    flags = ["--steps", 30, "--lr", 0.01, *FP32, "--json"]
    assert snug("tune", chat_model, said, "--out", tmp_path / "sft", *flags).code == 0
    found = snug(
        "tune", tmp_path / "sft", write_rows(tmp_path / "pairs.jsonl", rows), "--likelihood-weight", 0, *flags
    ).json
    assert found["after"]["loss"] > found["before"]["loss"] and "less likely too" in found["warnings"][0]
    mended = snug(*shlex.split(found["advice"][0]["command"])[1:], "--json").json
    assert mended["after"]["loss"] < found["after"]["loss"]


SHAPES = {
    "TRL, conversational": lambda p, c, r: {
        "prompt": turns(p),
        "chosen": turns(p, c)[1:],
        "rejected": turns(p, r)[1:],
    },
    "TRL, implicit": lambda p, c, r: {"chosen": turns(p, c), "rejected": turns(p, r)},
    "LLaMA-Factory, Alpaca": lambda p, c, r: {"instruction": p, "input": "", "chosen": c, "rejected": r},
    "LLaMA-Factory, ShareGPT": lambda p, c, r: {
        "conversations": [{"from": "human", "value": p}],
        "chosen": {"from": "gpt", "value": c},
        "rejected": {"from": "gpt", "value": r},
    },
    "axolotl, Argilla": lambda p, c, r: {"instruction": p, "chosen_response": c, "rejected_response": r},
    "axolotl, Intel": lambda p, c, r: {"system": "", "question": p, "chosen": c, "rejected": r},
    "Anthropic's transcripts": lambda p, c, r: {
        key: f"\n\nHuman: {p}\n\nAssistant: {reply}" for key, reply in (("chosen", c), ("rejected", r))
    },
    "a spreadsheet": lambda p, c, r: {"Prompt": p, "Chosen": c, "REJECTED": r},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_of_pair_gives_the_same_examples(chat_model, tmp_path, shape):
    rows = [SHAPES[shape](*row.values()) for row in pair_rows()]
    file = save(tmp_path / ("pairs.csv" if shape == "a spreadsheet" else "other.jsonl"), rows)
    ours, plain = (
        snug("tune", chat_model, each, "--preview", "--json").json for each in (file, write_pairs(tmp_path))
    )
    assert (ours["examples"], ours["fingerprint"]) == (120, plain["fingerprint"])


def test_pairs_in_columns_of_other_names_stay_pairs(chat_model, tmp_path):
    plain = snug("tune", chat_model, write_pairs(tmp_path), "--preview", "--json").json["fingerprint"]
    for names, flags in (
        (("ask", "chosen", "rejected"), []),
        (
            ("Ask", "Good", "Bad"),
            ["--prompt-field", "ask", "--reply-field", "good", "--rejected-field", "bad"],
        ),
    ):
        file = save(
            tmp_path / "named.csv",
            [dict(zip(names, row.values(), strict=True)) | {"label": 0} for row in pair_rows()],
        )
        found = snug("tune", chat_model, file, *flags, "--preview", "--json")
        assert (found if flags else pasted(found)).json["fingerprint"] == plain


def test_a_reward_may_print_and_import_its_neighbours(task, tmp_path):
    (tmp_path / "neighbour_of_a_reward.py").write_text("size = len")
    source = "from neighbour_of_a_reward import size\n"
    source += "def noisy(reply, row):\n    print('seen')\n    return size(reply)"
    (tmp_path / "rewards.py").write_text(source)
    assert snug(*task("grpo", "run", steps=1, reward="noisy")).json["status"] == "done"


def test_pairs_that_teach_nothing_are_dropped_and_counted(chat_model, tmp_path):
    long = "warm bread " * 40
    rows = [
        {"prompt": "Same?", "chosen": "Yes", "rejected": "Yes"},
        {"prompt": "Same once cut?", "chosen": long + "yes", "rejected": long + "no"},
        {"prompt": "Alone?", "chosen": "Quite", "rejected": ""},
        {"chosen": turns("One?", "Yes"), "rejected": turns("Another?", "No")},
    ]
    file = write_rows(tmp_path / "pairs.jsonl", [*rows, *pair_rows(10)])
    summary = snug("tune", chat_model, file, "--context", 64, "--preview", "--json").json["summary"]
    assert (summary["trained"], summary["dropped"]) == (10, 4)
    assert {each["reason"]: each["first"][-1] for each in summary["reasons"]} == {
        "the chosen and the rejected reply are the same": "1",
        "the chosen and the rejected reply are the same within 64 tokens": "2",
        "no rejected reply": "3",
        "the two sides answer different prompts": "4",
    }


@pytest.mark.parametrize("flags", [[], ["--full"]])
def test_each_reference_is_computed_once_however_often_the_run_is_resumed(task, monkeypatch, flags):
    scored, real = [], Engine.log_probs

    def log_probs(engine, examples):
        scored.extend(each.tokens.tobytes() for each in examples)
        return real(engine, examples)

    monkeypatch.setattr(Engine, "log_probs", log_probs)
    for until in (4, 15, 28):
        assert snug(*task("dpo", "run", "--until-step", until, *flags, steps=30)).code == 0
    # With too few rows to choose a checkpoint, five pairs are validated on as well as trained on.
    assert len(set(scored)) == 90 and len(scored) == 100


def test_a_reward_is_raised_and_the_report_shows_how(task, tmp_path):
    found = snug(*task("grpo", "run", "--batch-size", 32, steps=20)).json
    assert (found["method"], found["verdict"], found["after"]["loss"]) == ("grpo", "better", None)
    assert found["after"]["metrics"]["vowels"] > 0.4 + found["before"]["metrics"]["vowels"]
    assert found["rollouts"]["replies"] == 640 and 0 < found["rollouts"]["truncated"] <= 640
    page = (tmp_path / "run/report.html").read_text()
    assert all(title in page for title in ("Reward", "Length of a reply", "Useful groups", "early and late"))


def test_no_signal_is_told_before_training_and_changes_no_weight(task, tmp_path):
    found = snug(*task("grpo", "run", reward="constant"))
    assert found.err.index("no signal to learn from: each got 0.1") < found.err.index("Tuning ")
    assert found.json["rollouts"]["equal_groups"] == found.json["rollouts"]["groups"] == 12
    assert found.json["verdict"] == "same" and {row["grad_norm"] for row in metrics(tmp_path / "run")} == {0}


def test_cut_replies_teach_nothing_when_masked(task, tmp_path):
    assert snug(*task("grpo", "run", "--mask-truncated")).code == 0
    all_cut = [row for row in metrics(tmp_path / "run") if row["truncated"] == 1]
    assert all_cut and not any(row["useful_groups"] or row["grad_norm"] for row in all_cut)


@pytest.mark.parametrize(("returned", "cause"), [("nan", "gave nan"), ("words", "raised ValueError")])
def test_a_failing_reward_loses_nothing_and_may_be_mended(task, tmp_path, monkeypatch, returned, cause):
    assert snug(*task("grpo", "unbroken", reward="flaky")).code == 0
    broken, real = tmp_path / "rewards.py.broken", Engine.step

    def step(engine, batch, number, rate):
        if number == 3 and engine.recipe.group_size:
            broken.write_text(returned)
        return real(engine, batch, number, rate)

    with monkeypatch.context() as patch:
        patch.setattr(Engine, "step", step)
        found = snug(*task("grpo", "run", reward="flaky"))
    assert (
        found.code == 2
        and cause in found.err
        and "prompts.jsonl, line" in found.err.replace("l line", "l, line")
    )
    assert checkpoints(tmp_path / "run")[-1].name.endswith("3")
    rewards = tmp_path / "rewards.py"
    rewards.write_text(rewards.read_text().replace(".broken", ".mended"))
    assert "flaky changed after step 3" in snug(*task("grpo", "run", reward="flaky")).err
    assert_identical(tmp_path / "run", tmp_path / "unbroken")


def test_a_changed_reward_is_refused_until_the_offered_command_is_run(task, tmp_path):
    assert snug(*task("grpo", "run", "--until-step", 2)).code == 0
    assert "--reward was vowels, not short" in snug(*task("grpo", "run", reward="short")).err
    assert "--reward-weights was 1.0, not 2.0" in snug(*task("grpo", "run", "--reward-weights", 2)).err
    rewards = tmp_path / "rewards.py"
    rewards.write_text(rewards.read_text().replace("/ 8", "/ 4"))
    refused = snug(*task("grpo", "run"))
    assert refused.code == 2 and "has changed" in refused.err
    assert snug(*shlex.split(refused.err.splitlines()[-1])[1:]).code == 0
    assert (
        "vowels changed after step 2"
        in json.loads((tmp_path / "run/run.json").read_text())["reasons"]["reward"]
    )


@pytest.mark.parametrize("method", ["dpo", "grpo"])
def test_killed_and_resumed_equals_unbroken(task, tmp_path, method):
    flags = ["--save-every", 2, "--beta", 0.1]
    assert snug(*task(method, "unbroken", *flags)).code == 0
    command = task(method, "run", *flags)
    assert (
        finish(
            start(
                snug_main,
                command,
                tmp_path / "log",
                kill_in_step,
                4,
            )
        )
        == -9
    )
    # A flag that is left out keeps the run's value.
    assert "from step 2" in snug(*task(method, "run")).err
    assert_identical(tmp_path / "run", tmp_path / "unbroken")
    drawn = [[row.get("rollout") for row in metrics(tmp_path / each)] for each in ("run", "unbroken")]
    assert drawn[0] == drawn[1]


def test_neither_the_processes_nor_the_micro_batch_change_what_is_learned(task, tmp_path):
    cases = {"dpo": ("dpo", "--batch-size", 3), "grpo": ("grpo", "--beta", 0.1), "sharded": ("dpo", "--full")}

    def command(name, out, *flags):
        method, *own = cases[name]
        return task(method, f"{name}-{out}", "--until-step", 3, *own, *flags)

    two = [
        command(name, "two", "--micro-batch", 1, "--shard" if name == "sharded" else "--no-shard")
        for name in cases
    ]
    in_processes(2, tmp_path, run_commands, *two)
    for name in cases:
        assert snug(*command(name, "one")).code == 0
        assert_close(tmp_path / f"{name}-two", tmp_path / f"{name}-one")


@pytest.mark.parametrize("method", ["dpo", "grpo"])
@pytest.mark.parametrize("family", ["qwen3", "lfm2"])
def test_four_bits_streamed_equal_four_bits_resident(task, tmp_path, method, family):
    model = tmp_path / family
    write_model(model, family) if family == "qwen3" else tiny_model(model, family)
    for offload in ("none", "disk"):
        flags = ["--base-dtype", "nf4", "--offload", offload, "--until-step", 2, "--max-tokens", 4]
        assert snug(*task(method, offload, *flags, model=model)).json["step"] == 2
    assert_identical(tmp_path / "none", tmp_path / "disk")
    assert all(row["grad_norm"] > 0 for row in metrics(tmp_path / "disk"))


def test_conversations_then_preferences_then_rewards_is_three_commands(chat_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    said = write_rows(
        tmp_path / "said.jsonl", [{"prompt": row["prompt"], "answer": "4"} for row in pair_rows()]
    )
    flags, model = ["--steps", 3, "--max-tokens", 4, "--json"], chat_model
    for stage in ([said], [write_pairs(tmp_path)], [said, "--reward", "number"]):
        model = snug("tune", model, *stage, *flags).json["path"]
    assert model == "runs/tune-dpo-grpo" and in_transformers(f"{model}/export")


def test_prompts_are_read_as_people_save_them(chat_model, tmp_path):
    rewards, asked = write_prompts(tmp_path)[1], [row["prompt"] for row in pair_rows(8)]
    (tmp_path / "lines.txt").write_text("\n\n".join(asked))
    files = [
        tmp_path / "lines.txt",
        save(tmp_path / "table.csv", [{"Question": each, "Level": 1} for each in asked]),
        save(tmp_path / "turns.jsonl", [{"prompt": turns(each)} for each in asked]),
        save(tmp_path / "messages.json", [{"messages": turns(each)} for each in asked]),
        save(tmp_path / "text.parquet", [{"text": each} for each in asked]),
    ]
    found = [
        snug("tune", chat_model, each, "--reward", f"{rewards}:short", "--preview", "--json").json
        for each in files
    ]
    assert all(each["examples"] == 8 and each["samples"] == found[0]["samples"] for each in found)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--method", "grpo"], "Add --reward"),
        (["--reward", "number"], "has only prompts"),
        (["--reward", "missing.py:score"], "does not exist"),
        (["--reward", "exact", "--reward-weights", 1, 2], "one weight for each"),
        (["--reward", "exact", "--batch-size", 12], "groups of 8"),
        (["--reward", "exact", "--shard"], "--shard is not for --method grpo"),
        (["--reward", "exact", "--method", "dpo"], "--reward is not for --method dpo"),
        (["--method", "sft", "--beta", 0.1], "--beta is not for"),
        (["--method", "dpo", "--beta", 0], "would learn nothing"),
    ],
)
def test_a_wrong_command_is_refused_before_training(chat_model, tmp_path, flags, said):
    found = snug("tune", chat_model, write_prompts(tmp_path)[0], "--out", tmp_path / "run", *flags)
    assert found.code == 2 and said in found.err and not (tmp_path / "run/run.json").exists()
