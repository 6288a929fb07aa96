"""The peak is predicted from batches that the run really takes, the heaviest among them."""

import random

import pytest
from chat_support import turns
from feedback import write_pairs, write_prompts, write_rows
from runs import FP32
from support import snug

from snuglm.engine.engine import Engine
from snuglm.methods.grpo import Grpo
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


@pytest.mark.parametrize("micro_batch", [8, 2])
def test_rewards_take_the_prompts_as_they_come_unless_a_batch_takes_several_passes(
    chat_model, tmp_path, monkeypatch, micro_batch
):
    taken, found, load, peak_loads = [], [], Engine.load, Grpo.peak_loads
    monkeypatch.setattr(
        Engine, "load", lambda self, rows, *more: taken.append((self, rows)) or load(self, rows, *more)
    )
    monkeypatch.setattr(Grpo, "peak_loads", lambda *given: found.append(peak_loads(*given)) or found[-1])
    prompts, rewards = write_prompts(tmp_path)
    flags = ["--reward", f"{rewards}:vowels", "--group-size", 4, "--batch-size", 8, "--max-tokens", 30]
    flags += ["--steps", 4, "--micro-batch", micro_batch, "--out", tmp_path / "run", *FP32]
    assert snug("tune", chat_model, prompts, *flags).code == 0
    held = [ran._dealer.held(ran._dealer.deal(rows)) for ran, rows in taken[-4:]]
    if micro_batch == 8:
        assert max(held) <= max(each.tokens for each in found[-1]) < 1.15 * max(held)
    else:
        assert found[-1] == []
