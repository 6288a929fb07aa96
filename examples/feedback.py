"""Made-up preference pairs and prompts, and rewards for them.

python examples/feedback.py apologies pairs.jsonl [--rows 300] [--seed 0]
snug tune MODEL sums.jsonl --reward number
snug tune MODEL topics.jsonl --reward examples/feedback.py:brevity
"""

import argparse
import json
import random
from pathlib import Path

THINGS = (
    "bicycle kettle violin lighthouse telescope umbrella compass hammer bridge camera piano tractor anchor "
    "volcano glacier desert harbour library museum bakery castle windmill dolphin camel falcon beetle otter "
    "cactus tulip walnut mushroom lemon carpet candle ladder helmet pillow magnet battery engine rocket "
    "canoe tunnel orchard meadow comet rainbow saddle trumpet wallet mirror barrel chimney fountain"
)
ASKING = (
    "Tell me about the {thing}.",
    "What should a child know about a {thing}?",
    "Explain what a {thing} is like.",
    "Why might someone care about a {thing}?",
    "Write something about a {thing} and a {other}.",
    "How is a {thing} different from a {other}?",
    "My friend asked me about the {thing}. What do I say?",
)
TROUBLES = "is broken|has not arrived|was the wrong size|came without a manual|is scratched|cost too much"
COMPLAINING = (
    "The {thing} that I ordered {trouble}. What now?",
    "My {thing} {trouble}, and I need it by {day}.",
    "Hello, I bought a {thing} on {day} and it {trouble}.",
    "Can you help? Our new {thing} {trouble}.",
)
REMEDIES = (
    "You can send the {thing} back for a refund.",
    "We can send you another {thing} this week.",
    "Please tell us your order number, and we will look into it.",
)
APOLOGIES = ("I'm sorry to hear that.", "I'm so sorry about your {thing}.", "Sorry for the trouble!")
DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
REMARKS = (
    "A {thing} is worth a closer look.",
    "The {thing} is something that many people know.",
    "A {thing} has its own uses and its own story.",
)
PADDING = (
    "It has a long and fascinating history.",
    "There are many different kinds, each with its own unique features.",
    "People all over the world find it interesting for many reasons.",
    "Here are some key points to consider.",
    "It is important to understand how it works.",
)


def _words(draw: random.Random) -> dict[str, str]:
    thing, other = draw.sample(THINGS.split(), 2)
    trouble, day = draw.choice(TROUBLES.split("|")), draw.choice(DAYS.split())
    return {"thing": thing, "other": other, "trouble": trouble, "day": day}


def _filled(draw: random.Random, **texts: str) -> dict[str, str]:
    words = _words(draw)
    return {key: text.format(**words) for key, text in texts.items()}


def apologies(draw: random.Random) -> dict[str, str]:
    """Pairs: the better reply to a complaint says sorry."""
    chosen, rejected = f"{draw.choice(APOLOGIES)} {draw.choice(REMEDIES)}", draw.choice(REMEDIES)
    return _filled(draw, prompt=draw.choice(COMPLAINING), chosen=chosen, rejected=rejected)


def concise(draw: random.Random) -> dict[str, str]:
    """Pairs: the better reply stops after one sentence."""
    rejected = " ".join([draw.choice(REMARKS), *draw.sample(PADDING, draw.randint(1, 3))])
    return _filled(draw, prompt=draw.choice(ASKING), chosen=draw.choice(REMARKS), rejected=rejected)


def sums(draw: random.Random) -> dict[str, str]:
    """Prompts with an answer, for --reward number."""
    had, more, thing = draw.randint(2, 40), draw.randint(2, 9), draw.choice(THINGS.split())
    verb, answer = draw.choice([("gets", had + more), ("loses", had - more)][: 1 + (had > more)])
    return {
        "prompt": f"A shop has {had} {thing}s and {verb} {more}. How many are there now?",
        "answer": str(answer),
    }


def topics(draw: random.Random) -> dict[str, str]:
    """Prompts with no answer, for a reward of your own."""
    return _filled(draw, prompt=draw.choice(ASKING), topic="{thing}")


def brevity(reply: str, row: dict) -> float:
    """A reward: 1 for a whole sentence of ten words that names the topic."""
    closeness = 1 / (1 + abs(len(reply.split()) - 10) / 10)
    return (2 * closeness + (row["topic"] in reply.lower()) + reply.strip().endswith(".")) / 4


TASKS = {task.__name__: task for task in (apologies, concise, sums, topics)}


def rows_of(task: str, count: int, seed: int) -> list[dict[str, str]]:
    draw = random.Random(seed)
    return [TASKS[task](draw) for _ in range(count)]


def write_task(task: str, path: Path, count: int = 300, seed: int = 0) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows_of(task, count, seed)), encoding="utf-8")
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("out", type=Path)
    parser.add_argument("--rows", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    write_task(options.task, options.out, options.rows, options.seed)
