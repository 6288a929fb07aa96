"""`eval --data`, against transformers."""

import json
import shlex

import pytest
import torch
from chat_support import tokenizer_with
from models import reference_model, write_rows
from support import prose, snug
from transformers import AutoTokenizer

import snuglm

PROMPTS = prose(3, 8).splitlines()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("model")


@pytest.fixture(scope="module")
def model(folder):
    return reference_model(folder, tokenizer=tokenizer_with("plain"))


@pytest.fixture
def rows(tmp_path):
    rows = [{"ask": text, "want": text.split()[1], "id": at} for at, text in enumerate(PROMPTS)]
    return [write_rows(tmp_path / "rows.jsonl", rows), "--prompt-field", "ask", "--reply-field", "want"]


def test_the_loss_and_the_replies_are_transformers(model, folder, rows, tmp_path):
    out, tokenizer = tmp_path / "replies.jsonl", AutoTokenizer.from_pretrained(folder)
    flags = ["--max-tokens", 4, "--limit", 6, "--dtype", "fp32", "--out", out, "--json"]
    found = snug("eval", folder, "--data", *rows, *flags).json
    lines, nats = [json.loads(line) for line in out.read_text().splitlines()], []
    for line in lines:
        turns = [{"role": "user", "content": line["ask"]}, {"role": "assistant", "content": line["want"]}]
        prompt = tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True)["input_ids"]
        whole = torch.tensor(tokenizer.apply_chat_template(turns)["input_ids"][:-1])
        losses = torch.nn.functional.cross_entropy(
            model(whole[None]).logits[0, :-1], whole[1:], reduction="none"
        )
        nats += losses[len(prompt) - 1 :].tolist()
        reply = model.generate(torch.tensor([prompt]), max_new_tokens=4, do_sample=False)[0, len(prompt) :]
        assert line["reply"] == tokenizer.decode(reply, skip_special_tokens=True)
    assert [line["id"] for line in lines] == list(range(6))
    assert found["loss"] == pytest.approx(sum(nats) / len(nats), rel=1e-4)
    assert (found["examples"], found["metrics"], found["stopped"]) == (6, {"exact": 0}, 0)


def test_a_model_is_the_same_as_itself_by_a_users_metric(model, folder, rows, tmp_path):
    (tmp_path / "my.py").write_text("def number_of(reply, row):\n    return row['id']\n")
    metrics = [f"{tmp_path}/my.py:number_of", "contains"]
    found = snuglm.evaluate(
        folder,
        data=rows[0],
        prompt_field="ask",
        reply_field="want",
        against=folder,
        metric=metrics,
        max_tokens=2,
    )
    assert found.metrics == found.against.metrics == {"number_of": 3.5, "contains": 0}
    assert found.verdict == "same"


def test_out_never_replaces_a_file_of_the_users(model, folder, rows):
    before = rows[0].read_bytes()
    refused = snug("eval", folder, "--data", *rows, "--out", rows[0])
    assert refused.code == 2 and "Choose another --out" in refused.err and rows[0].read_bytes() == before


def test_unknown_columns_get_a_command_that_works(model, folder, rows):
    refused = snug("eval", folder, "--data", rows[0], "--max-tokens", 1)
    assert refused.code == 2
    assert snug(*shlex.split(refused.err.strip().splitlines()[-1])[1:]).code == 0
