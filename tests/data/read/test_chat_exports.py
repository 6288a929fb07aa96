"""Each service's export of the same chat gives the same messages, and names the rest."""

import gzip
import json
import random

import pytest
from reading_support import as_jsonl, as_zip, refusal, survey, texts, write, write_tree

from snuglm.data.read.formats.chats.messages import ATTACHMENT, REASONING, SERVICE_MESSAGE, TOOL_USE
from snuglm.data.read.formats.json_paths import key_paths
from snuglm.data.read.log import ReadLog
from snuglm.data.read.readers import read_documents

FIRST, SECOND = SAID = ["Café at six? 🙂", "Yes: tea & cake\nfor two"]
TELEGRAM = {
    "name": "Walkers",
    "messages": [
        {"id": 1, "type": "service", "actor": "A", "action": "create_group", "text": ""},
        {"id": 2, "type": "message", "from": "A", "text": FIRST},
        {"id": 3, "type": "message", "from": "B", "photo": "photos/1.jpg", "text": ""},
        {"id": 4, "type": "message", "from": "B", "text": ["Yes: ", {"type": "bold", "text": SECOND[5:]}]},
    ],
}
SLACK = [
    {"type": "message", "subtype": "channel_join", "ts": "1.0", "text": "<@U1> has joined the channel"},
    {"type": "message", "ts": "2.0", "text": FIRST, "files": [{"name": "map.png"}]},
    {"type": "message", "ts": "3.0", "text": "Yes: <https://example.org|tea> &amp; cake\nfor two"},
]
DISCORD = [
    {"ID": 1, "Timestamp": "2024-05-01 10:00:00", "Contents": FIRST, "Attachments": ""},
    {"ID": 2, "Timestamp": "2024-05-01 10:01:00", "Contents": SECOND, "Attachments": "map.png"},
]
MESSENGER = {
    "participants": [{"name": "A"}],
    "messages": [
        {"sender_name": "A", "timestamp_ms": 3, "content": FIRST.encode().decode("latin-1")},
        {"sender_name": "A", "timestamp_ms": 2, "content": "A sent an attachment.", "share": {"link": "x"}},
        {"sender_name": "A", "timestamp_ms": 2, "content": "A called you.", "call_duration": 0},
        {"sender_name": "A", "timestamp_ms": 1, "content": SECOND},
    ],
}


def node(parent, role, *parts, kind="text"):
    return {
        "parent": parent,
        "message": {"author": {"role": role}, "content": {"content_type": kind, "parts": parts}},
    }


CHATGPT = {
    "mapping": {
        "root": {"parent": None, "message": None},
        "reply": node("tool", "assistant", SECOND + " \ue200cite\ue202turn0search1\ue201"),
        "system": node("root", "system", ""),
        "ask": node("system", "user", {"asset_pointer": "file-1"}, FIRST),
        "thought": node("ask", "assistant", kind="thoughts"),
        "tool": node("thought", "tool", "Opening hours"),
        "retried": node("ask", "assistant", "No."),
    },
    "current_node": "reply",
}
BLOCKS = [{"type": "thinking", "thinking": "Hm."}, {"type": "tool_use"}, {"type": "text", "text": SECOND}]
CLAUDE = [
    {"uuid": "0", "chat_messages": []},
    {
        "chat_messages": [
            {"sender": "human", "text": FIRST, "attachments": [{"extracted_content": "Menu"}]},
            {"sender": "assistant", "text": "Hm. " + SECOND, "content": BLOCKS},
        ]
    },
]
EXPORTS = {
    "telegram": (TELEGRAM, {SERVICE_MESSAGE, ATTACHMENT}),
    "telegram account": (
        {
            "about": "Your data.",
            "contacts": {"list": [{"first_name": "A", "phone_number": "1"}] * 1500},
            "chats": {"about": "Chats.", "list": [{"messages": TELEGRAM["messages"][:2]}]},
            "left_chats": {"list": [{"messages": TELEGRAM["messages"][2:]}]},
        },
        {SERVICE_MESSAGE, ATTACHMENT},
    ),
    "slack": (SLACK, {SERVICE_MESSAGE, ATTACHMENT}),
    "discord package": (DISCORD, {ATTACHMENT}),
    "discord exporter": (
        {
            "guild": {"id": "1"},
            "channel": {"id": "2"},
            "messages": [
                {"type": "GuildMemberJoin", "content": "Joined the server."},
                {"type": "Default", "content": FIRST},
                {"type": "Reply", "content": SECOND, "embeds": [{"title": "Map"}]},
            ],
        },
        {SERVICE_MESSAGE, ATTACHMENT},
    ),
    "messenger": (MESSENGER, {SERVICE_MESSAGE, ATTACHMENT}),
    "messenger encrypted": (
        {
            "participants": ["A"],
            "messages": [{"senderName": "A", "text": text, "media": [1]} for text in SAID],
        },
        {ATTACHMENT},
    ),
    "chatgpt": ([CHATGPT], {ATTACHMENT, REASONING, TOOL_USE, "a message that an edit or a retry replaced"}),
    "chatgpt, one": (CHATGPT, {ATTACHMENT}),
    "claude": (CLAUDE, {ATTACHMENT, REASONING, TOOL_USE}),
}


@pytest.mark.parametrize("service", EXPORTS)
def test_an_export_gives_its_messages_however_it_was_saved(tmp_path, service):
    export, left_out = EXPORTS[service]
    readable = json.dumps(export, indent=1, ensure_ascii=False)
    forms = {
        "a.json": json.dumps(export),
        "b.json": readable.replace("\n", "\r\n").encode("utf-16"),
        "c.txt": "\ufeff" + readable,
        "d.json.gz": gzip.compress(readable.encode()),
    }
    for name, content in forms.items():
        assert texts(write(tmp_path / name, content)) == SAID, name
    assert left_out <= reasons(tmp_path / "a.json")


def reasons(path):
    list(read_documents([str(path)], log=(log := ReadLog())))
    return set(log.reasons)


@pytest.mark.parametrize(
    "stamp",
    [
        "5/1/24, 6:02\u202fPM - ",
        "01/05/2024 18:02 - ",
        "01/05/2024\xa018:02\xa0-\xa0",
        "01.05.24, 18:02 - ",
        "1/5/24, 6:02 p.\xa0m. - ",
        "2024/5/1 下午6:02 - ",
        "2024. 5. 1. 오후 6:02 - ",
        "[01/05/2024, 18:02:11] ",
        "[5/1/24, 6:02:11\u202fPM] ",
        "[1.5.2024 klo 18.02.11] ",
    ],
)
def test_whatsapp_in_any_region(tmp_path, stamp):
    lines = ['A created group "Walk: Sunday"', f"A: {FIRST}", "+44 7700 900000: <Media omitted>"]
    lines += ["B: \u200eimage omitted", "B: This message was deleted", "B: \u200e<attached: 1.jpg>"]
    lines += [f"B: IMG-20240501-WA0001.jpg (Datei angehängt)\n{SECOND} <This message was edited>"]
    path = write(tmp_path / "a.txt", "".join(f"{stamp}{line}\r\n" for line in lines))
    assert texts(path) == SAID
    assert {ATTACHMENT, SERVICE_MESSAGE} <= reasons(path)


@pytest.mark.parametrize(
    "log",
    [
        "[2024-05-01 18:02:11] worker: started\n",
        "01/05/2024 18:02 - INFO: started\n",
        "01/05/2024 18:02 - Rain all day.\n",
        "01/05/2024 18:02 - Rain all day.\nNote: stayed in.\n",
    ],
)
def test_logs_and_diaries_are_not_chats(tmp_path, log):
    assert texts(write(tmp_path / "a.txt", log * 3)) == [log * 3]


def test_telegram_as_html(tmp_path):
    messages = "".join(
        f'<div class="message default"><div class="from_name">A</div><div class="text">\n{text}\n</div></div>'
        for text in (FIRST, "Yes: <strong>tea</strong> &amp; cake<br>for two")
    )
    page = (
        f'<html><head><title>Exported Data</title></head><div class="message service">1 May</div>{messages}'
    )
    files = {"messages.html": page, "css/style.css": "p{}", "js/script.js": "run()"}
    assert texts(write_tree(tmp_path, files)) == SAID


PEOPLE = [{"real_name": "Some One", "title": "Head of walks", "email": "one@example.org"}]
TREES = {
    "slack": {"general/2024-05-01.json": SLACK, "users.json": PEOPLE, "channels.json": PEOPLE},
    "chatgpt": {"conversations.json": [CHATGPT], "user.json": PEOPLE[0], "chat.html": "<p>Again</p>"},
    "claude": {"conversations.json": CLAUDE, "users.json": PEOPLE, "projects.json": PEOPLE},
    "discord": {"Messages/c1/messages.json": DISCORD, "Messages/index.json": {}, "Account/user.json": PEOPLE},
    "meta": {"your_instagram_activity/messages/inbox/a_1/message_1.json": MESSENGER, "ads/seen.json": PEOPLE},
}


@pytest.mark.parametrize("service", TREES)
def test_a_whole_export_gives_the_messages_and_names_the_other_files(tmp_path, service):
    files = {name: json.dumps(content) for name, content in TREES[service].items()}
    for source in (write_tree(tmp_path / "tree", files), write(tmp_path / "a.zip", as_zip(files))):
        documents, skipped, _ = survey(source)
        assert documents == SAID
        assert all("chat export" in skipped[name] for name in list(files)[1:])


def test_flags_still_choose_another_column_or_the_plain_text(tmp_path):
    path = write(tmp_path / "a.json", json.dumps(TELEGRAM))
    assert texts(path, text_field="from") == ["A", "B", "B"]
    assert texts(path, text_field="text", json_key="messages") == SAID
    assert texts(path, records=False) == [json.dumps(TELEGRAM)]


def test_a_dataset_with_messages_is_not_an_export(tmp_path):
    rows = [{"text": text, "messages": [{"from": "human", "text": "Hello"}]} for text in SAID]
    assert texts(write(tmp_path / "a.jsonl", as_jsonl(rows))) == SAID
    events = [{"type": "edit", "ts": 1, "text": "Wrote <b>this</b>"}]
    assert texts(write(tmp_path / "b.json", json.dumps(events))) == ["Wrote <b>this</b>"]


def test_an_export_that_breaks_off_stops_the_work(tmp_path):
    write_tree(tmp_path, {"a.json": json.dumps(TELEGRAM)[:-20], "b.txt": "kept"})
    assert "a.json line 1 is not valid JSON" in refusal(tmp_path)


def test_key_paths_agree_with_the_parsed_value_and_survive_any_cut():
    rng = random.Random(0)

    def value(depth):
        if depth == 0 or rng.random() < 0.2:
            return rng.choice(['"x": {', "\\", "]}", 1, None])
        if rng.random() < 0.5:
            return [value(depth - 1) for _ in range(rng.randrange(3))]
        return {key: value(depth - 1) for key in rng.sample("abcd", rng.randrange(4))}

    def paths(item, path):
        for key, inner in item.items() if isinstance(item, dict) else ():
            yield (inner_path := f"{path}.{key}".removeprefix("."))
            yield from paths(inner, inner_path)
        for inner in item if isinstance(item, list) else ():
            yield from paths(inner, path + "[]")

    for _ in range(200):
        text = json.dumps(item := [value(4)], indent=rng.choice([None, 1]))
        assert key_paths(text) == set(paths(item, ""))
        assert key_paths(text[: rng.randrange(len(text))]) <= key_paths(text)
