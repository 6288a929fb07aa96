"""Whatever is in a row is used, or named as left out."""

import json
import random
import shlex

import numpy as np
import pytest
from chat_support import load, reasons, save, shown, tokenizer_with, turns
from models import reference_model, write_rows
from support import snug

import snuglm
from snuglm.config.fields import Fields
from snuglm.config.reading import Reading
from snuglm.core.errors import UserError
from snuglm.data.chat.batches import load_chat_data
from snuglm.data.chat.encoding import Encoding
from snuglm.data.chat.reading import read_conversations
from snuglm.data.chat.summary import Tally

GOOD = {"prompt": "a", "response": "b"}
A_B = "user:a|assistant:[[b|]]"


@pytest.fixture
def read(tmp_path):
    def read(*rows, suffix="jsonl", **options):
        data = load(save(tmp_path / f"rows.{suffix}", list(rows)), template="tools", **options)
        return [shown(example) for example in data.train], data

    return read


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    reference_model(folder)
    return folder


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ({"title": "a", "body": "b"}, "'title', 'body'"),
        ({"question": "a", "answer": None}, "no reply"),
        ({"question": "a"}, "'question'"),
        ({"messages": "hello"}, "list of turns"),
        ({"messages": ["hello"]}, "turn 1"),
        ({"messages": [{"role": "user", "body": "a"}]}, "role, body"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "'narrator'"),
        ({"messages": [{"role": "assistant", "content": "a", "tool_calls": [1]}]}, "with a name"),
        (
            {
                "messages": [
                    *turns("a"),
                    {"role": "assistant", "function_call": {"name": "f", "arguments": "{"}},
                ]
            },
            "JSON",
        ),
        ({"messages": turns([{"type": "image"}], "b")}, "'image'"),
        ({"messages": turns("<image>", "b"), "images": ["a.png"]}, "'images'"),
        ({"messages": turns("a", "b"), "tools": "none that I know"}, "tool definition"),
        ({"input_ids": [1, 2], "labels": [1, 2]}, "Give the text"),
    ],
)
def test_a_bad_row_is_dropped_and_named_with_its_file_and_line(read, row, said):
    examples, data = read(GOOD, row)
    (reason,) = reasons(data, "dropped").values()
    assert examples == [A_B] and data.refusal is None
    assert reason.first.endswith("rows.jsonl line 2") and said in str(reason)


@pytest.mark.parametrize(
    ("name", "text", "lines"),
    [
        ("a.jsonl", 'G\n{"prompt": "a", "resp\nG\nG', [2]),
        ("a.jsonl", '{"prompt": [\nG\nG\noops\nG\n7\nG\n{"prompt', [1, 4, 6, 8]),
        ("a.json", 'G\n{"prompt": "a" "b"}\nG', [2]),
        ("a.csv", "prompt,response\na,b\nx,y,z\na,b\na,b", [3]),
    ],
)
def test_a_line_that_cannot_be_parsed_does_not_stop_the_file(tmp_path, name, text, lines):
    (tmp_path / name).write_text(text.replace("G", json.dumps(GOOD)))
    data = load(tmp_path / name)
    (reason,) = reasons(data, "dropped").values()
    assert (reason.rows, reason.first) == (len(lines), f"{tmp_path / name} line {lines[0]}")
    assert data.summary.trained == text.count("G") + text.count("a,b")


def test_a_file_that_is_mostly_bad_stops_the_command_even_among_good_ones(tmp_path, model):
    good = write_rows(tmp_path / "good.jsonl", [GOOD] * 9)
    bad = write_rows(tmp_path / "bad.jsonl", [GOOD, {"messages": 1}, {"prompt": "a", "response": None}])
    command = ("sft", "--init", model, "--data", good, bad, "--out", tmp_path / "run", "--steps", 1, "--json")
    for refused in (snug(*command), snug(*command, "--preview")):
        assert refused.code == 2 and f"2 of the 3 rows of {bad}" in refused.err and "line 3" in refused.err
    summary = snug(*command, "--skip-bad-rows").json["summary"]
    assert (summary["read"], summary["trained"], summary["dropped"]) == (12, 10, 2)
    assert [reason["first"] for reason in summary["reasons"]] == [f"{bad} line 2", f"{bad} line 3"]


def test_rows_that_are_sound_but_not_for_this_run_do_not_make_a_file_bad(read):
    others = [GOOD | {"label": False}, GOOD | {"image": "a.png"}, GOOD | {"weight": 0}]
    examples, data = read(GOOD, *others * 5)
    assert (examples, data.summary.dropped, data.refusal) == ([A_B], 15, None)


def test_every_column_key_and_part_that_is_not_used_is_named(read):
    messages = [{"role": "user", "content": [{"type": "text", "text": "a", "cache": 1}], "mood": "glad"}]
    _, data = read(
        GOOD | {"Schema": "s", "empty": "", "answer": "c"},
        {"messages": messages + turns("a", "b")[1:], "Schema": "t", "weight": 0.5},
        {"messages": [{"role": "system", "content": "S"}, *turns("a", "b")], "system": "T"},
    )
    left_out = reasons(data, "left out")
    assert [reason.split("'")[1] for reason in left_out] == [
        "Schema",
        "answer",
        "cache",
        "mood",
        "weight",
        "system",
    ]
    assert left_out["the column 'Schema'"].rows == 2


@pytest.mark.parametrize(
    ("suffix", "blanks"),
    [
        ("jsonl", [None, float("nan"), "", " ", [], "nan", "<NA>"]),
        ("csv", ["", " ", "nan", "NaN", "NULL", "null", "NA", "\\N", "#N/A"]),
        ("parquet", [None, "", "nan"]),
    ],
)
def test_a_blank_is_a_blank_however_it_is_spelled(read, suffix, blanks):
    optional = ("input", "system", "history", "tools", "label", "notes")
    rows = [GOOD | dict.fromkeys(optional, blank) for blank in [*blanks, "None", "N/A"]]
    rows += [GOOD | {side: blank} for blank in blanks for side in GOOD]
    examples, data = read(*rows, suffix=suffix)
    assert examples == [A_B] * (len(blanks) + 2) and not reasons(data, "left out")
    assert reasons(data, "dropped")["no prompt or no reply"].rows == 2 * len(blanks)


def test_a_reply_that_may_be_a_word_is_kept_and_named(read):
    examples, data = read({"prompt": "a", "response": "None"}, {"prompt": "a", "response": 0})
    assert examples == ["user:a|assistant:[[None|]]", "user:a|assistant:[[0|]]"]
    assert "'None'" in next(iter(reasons(data, "used")))


MARKERS = [
    {"weight": 0},
    {"weight": "0"},
    {"loss_weight": 0.0},
    {"train": False},
    {"masked": True},
    {"label": False},
]


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "xlsx"])
@pytest.mark.parametrize("marker", MARKERS)
def test_a_marker_against_training_is_obeyed_on_a_row_and_on_a_turn(read, marker, suffix):
    messages = turns("a", "wrong", "c", "d")
    messages[1] |= marker
    examples, data = read({"messages": messages}, {"messages": turns("a", "b")} | marker, suffix=suffix)
    assert examples == ["user:a|assistant:wrong|user:c|assistant:[[d|]]"] and data.summary.dropped == 1


def test_parts_of_a_reply_can_be_marked(read):
    detail = [
        {"begin_offset": 0, "end_offset": 1, "train": False},
        {"begin_offset": 2, "end_offset": 3, "train": True},
    ]
    parts = [{"type": "text", "text": "12", "train": False}, {"type": "text", "text": "34"}]
    examples, _ = read(
        {"messages": [*turns("a"), {"role": "assistant", "content": "1234", "train_detail": detail}]},
        {"messages": turns("a", parts)},
        {"segments": [{"label": False, "text": "12"}, {"label": True, "text": "34"}]},
    )
    assert examples == ["user:a|assistant:12[[34|]]"] * 2 + ["<|endoftext|>12[[34<|endoftext|>]]"]


def test_a_label_among_classes_is_no_verdict(read):
    examples, data = read(*(GOOD | {"label": number} for number in range(3)))
    assert examples == [A_B] * 3 and "the column 'label'" in reasons(data, "left out")


def test_roles_and_labels_as_people_type_them(read):
    typed = [{"Role": "User:", "Content": "a"}, {"role": " ＧＰＴ ", "content": "b"}]
    rows = ({"messages": json.dumps(typed), "Label": label} for label in ("TRUE", "false.", "No", "unsure"))
    examples, data = read(*rows, suffix="csv")
    assert examples == [A_B] * 2 and reasons(data, "left out")["the column 'Label'"].first.endswith("line 5")


def test_steps_are_trained_only_if_all_are_right(read):
    rows = ({"prompt": "a", "completions": ["b", "c"], "labels": [True, last]} for last in (True, False))
    assert read(*rows)[0] == ["user:a|assistant:[[b\nc|]]"]


def test_a_preference_pair_keeps_both_sides_and_only_the_chosen_reply_is_a_target(read, tmp_path):
    rows = [
        {"messages": turns("a", "b", "c"), "chosen": "good", "rejected": "bad", "system": "S"},
        {"chosen": turns("a", "b", "c", "good"), "rejected": turns("a", "b", "c", "bad"), "system": "S"},
    ]
    examples, data = read(*rows)
    assert examples == ["system:S|user:a|assistant:b|user:c|assistant:[[good|]]"] * 2
    assert "rejected side" in next(iter(reasons(data, "left out")))
    for found in read_conversations([str(tmp_path / "rows.jsonl")], Reading(), Fields(), Tally()):
        chosen, rejected = found.conversation.messages, found.conversation.rejected
        assert chosen[:-1] == rejected[:-1] and (chosen[-1].content, rejected[-1].content) == ("good", "bad")
    assert read({"chosen": "Grass is green.", "rejected": "Grass is grey."})[0] == [
        "user:Grass is|assistant:[[ green.|]]"
    ]


DEFINITION = {"name": "tides", "parameters": {"type": "object", "properties": {"port": {"type": "string"}}}}
CALL = {"name": "tides", "arguments": {"port": "Brest"}}
AS_TEXT = {"name": "tides", "arguments": '{"port":"Brest"}'}
ASK, REPLY = turns("a", "b")
TOOL_ROWS = {
    "openai": {
        "messages": [
            ASK,
            {
                "role": "assistant",
                "content": None,
                "tool_calls": [{"id": "1", "type": "function", "function": AS_TEXT}],
            },
            {"role": "tool", "tool_call_id": "1", "content": "High"},
            REPLY,
        ],
        "tools": [{"type": "function", "function": DEFINITION}],
    },
    "older openai": {
        "messages": [
            ASK,
            {"role": "assistant", "function_call": CALL},
            {"role": "function", "name": "tides", "content": "High"},
            REPLY,
        ],
        "functions": [DEFINITION],
    },
    "sharegpt": {
        "conversations": [
            {"from": who, "value": said}
            for who, said in [
                ("human", "a"),
                ("function_call", json.dumps(CALL)),
                ("observation", "High"),
                ("gpt", "b"),
            ]
        ],
        "tools": json.dumps([DEFINITION]),
    },
    "parts": {
        "messages": [
            {"role": role, "content": [{"type": kind, "value": said}]}
            for role, kind, said in [
                ("user", "text", "a"),
                ("assistant", "tool_call", json.dumps(CALL)),
                ("tool", "text", "High"),
                ("assistant", "text", "b"),
            ]
        ],
        "tools": [DEFINITION],
    },
    "anthropic": {
        "messages": turns(
            [{"type": "text", "text": "a"}],
            [{"type": "tool_use", "id": "1", "name": "tides", "input": {"port": "Brest"}}],
            [{"type": "tool_result", "tool_use_id": "1", "content": "High"}],
            [{"type": "text", "text": "b"}],
        ),
        "tools": [{"name": "tides", "input_schema": DEFINITION["parameters"]}],
    },
}


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "xlsx", "parquet"])
@pytest.mark.parametrize("shape", TOOL_ROWS)
def test_tools_in_each_spelling_and_container(read, shape, suffix):
    examples, data = read(TOOL_ROWS[shape], suffix=suffix)
    definitions = json.dumps([{"type": "function", "function": DEFINITION}])
    call = '[[<call>tides {"port": "Brest"}</call>|]]'
    assert examples == [f"tools:{definitions}|user:a|assistant:{call}tool:High|assistant:[[b|]]"]
    assert not reasons(data, "left out")


def test_parquet_does_not_lend_one_call_the_arguments_of_another(read):
    calls = ({"function": {"name": "f", "arguments": {key: 1}}} for key in "xy")
    rows = [{"messages": [ASK, {"role": "assistant", "tool_calls": [call]}]} for call in calls]
    assert read(*rows, suffix="parquet")[0] == read(*rows)[0]


def test_reasoning_in_each_spelling(read):
    rows = [{"messages": [ASK, REPLY | {key: "c"}]} for key in ("reasoning_content", "thinking", "reasoning")]
    parts = [{"type": "thinking", "thinking": "c"}, {"type": "text", "text": "b"}]
    examples, _ = read(*rows, {"messages": turns("a", parts)}, GOOD | {"reasoning": "c"})
    assert examples == ["user:a|assistant:[[<think>c</think>b|]]"] * 5


def test_lists_as_numpy_prints_them(read):
    def array(*items):
        made = np.empty(len(items), object)
        made[:] = items
        return made

    tricky = "it's } {'a' \"b\" array([1], dtype=object)\n\\"
    call = {
        "role": "assistant",
        "content": None,
        "tool_calls": array({"function": CALL}),
        "weight": float("nan"),
    }
    cells = [
        {"messages": str(array(*turns(tricky), call))},
        GOOD | {"history": str(array(array("x", "y"), array("z", "w")))},
    ]
    plain = [
        {"messages": [*turns(tricky), {"role": "assistant", "tool_calls": [{"function": CALL}]}]},
        {"messages": turns("x", "y", "z", "w", "a", "b")},
    ]
    assert read(*cells, suffix="csv")[0] == read(*plain)[0]


def test_each_instance_of_a_task_is_a_conversation(read):
    task = {"instruction": "a", "instances": [{"input": "", "output": "b"}, {"input": "c", "output": "d"}]}
    assert read(task)[0] == [A_B, "user:a\n\nc|assistant:[[d|]]"]


def test_plain_text_is_trained_whole_and_a_reply_in_json_stays_json(read):
    examples, _ = read(
        {"text": "a b", "id": 1}, {"prompt": "a", "output": [{"type": "profile", "text": "b"}]}
    )
    assert examples[0] == "<|endoftext|>[[a b<|endoftext|>]]"
    assert examples[1] == 'user:a|assistant:[[[{"type": "profile", "text": "b"}]|]]'


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "xlsx", "parquet"])
def test_fields_name_nested_and_joined_columns(read, suffix):
    row = {"Schema": "s", "Ask": {"Text": "a", "lang": "en"}, "input": "i", "sql": [{"code": "b"}]}
    fields = {"prompt_field": "schema, ask.text", "reply_field": "sql.0.code", "system": "S"}
    examples, data = read(row, row | {"system": "Own"}, suffix=suffix, **fields)
    assert examples == [f"system:{system}|user:s\n\na|assistant:[[b|]]" for system in ("S", "Own")]
    assert [reason.split()[-1] for reason in reasons(data, "left out")][:2] == ["'ask.lang'", "'input'"]


def test_one_field_alone_and_a_misspelled_one(read):
    assert read({"question": "b", "input": "a"}, reply_field="question")[0] == [A_B]
    assert read({"x": "a", "y": "b"}, text_field="x,y")[0] == [A_B]
    assert "'typo'" in next(iter(reasons(read(GOOD, prompt_field="prompt,typo")[1], "left out")))


def test_rows_without_the_named_columns_keep_their_shape_unless_all_are(read):
    examples, data = read(GOOD, {"x": "a", "y": "b"}, prompt_field="x", reply_field="y")
    assert (examples, data.refusal) == ([A_B] * 2, None)
    assert "'prompt', 'response'" in read(GOOD, prompt_field="typo")[1].refusal.message


def test_a_title_above_a_header_of_named_columns(tmp_path):
    (tmp_path / "rows.csv").write_text("Exported today;by the shop\n\nFrage;Antwort\na;b\n")
    data = load(tmp_path / "rows.csv", template="plain", prompt_field="Frage", reply_field="Antwort")
    assert [shown(example) for example in data.train] == [A_B]


@pytest.mark.parametrize(
    ("name", "row", "flags"),
    [
        ("my rows.jsonl", {"id": "r1", "English text": "Hello", "l'autre $HOME": "Salut"}, []),
        ("rows.jsonl", {"pair": {"en": "Hello", "fr": "Salut"}}, ["--prompt-field", "typo"]),
        ("rows.csv", {"-from, to": "Hello", "a.b": "Salut"}, ["--system=-x y", "--no-gitignore"]),
        ("rows.xlsx", {"dialogue": "Hello", "answer": "Salut"}, ["--memory-limit", "2GiB"]),
        ("rows.jsonl", {"asked": "Hello", "chosen": "Salut", "rejected": "Salut salut"}, []),
    ],
)
def test_the_command_offered_for_unknown_columns_works(tmp_path, model, name, row, flags):
    path = save(tmp_path / name, [row] * 2)
    refused = snug("sft", "--init", model, "--data", path, "--preview", "--context", 99, *flags)
    assert (
        refused.code == 2 and "line" in refused.err.replace("row 2", "line") and list(row)[-1] in refused.err
    )
    program, *arguments = shlex.split(refused.err.splitlines()[-1])
    result = snug(*arguments, "--json").json
    prompt, reply = (span["text"] for span in result["samples"][0])
    assert (program, result["context"], reply) == ("snug", 99, "Salut<|im_end|>") and "Hello" in prompt


def test_python_takes_the_fields_as_keywords(tmp_path, model):
    path = write_rows(tmp_path / "rows.jsonl", [{"x": "a", "y": "b", "z": "c"}])
    flags = {"prompt_field": "x", "reply_field": "y", "system": "S", "steps": 1, "report": [].append}
    result = snuglm.sft(model, path, out=tmp_path / "run", **flags)
    assert result.summary["reasons"][0]["reason"] == "the column 'z'"


def test_a_row_that_needs_a_token_beyond_the_embedding_is_dropped(tmp_path):
    path, tokenizer = (
        write_rows(tmp_path / "rows.jsonl", [GOOD, GOOD | {"prompt": "</think>"}]),
        tokenizer_with("plain"),
    )
    data = load_chat_data([str(path)], [], tokenizer, Encoding(64, embedding_rows=tokenizer.vocab_size - 1))
    assert data.examples == 1 and "'</think>'" in str(*reasons(data, "dropped").values())


def test_no_row_crashes_the_reading_and_every_row_is_counted(tmp_path):
    pick = random.Random(0)
    columns = ["messages", "chosen", "prompt", "completion", "input", "answers", "rejected", "tools"]
    columns += ["history", "instances", "text", "segments", "label", "labels", "completions", "system"]
    columns += ["preferred_output", "reasoning"]
    keys = [*columns, "role", "from", "content", "type", "tool_calls", "function", "name", "arguments"]
    keys += ["weight", "train_detail", "value"]
    leaves = [
        None,
        True,
        0,
        1.5,
        "",
        "a",
        "user",
        "assistant",
        "tool",
        "text",
        "tool_result",
        "[",
        "[]",
        "{}",
        ASK,
        REPLY,
    ]

    def value(depth):
        kind = pick.randrange(4) if depth else 0
        if kind < 2:
            return pick.choice(leaves)
        if kind == 2:
            return [value(depth - 1) for _ in range(pick.randrange(3))]
        return pick.choice([{}, ASK, REPLY]) | {key: value(depth - 1) for key in pick.sample(keys, 2)}

    starts = [{}, GOOD, {"messages": [ASK, REPLY]}, {"chosen": "a b", "rejected": "a c"}]
    rows = [pick.choice(starts) | {key: value(3) for key in pick.sample(columns, 2)} for _ in range(3000)]
    rows += [{"messages": [ASK, value(3), REPLY]} for _ in range(1000)]
    summary = load(write_rows(tmp_path / "rows.jsonl", [GOOD, *rows]), template="tools").summary
    assert summary.read >= len(rows) and min(summary.trained, summary.dropped) > 500
    assert summary.dropped == sum(reason.rows for reason in summary.reasons if reason.outcome == "dropped")


def test_a_file_with_nothing_to_learn_says_why(read):
    with pytest.raises(UserError, match=r"(?s)Nothing is left.*labelled as a bad example.*line 1"):
        read(GOOD | {"kto_tag": False})
