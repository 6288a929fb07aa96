"""Conversation files in every shape, through `snug sft --preview` and into batches."""

from collections import Counter

import pytest
from chat_support import load, reasons, save, turns
from models import reference_model, small_tokenizer, write_rows
from support import snug

from snuglm.core.errors import UserError
from snuglm.data.chat.batches import ChatBatches

PAIRS = [(f'Count, "please"\n\n{n} boats', f"There are {n}.\nNaïve 🎉") for n in range(60)]


def in_parts(text):
    return [{"type": "text", "text": text[:4]}, {"type": "text", "text": text[4:]}]


SHAPES = {
    "messages": lambda q, a: {"messages": turns(q, a), "id": 7},
    "parts": lambda q, a: {"messages": turns(in_parts(q), in_parts(a))},
    "sharegpt": lambda q, a: {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]},
    "alpaca": lambda q, a: {"instruction": q.split("\n\n")[0], "input": q.split("\n\n")[1], "output": a},
    "alpaca without input": lambda q, a: {"instruction": q, "input": "", "output": a, "system": ""},
    "prompt": lambda q, a: {"prompt": q, "completion": a},
    "question": lambda q, a: {"Question": q, "Answer": a},
    "input": lambda q, a: {"input": q, "response": a},
    "inputs": lambda q, a: {"inputs": q, "targets": a},
    "squad": lambda q, a: {"question": q, "answers": {"text": [a, a], "answer_start": [0, 0]}},
    "instances": lambda q, a: {"instruction": q, "instances": [{"input": "", "output": a}]},
    "another name": lambda q, a: {"chat": turns(q, a)},
    "labelled": lambda q, a: {"prompt": q, "completion": a, "label": True},
    "preference": lambda q, a: {"prompt": q, "chosen": a, "rejected": "No."},
    "whole preference": lambda q, a: {"chosen": turns(q, a), "rejected": turns(q, "No.")},
    "transcripts": lambda q, a: {
        "chosen": f"\n\nHuman: {q}\n\nAssistant: {a}",
        "rejected": f"\n\nHuman: {q}\n\nAssistant: No.",
    },
    "sharegpt preference": lambda q, a: {
        "conversations": [{"from": "human", "value": q}],
        "chosen": {"from": "gpt", "value": a},
        "rejected": {"from": "gpt", "value": "No."},
    },
    "openai preference": lambda q, a: {
        "input": {"messages": turns(q)},
        "preferred_output": turns(q, a)[1:],
        "non_preferred_output": turns(q, "No.")[1:],
    },
    "turn lists": lambda q, a: {"prompt": turns(q, a)[:1], "completion": turns(q, a)[1:]},
}


@pytest.fixture
def pairs(tmp_path):
    return write_rows(tmp_path / "pairs.jsonl", [SHAPES["messages"](*pair) for pair in PAIRS])


@pytest.mark.parametrize("shape", SHAPES)
def test_the_same_conversations_give_the_same_tokens_in_every_shape_and_format(tmp_path, shape):
    few = PAIRS[:4]
    expected = load(write_rows(tmp_path / "pairs.jsonl", [SHAPES["messages"](*pair) for pair in few]))
    assert expected.target_tokens == sum(len(small_tokenizer().encode(reply)) + 1 for _, reply in few)
    for suffix in ("jsonl", "json", "csv", "parquet", "xlsx"):
        found = load(save(tmp_path / f"rows.{suffix}", [SHAPES[shape](*pair) for pair in few]))
        assert (found.examples, found.fingerprint) == (len(few), expected.fingerprint), suffix


def test_system_turns_and_history_in_each_spelling(tmp_path):
    shared = [{"from": who, "value": text} for who, text in zip(["human", "gpt"] * 2, "abc7", strict=True)]
    rows = [
        {"messages": [{"role": "system", "content": "S"}, *turns("a", "b"), *turns("c", "7")]},
        {"conversations": shared, "system": "S"},
        {"system": "S", "history": [["a", "b"]], "instruction": "c", "output": 7},
    ]
    examples = load(write_rows(tmp_path / "rows.jsonl", rows)).train
    assert len(examples) == 3 and len({(e.tokens.tobytes(), e.trained.tobytes()) for e in examples}) == 1


def test_long_and_incomplete_conversations_are_counted(tmp_path):
    long = "x" * 200
    rows = [
        {"prompt": q, "response": a} for q, a in (("a", "b"), (long, "b"), ("a", long), ("a", ""), (" ", "b"))
    ]
    data = load(write_rows(tmp_path / "rows.jsonl", rows), 64)
    assert (data.examples, data.summary.dropped, data.summary.cut, data.longest) == (2, 3, 1, 64)
    assert (data.summary.read, data.summary.trained) == (5, 2)
    assert reasons(data, "dropped")["no prompt or no reply"].rows == 2
    assert small_tokenizer().special_ids["<|im_end|>"] != data.train[1].tokens[-1]
    assert all(any(f"line {line}" in notice.text for notice in data.notices) for line in (2, 3, 4))
    with pytest.raises(UserError, match=r"Nothing is left.*--context"):
        load(write_rows(tmp_path / "rows.jsonl", rows[1:2]), 64)


def texts(examples):
    return [example.tokens.tobytes() for example in examples]


def test_validation_depends_on_content_and_is_never_trained_on(tmp_path, pairs):
    rows = [SHAPES["prompt"](*pair) for pair in PAIRS]
    data, repeated = load(pairs), load(write_rows(tmp_path / "twice.jsonl", rows[::-1] * 2))
    assert len(data.val) == 3 and texts(data.val) == texts(repeated.val)
    assert not set(texts(repeated.val)) & set(texts(repeated.train))
    given = load(pairs, val=[write_rows(tmp_path / "val.jsonl", rows[:10])])
    assert (len(given.train), len(given.val)) == (50, 10) and given.fingerprint != data.fingerprint
    with pytest.raises(UserError, match="also in --val"):
        load(pairs, val=[pairs])


def test_the_examples_of_a_split_conversation_stay_on_one_side(tmp_path):
    rows = [{"messages": turns(f"Q{n}", f"A{n}", "More", "Yes")} for n in range(60)]
    data = load(write_rows(tmp_path / "rows.jsonl", rows + rows), template="reasons in the last turn")
    assert (data.summary.trained, data.examples, len(data.val), len(data.train)) == (120, 240, 6, 228)
    assert not set(texts(data.val)) & set(texts(data.train))


def test_each_epoch_visits_every_conversation_once_in_a_new_order(pairs):
    data = load(pairs)
    seen = texts(example for step in range(1, 30) for example in ChatBatches(data, 4, seed=1).batch(step))
    assert Counter(seen[:57]) == Counter(seen[57:114]) == Counter(texts(data.train))
    assert seen[:57] != seen[57:114] and texts(ChatBatches(data, 4, seed=2).batch(1)) != seen[:4]
    assert [len(ChatBatches(data, 4, 1).validation(tokens)) for tokens in (1, 10**6)] == [1, 3]


@pytest.mark.parametrize(
    ("counts", "turns"),
    [
        ((20, 22, 14), (1, 1, 1)),
        ((60, 30, 8, 4), (1, 1, 2, 3)),
        ((80, 30, 2, 1), (1, 1, 2, 1)),
    ],
)
def test_rare_labels_come_more_often_in_each_pass_but_a_lone_row_does_not(tmp_path, counts, turns):
    labels = [label for label, count in zip("abcd", counts, strict=False) for _ in range(count)]
    rows = write_rows(tmp_path / "rows.jsonl", [SHAPES["prompt"](f"Q{n}", a) for n, a in enumerate(labels)])
    data = load(rows, val=[write_rows(tmp_path / "val.jsonl", [SHAPES["prompt"]("other", "a")])])
    each = [times for count, times in zip(counts, turns, strict=True) for _ in range(count)]
    source, wanted = ChatBatches(data, 1, 0, rare_turns=3), dict(zip(texts(data.train), each, strict=True))
    seen = texts(source.batch(step + 1)[0] for step in range(2 * sum(each)))
    assert Counter(seen[: sum(each)]) == Counter(seen[sum(each) :]) == wanted
    assert {row for batch in source.all_once() for row in texts(batch)} == {*wanted, *texts(data.val)}


def test_preview_marks_what_is_trained_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reference_model("model")
    write_rows(tmp_path / "rows.jsonl", [{"prompt": "[red]hi\x1b[2J", "response": "ok 🎉"}])
    command = ("sft", "--init", "model", "--data", "rows.jsonl", "--preview")
    assert "[red]hi\\x1b[2J<|im_end|>\n<|im_start|>assistant\n[[ok 🎉<|im_end|>]]" in snug(*command).out
    result = snug(*command, "--json").json
    assert (result["examples"], result["dropped"], result["truncated"]) == (1, 0, 0)
    assert result["summary"] == {"read": 1, "trained": 1, "cut": 0, "dropped": 0, "reasons": []}
    assert result["target_tokens"] == len(small_tokenizer().encode("ok 🎉")) + 1
    assert result["fingerprint"] == load("rows.jsonl").fingerprint
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "\x1b[1;32mok 🎉<|im_end|>" in snug(*command).out
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "rows.jsonl"]
