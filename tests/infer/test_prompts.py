"""`--prompts FILE --out FILE`"""

import json

import pytest
from chat_support import save
from models import reference_model
from runs import finish, signal_at, snug_main, start
from support import snug

ROWS = [{"id": str(n), "question": f"Who paints {n} {'boats ' * (n % 5)}?", "reply": "old"} for n in range(9)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    reference_model(folder)
    return folder


def command(model, folder, name="chat", out="out.jsonl", source="rows.csv"):
    flags = ["--max-tokens", 6, "--dtype", "fp32", "--seed", 5, "--json"]
    return [name, model, "--prompts", save(folder / source, ROWS), "--out", folder / out, *flags]


def lines(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


@pytest.mark.parametrize(("name", "source"), [("chat", "rows.csv"), ("generate", "rows.xlsx")])
def test_each_row_gets_the_reply_that_it_would_get_alone(model, tmp_path, name, source):
    result = snug(*command(model, tmp_path, name, source=source), "--temperature", 0).json
    assert result["rows"] == len(ROWS) and result["tokens_per_second"] > 0
    for row, line in zip(ROWS, lines(tmp_path / "out.jsonl"), strict=True):
        flags = ["--max-tokens", 6, "--dtype", "fp32", "--temperature", 0, "--json"]
        alone = snug(name, model, "--prompt", row["question"], *flags).json["text"]
        assert line == row | {"input_reply": "old", "reply": alone, "stopped": line["stopped"]}


def test_a_killed_job_goes_on_to_the_same_file(model, tmp_path):
    assert snug(*command(model, tmp_path, out="whole.jsonl")).code == 0
    kill = (signal_at, "snuglm.infer.prompts:line_of", 5)
    assert finish(start(snug_main, command(model, tmp_path), None, *kill)) == -9
    with (tmp_path / "out.jsonl").open("ab") as file:
        file.write(b'{"id": "4", "quest')
    assert snug(*command(model, tmp_path)).json["kept"] == 4
    assert (tmp_path / "out.jsonl").read_bytes() == (tmp_path / "whole.jsonl").read_bytes()


def test_nothing_else_is_overwritten_or_continued(model, tmp_path):
    out = tmp_path / "out.jsonl"
    out.write_text("mine\n")
    assert "was not written by this command" in snug(*command(model, tmp_path)).err
    assert out.read_text() == "mine\n"
    out.unlink()
    assert snug(*command(model, tmp_path)).code == 0
    before = out.read_bytes()
    assert "another --temperature" in snug(*command(model, tmp_path), "--temperature", 0.1).err
    again = command(model, tmp_path)
    save(tmp_path / "rows.csv", ROWS[::-1])
    assert "line 1, is not that row" in snug(*again).err and out.read_bytes() == before


def test_lines_of_text_are_prompts_and_unknown_columns_are_named(model, tmp_path):
    (tmp_path / "a.txt").write_text("One\n\nTwo\n")
    flags = ["--out", tmp_path / "out.jsonl", "--max-tokens", 2]
    assert snug("chat", model, "--prompts", tmp_path / "a.txt", *flags).code == 0
    assert [line["prompt"] for line in lines(tmp_path / "out.jsonl")] == ["One", "Two"]
    odd = save(tmp_path / "b.csv", [{"left": "a", "right": "b"}])
    assert (
        "'left', 'right'. Name the prompt's with --prompt-field"
        in snug("chat", model, "--prompts", odd, *flags).err
    )
