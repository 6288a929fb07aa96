"""Tiny tasks for DPO and GRPO, and `tune` without a worker process."""

import json
import random

from runs import signal_at

from snuglm.methods import by_command
from snuglm.pipeline import train as supervisor

REWARDS = """
import os

def vowels(reply, row):
    return sum(letter in row["liked"] for letter in reply) / 8

def short(reply, row):
    return -len(reply.encode("ascii", "ignore")) / 40

def flaky(reply, row):
    if os.path.exists(__file__ + ".broken"):
        return float(open(__file__ + ".broken").read())
    return vowels(reply, row)

def constant(reply, row):
    return 0.1
"""


def without_workers():
    """Skips starting a worker, which would import torch again."""
    from snuglm.training.run import run_training

    def launch(command, job, nproc, report, resolved):
        return vars(run_training(by_command()[command], job, resolved, report))

    supervisor.launch = launch


def kill_in_step(step):
    without_workers()
    signal_at("snuglm.training.loop:Loop._step", step)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def _prompts(count, seed):
    draw = random.Random(seed)
    return ["".join(draw.choices("abcdefgh 0123", k=draw.randint(8, 16))).strip() + "?" for _ in range(count)]


def pair_rows(count=60, seed=0):
    draw = random.Random(seed)
    return [
        {
            "prompt": prompt,
            "chosen": "warm bread" + " keys" * draw.randrange(3),
            "rejected": draw.choice(["green boats", "coats"]),
        }
        for prompt in _prompts(count, seed)
    ]


def write_pairs(folder, count=60):
    return write_rows(folder / "pairs.jsonl", pair_rows(count))


def write_prompts(folder, count=40):
    """The prompts, and the file of their rewards."""
    (folder / "rewards.py").write_text(REWARDS)
    rows = [{"prompt": prompt, "liked": "aeiou"} for prompt in _prompts(count, 0)]
    return write_rows(folder / "prompts.jsonl", rows), folder / "rewards.py"
