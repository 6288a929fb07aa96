"""The three parts of `tune`'s rows."""

import random

import pytest
from chat_support import load
from models import small_tokenizer, write_rows

from snuglm.data.chat.holdout import asked_in, split_data
from snuglm.data.chat.near_duplicates import duplicate_groups

INSTRUCTION = "Read the message below with care, and say which of our teams should answer it. "


def sentence(draw):
    return " ".join("".join(draw.choices("aeioubdklmnrst", k=5)) for _ in range(10))


def copies(text):
    return [text, text.upper() + "!", text.replace(" ", "  ", 3), f"{text} pls", f"x{text[1:]}"]


def parts(tmp_path, prompts, val=()):
    def file(name, texts):
        return write_rows(tmp_path / name, [{"prompt": text, "response": "ok"} for text in texts])

    data = load(file("rows.jsonl", prompts), val=[file("val.jsonl", val)] if val else ())
    split = split_data(data, bool(val), small_tokenizer())
    train, choosing = (
        {asked_in(example, small_tokenizer()).split("\n")[1].removesuffix("<|im_end|>") for example in part}
        for part in (split.train, split.val)
    )
    return split, train, choosing, {(val or prompts)[number] for number in split.judged}


@pytest.mark.parametrize("seed", range(2))
def test_near_duplicates_stay_on_one_side_whatever_the_order(tmp_path, seed):
    draw = random.Random(seed)
    families = [
        [INSTRUCTION + each for each in copies(sentence(draw))[: draw.randint(1, 5)]] for _ in range(110)
    ]
    prompts = [text for family in families for text in family]
    _, *sides = parts(tmp_path, prompts)
    assert sum(map(len, sides)) == len(prompts) and min(map(len, sides)) >= 10
    assert all(any(side >= set(family) for side in sides) for family in families)
    assert list(parts(tmp_path, draw.sample(prompts, len(prompts)))[1:]) == sides


def test_what_val_has_is_not_trained_and_does_not_choose_the_checkpoint(tmp_path):
    draw = random.Random(0)
    prompts = [sentence(draw) for _ in range(100)]
    val = [prompts[0].title(), sentence(draw)]
    _, train, choosing, judged = parts(tmp_path, prompts, val)
    assert judged == set(val) and train | choosing == set(prompts[1:])


def test_a_handful_of_rows_is_all_trained_on(tmp_path):
    prompts = [sentence(random.Random(seed)) for seed in range(8)]
    split, train, _, _ = parts(tmp_path, prompts)
    assert train == set(prompts) and split.judged_are_trained and not split.val_is_held_out


def test_many_copies_that_differ_in_an_id_are_one_group():
    draw = random.Random(0)
    ticket = sentence(draw)
    texts = [f"{ticket} order {draw.randrange(10**6)}" for _ in range(30)] + [
        sentence(draw) for _ in range(90)
    ]
    assert len(set(duplicate_groups(120, texts.__getitem__))) == 91
    assert len(set(duplicate_groups(120, texts.__getitem__, lambda at: at % 2))) > 110


def test_repeated_rows_leave_enough_distinct_ones_to_judge(tmp_path):
    prompts = [sentence(random.Random(seed)) for seed in range(100)]
    assert len(parts(tmp_path, prompts + prompts[:30] * 9)[3]) >= 24


def test_sums_that_differ_in_a_digit_are_not_duplicates():
    sums = [f"What is {one} + {other}?" for one in range(10, 40) for other in range(10, 30)]
    assert len(set(duplicate_groups(len(sums), sums.__getitem__))) > 0.9 * len(sums)
