"""Text in the encodings that editors and spreadsheets save."""

import random

import pytest
from reading_support import refusal, survey, texts, write

WESTERN = "“Café” costs £3 – it’s naïve…\nSecond line.\n"
RUSSIAN = "Все счастливые семьи похожи друг на друга, каждая несчастливая семья несчастлива по-своему.\n"
JAPANESE = "吾輩は猫である。名前はまだ無い。\nどこで生れたかとんと見当がつかぬ。\n"


@pytest.mark.parametrize("text", [WESTERN, RUSSIAN, JAPANESE, "Plain.\n"], ids=range(4))
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["bare", "marked"])
def test_unicode_with_and_without_a_mark(tmp_path, text, encoding, mark):
    saved = (mark + text).replace("\n", "\r\n").encode(encoding)
    assert texts(write(tmp_path / "a.txt", saved)) == [text]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", WESTERN),
        ("cp1252", "café"),
        ("cp1252", "En un lugar de la Mancha, de cuyo nombre no quiero acordarme, vivía un señor.\n"),
        ("cp1252", "As armas e os barões assinalados, que da ocidental praia não são.\n"),
        ("cp1252", "Blåbærsyltetøy på brødskiva.\n"),
        ("cp1250", "Litwo! Ojczyzno moja! ty jesteś jak zdrowie. Ile cię trzeba cenić, kto cię stracił.\n"),
        ("cp1250", "Příliš žluťoučký kůň úpěl ďábelské ódy.\n"),
        ("cp1254", "Pijamalı hasta yağız şoföre çabucak güvendi.\n"),
        ("mac-roman", "Longtemps, je me suis couché de bonne heure. Parfois, à peine ma bougie éteinte.\n"),
        ("cp1251", RUSSIAN),
        ("cp932", JAPANESE),
        (
            "gb18030",
            "我们的生活充满了希望，这是一个关于学习和工作的故事。\n他说今天天气很好，大家可以出去走一走。\n",
        ),
    ],
    ids=range(12),
)
def test_a_code_page_is_guessed_and_the_guess_is_reported(tmp_path, encoding, text):
    documents, _, notices = survey(write(tmp_path / "a.txt", text.encode(encoding)))
    assert documents == [text]
    assert encoding in notices and "--encoding" in notices


def test_the_flag_overrides_a_guess_but_not_a_mark(tmp_path):
    path = write(tmp_path / "a.txt", "tőr".encode("cp1250"))
    assert survey(path, encoding="cp1252") == (["tõr"], {}, "")
    assert survey(path, encoding="cp1250") == (["tőr"], {}, "")
    assert texts(write(tmp_path / "b.txt", WESTERN.encode("utf-8-sig")), encoding="cp1250") == [WESTERN]
    assert texts(write(tmp_path / "c.txt", RUSSIAN.encode("utf-16-be")), encoding="utf-16") == [RUSSIAN]
    assert "a.txt line 1" in refusal(path, encoding="utf-8")
    for name in ("klingon", "base64"):
        assert f"--encoding {name}" in refusal(path, encoding=name)


def test_a_declared_encoding_is_believed(tmp_path):
    text = "# -*- coding: koi8-r -*-\nx = 'я'\n"
    assert texts(write(tmp_path / "a.py", text.encode("koi8-r"))) == [text]


def test_the_first_accent_may_come_late(tmp_path):
    text = "plain words\n" * 100_000 + WESTERN
    assert texts(write(tmp_path / "a.txt", text.encode("cp1252"))) == [text]


@pytest.mark.parametrize("lines", [4, 40_000])
def test_damaged_utf8_is_refused_and_not_garbled(tmp_path, lines):
    message = refusal(write(tmp_path / "a.txt", WESTERN.encode() * (lines // 2) + b"bad \xe9 byte\n"))
    assert f"a.txt line {lines + 1}" in message and "--encoding" in message


def test_a_file_cut_within_a_character_loses_only_that(tmp_path):
    documents, _, notices = survey(write(tmp_path / "a.txt", "naïve 猫".encode()[:-1]))
    assert documents == ["naïve "] and "ends within a character" in notices


def test_only_line_ends_change(tmp_path):
    kept = "e\u0301 ﬁ \xa0\t \x0c\u2028\x85\x1b[1m <|endoftext|> \ufeff a stray \0 in a long line of text "
    assert texts(write(tmp_path / "a.txt", f"{kept}\r\n\r{kept}\n\n")) == [f"{kept}\n\n{kept}\n\n"]


@pytest.mark.parametrize(
    "content",
    [
        random.Random(0).randbytes(3000),
        bytes(500),
        bytes(range(256)),
        b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR",
        b"\x01\0\0\0\x02\0" * 99,
        b"\x01\x02a" * 99,
        pytest.param(
            b"\x01\0" * 99, marks=pytest.mark.xfail(reason="chardet reads it as UTF-16", strict=True)
        ),
    ],
    ids=range(7),
)
def test_binary_content_is_skipped_under_any_name(tmp_path, content):
    write(tmp_path / "a.txt", content)
    assert survey(tmp_path)[:2] == ([], {"a.txt": "binary"})


@pytest.mark.parametrize("text", ["\x1b[1mBold\x1b[0m\n", "a ~{<:~} b\n", "GIF89a is a format.\n"])
def test_ascii_is_never_guessed_at(tmp_path, text):
    assert survey(write(tmp_path / "a.txt", text)) == ([text], {}, "")


def test_text_that_turns_binary_is_not_passed_off_as_whole(tmp_path):
    write(tmp_path / "a.txt", b"plain words\n" * 100_000 + random.Random(0).randbytes(300_000))
    assert "a.txt cannot be used: binary" in refusal(tmp_path)
