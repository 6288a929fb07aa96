"""The peak is predicted from batches that the run really takes, the heaviest among them."""

import random

import pytest
from chat_support import turns
from feedback import write_pairs, write_rows
from runs import FP32
from support import snug

from snuglm.engine.engine import Engine
from snuglm.plan import usual_step
from snuglm.plan.memory import predict

pytestmark = pytest.mark.usefixtures("in_this_process")


def conversations(folder, system, odd_length):
    """One row has no system message, and a prompt of `odd_length` letters."""
    draw = random.Random(0)

    def asked(count):
        return turns("".join(draw.choices("qzxj", k=count)), "ok")

    rows = [[{"role": "system", "content": system}, *asked(draw.randint(4, 9))] for _ in range(119)]
    return write_rows(folder / "rows.jsonl", [{"messages": row} for row in (*rows, asked(odd_length))])


@pytest.mark.parametrize("sheet", ["a long row", "a row that shares nothing", "pairs"])
def test_it_is_the_peak_of_the_heaviest_step(chat_model, tmp_path, monkeypatch, sheet):
    taken, asked, load, loads = [], [], Engine.load, usual_step.loads

    def spy(batches, *step):
        asked.append((list(batches), step))
        return loads(asked[-1][0], *step)

    monkeypatch.setattr(
        Engine, "load", lambda self, rows, *more: taken.append(rows) or load(self, rows, *more)
    )
    monkeypatch.setattr(usual_step, "loads", spy)
    if sheet == "pairs":
        command = ["tune", chat_model, write_pairs(tmp_path), "--max-tokens", 1]
    else:
        rows = conversations(tmp_path, *(("kv", 70) if sheet == "a long row" else ("kvwy" * 16, 60)))
        val = write_rows(tmp_path / "val.jsonl", [{"messages": turns("a", "b")}])
        command = ["sft", "--init", chat_model, "--data", rows, "--val", val]
    run = snug(*command, "--batch-size", 4, "--epochs", 1, *FP32, "--out", tmp_path / "run", "--json").json

    def texts(batches):
        return {tuple(row.tokens.tobytes() for row in batch) for batch in batches}

    batches, (*step, together) = asked[-1]
    real = [batch for batch in taken if batch[0].trained is not None]  # Not those that time the device.
    assert batches and texts(batches) <= texts(real)
    chosen, every = (loads(each, *step, together) for each in (batches, real))
    assert max(each.tokens for each in chosen) >= 0.95 * max(each.tokens for each in every)
    if sheet != "pairs":  # Scoring takes more than those.
        wanted = max(predict(*step, "fp32", each).peak for each in chosen)
        assert run["predicted_memory_bytes"] == wanted < predict(*step, "fp32").peak
