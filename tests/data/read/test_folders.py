"""What is read from a folder, what is left out, and why."""

import builtins
import gzip
import json
import os
import random
import shutil
import subprocess
from pathlib import Path

import pytest
from reading_support import (
    ROWS,
    TEXTS,
    as_csv,
    as_jsonl,
    as_tar,
    as_xlsx,
    as_zip,
    refusal,
    survey,
    texts,
    write,
    write_tree,
)

from snuglm.config.reading import Reading
from snuglm.core.events import silent
from snuglm.data.read.filters import FileFilter
from snuglm.data.read.folders import walk
from snuglm.data.read.log import ReadLog

KEY = "-----BEGIN " + "OPENSSH PRIVATE KEY-----\nQUJDREVGR0hJSktMTU5PUFFSU1RVVldYWVo\n"
WANTED = {
    "README.md": "Read me.\n",
    "src/main.py": "print(1)\n",
    "src/keep.log": "kept\n",
    "Makefile": "all:\n",
}
UNWANTED = {
    ".git/config": ("[core]\n", ".git", "version control"),
    ".gitignore": ("*.log\nbuild/\n", ".gitignore", "version control"),
    "src/.gitignore": ("!keep.log\n", "src/.gitignore", "version control"),
    "debug.log": ("noise\n", "debug.log", ".gitignore"),
    "build/out.txt": ("built\n", "build", ".gitignore"),
    "py311/pyvenv.cfg": ("home = /usr\n", "py311", "virtual environment"),
    "node_modules/a/a.js": ("a()\n", "node_modules", "installed"),
    "first/run.json": ('{"format": "snuglm-run"}', "first", "own output"),
    ".env": ("TOKEN=abc\n", ".env", "secrets"),
    ".env.production": ("TOKEN=abc\n", ".env.production", "secrets"),
    "deploy.txt": (KEY, "deploy.txt", "secrets"),
    "account.json": (json.dumps({"private_key": KEY}), "account.json", "secrets"),
    "paper.pdf": ("%PDF-1.4\n1 0 obj\n", "paper.pdf", "damaged PDF"),
    "paper": ("%PDF-1.4\n1 0 obj\n", "paper", "damaged PDF"),
    "letter.docx": (as_zip({"word/document.xml": "<w/>"}), "letter.docx", "damaged Word"),
    "letter.doc": (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "letter.doc", "Word"),
    "big.jsonl": ("version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "big.jsonl", "git lfs pull"),
    "plugin.xpi": (as_zip({"a.txt": "inside"}), "plugin.xpi", "binary"),
    "cut.txt.gz": (gzip.compress(b"words " * 50)[:-9], "cut.txt.gz", "damaged"),
    "empty.txt": ("\n", "empty.txt", "empty"),
}
CHECKOUT = WANTED | {name: content for name, (content, _, _) in UNWANTED.items()}


@pytest.mark.parametrize("form", ["folder", "zip", "tar"])
def test_a_checkout_gives_its_text_and_a_reason_for_the_rest(tmp_path, form):
    if form == "folder":
        source = write_tree(tmp_path, CHECKOUT)
    else:
        source = write(tmp_path / f"a.{form}", {"zip": as_zip, "tar": as_tar}[form](CHECKOUT))
    documents, skipped, _ = survey(source)
    assert sorted(documents) == sorted(WANTED.values())
    assert skipped.keys() == {shown for _, shown, _ in UNWANTED.values()}
    for _, shown, reason in UNWANTED.values():
        assert reason in skipped[shown]


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@pytest.mark.parametrize("folder", ["", "a"])
def test_ignore_rules_agree_with_git(tmp_path, folder):
    names = [
        f"{where}{name}"
        for where in ("", "a/", "a/b/", "out/", "a/out/", "doc/x/")
        for name in ("n.txt", "t.tmp", "keep.tmp", "top.md", "#h", "s p.txt")
    ]
    rules = "# note\r\n*.tmp\r\n!keep.tmp\r\n/top.md\r\nout/\r\n!out/n.txt\r\n"
    rules += "doc/**/n.txt\r\n\\#h\r\na/b/s p.txt\r\n[\r\n!\r\n"
    write_tree(
        tmp_path, {name: name for name in names} | {".gitignore": rules, "a/.gitignore": "/n.txt\n!t.tmp\n"}
    )
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    listing = ["git", "ls-files", "--others", "--exclude-per-directory=.gitignore", "-z", folder or "."]
    listed = subprocess.run(listing, cwd=tmp_path, check=True, capture_output=True, text=True).stdout
    assert sorted(texts(tmp_path / folder)) == sorted(set(listed.split("\0")) & set(names))
    assert len(texts(tmp_path, gitignore=False)) == len(names)


def drawn_rules(draw):
    def rule():
        parts = draw.choices(["a", "b", "*", "*", "**", "*.py", "n.txt", "c*"], k=draw.choice([1, 1, 2, 3]))
        return draw.choice(["", "", "!", "/", "!/"]) + "/".join(parts) + draw.choice(["", "", "/", " ", "/ "])

    return [rule() for _ in range(draw.randint(1, 4))]


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_drawn_rules_leave_what_git_leaves(tmp_path):
    folders = ("", "a/", "a/b/", "b/", "b/a/", "x.py/", "a/b/c/")
    names = {where + name for where in folders for name in ("n.txt", "m.py", "c.md")}
    write_tree(tmp_path, {name: name for name in names})
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    draw = random.Random(0)

    def by_git(*flags):
        listing = subprocess.check_output(["git", "ls-files", "--others", *flags], cwd=tmp_path, text=True)
        return set(listing.split()) & names

    def by_us():
        found = walk(str(tmp_path), FileFilter.of(Reading()), {}, ReadLog(silent))
        return {Path(path).relative_to(tmp_path).as_posix() for path, _ in found}

    for _ in range(100):
        outer, inner = drawn_rules(draw), drawn_rules(draw)
        write_tree(tmp_path, {".gitignore": "\n".join(outer), "a/.gitignore": "\n".join(inner)})
        assert by_us() == by_git("--exclude-per-directory=.gitignore"), (outer, inner)


@pytest.mark.parametrize("form", ["folder", "zip"])
def test_one_kind_of_file_is_kept_at_every_depth(tmp_path, form):
    rules, files = ("*", "!*/", "!*.py"), {name: name for name in ("a.py", "a.md", "b/c/d.py", "b/e.md")}
    for at, (more, reading) in enumerate([({".gitignore": "\n".join(rules)}, {}), ({}, {"exclude": rules})]):
        if form == "zip":
            source = write(tmp_path / f"{at}.zip", as_zip(files | more))
        else:
            source = write_tree(tmp_path / str(at), files | more)
        assert sorted(texts(source, **reading)) == ["a.py", "b/c/d.py"]


@pytest.mark.parametrize("named", ["data", "data/raw"])
@pytest.mark.parametrize("rule", ["data/", "data/*", "/data"])
def test_an_ignored_folder_is_read_when_it_is_named(tmp_path, rule, named):
    files = {".git/HEAD": "x", ".gitignore": f"{rule}\n*.txt", "data/raw/a.txt": "wanted"}
    write_tree(tmp_path, files)
    assert texts(tmp_path / named) == ["wanted"]


@pytest.mark.parametrize("rules", ["data/ !data/keep/", "/* !/data/keep", "data/** !data/keep/**"])
def test_the_other_rules_hold_in_a_folder_that_is_let_in_again(tmp_path, rules):
    files = {".git/HEAD": "x", ".gitignore": "\n".join([*rules.split(), "*.log"])}
    write_tree(tmp_path, files | {"data/keep/a.txt": "wanted", "data/keep/b.log": "private"})
    assert texts(tmp_path / "data/keep") == ["wanted"]


@pytest.mark.parametrize("source", [".", "../notes", "{}/notes"])
@pytest.mark.parametrize("patterns", [("/.*", "/old"), ("/*", "!/src")])
def test_an_anchored_exclude_is_of_the_source_however_it_is_typed(tmp_path, monkeypatch, patterns, source):
    monkeypatch.chdir(write_tree(tmp_path / "notes", {"src/a.txt": "kept", "old/b.txt": "no", ".c": "no"}))
    assert texts(source.format(tmp_path), exclude=patterns) == ["kept"]


def test_an_excluded_path_is_left_out_even_if_the_shell_names_it(tmp_path, monkeypatch):
    write_tree(tmp_path / "notes", {"final/a.txt": "kept", "drafts/old/b.txt": "dropped"})
    monkeypatch.chdir(tmp_path)
    assert texts("notes/drafts", "notes/final", exclude=("notes/drafts",)) == ["kept"]


@pytest.mark.parametrize(
    "pattern", ["drafts", "drafts/", "drafts/*", "*.bak", "./drafts", "notes/drafts", "**/b.*"]
)
def test_exclude(tmp_path, monkeypatch, pattern):
    write_tree(tmp_path / "notes", {"a.txt": "kept", "drafts/b.bak": "dropped"})
    monkeypatch.chdir(tmp_path)
    assert texts("notes", exclude=(pattern, "notes")) == ["kept"]


def test_other_programs_manifests_and_example_settings_are_read(tmp_path):
    files = {"app/manifest.json": '{"format": "web"}', "app/a.js": "a()", ".env.example": "TOKEN="}
    assert sorted(texts(write_tree(tmp_path, files))) == sorted(files.values())


def test_a_secret_is_skipped_even_when_named(tmp_path):
    documents, _, notices = survey(write(tmp_path / ".env", "A=b"), write(tmp_path / "k", KEY))
    assert documents == [] and notices.count("secrets") == 2


@pytest.mark.skipif(os.name == "nt", reason="needs links and named pipes")
def test_links_loops_and_pipes(tmp_path):
    write_tree(tmp_path, {"in/sub/a.txt": "inside", "far/b.txt": "linked", "beside.txt": "not asked for"})
    links = {
        "self": ".",
        "up": "..",
        "sub/back": "..",
        "gone": "missing",
        "ring": "ring",
        "x": "../far",
        "y": "../far",
    }
    for name, target in links.items():
        (tmp_path / "in" / name).symlink_to(target)
    os.mkfifo(tmp_path / "in" / "pipe")
    documents, skipped, _ = survey(tmp_path / "in")
    assert documents == ["inside", "linked"]
    assert skipped.keys() == {"self", "up", "sub/back", "gone", "ring", "y", "pipe"}


def test_unreadable_files_are_skipped_in_a_folder_and_refused_when_named(tmp_path, monkeypatch):
    write_tree(tmp_path, {"a.txt": "open", "locked.txt": "shut", "locked/b.txt": "shut"})

    def denying(real):  # Permissions do not stop root, so chmod would not do.
        def call(path, *rest, **options):
            if os.path.basename(str(path)).startswith("locked"):
                raise PermissionError(13, "Permission denied")
            return real(path, *rest, **options)

        return call

    monkeypatch.setattr(builtins, "open", denying(open))
    monkeypatch.setattr(os, "listdir", denying(os.listdir))
    documents, skipped, _ = survey(tmp_path)
    assert documents == ["open"]
    assert skipped == dict.fromkeys(["locked", "locked.txt"], "cannot be read: Permission denied")
    assert "Permission denied" in refusal(tmp_path / "locked.txt")
    assert "Permission denied" in refusal(tmp_path / "locked")


def test_a_file_that_fails_midway_is_not_passed_off_as_whole(tmp_path):
    write_tree(tmp_path, {"a.txt": "fine", "b.txt.gz": gzip.compress(b"many words\n" * 200_000)[:-20]})
    assert "b.txt.gz" in refusal(tmp_path)


def test_order_does_not_depend_on_the_file_system(tmp_path, monkeypatch):
    names = ["B.txt", "a/z.txt", "a.txt", "c.txt", "é.txt"]
    write_tree(tmp_path, {name: name for name in names})
    listdir = os.listdir
    for reverse in (False, True):
        monkeypatch.setattr(
            os, "listdir", lambda path, reverse=reverse: sorted(listdir(path), reverse=reverse)
        )
        assert texts(tmp_path) == names


def test_json_and_csv_among_code_are_text_unless_asked(tmp_path):
    files = {
        "a.py": "x = 1\n",
        "fixture.csv": as_csv(ROWS, lineterminator="\n"),
        "strings.json": json.dumps(ROWS),
    }
    documents, _, notices = survey(write_tree(tmp_path, files))
    assert documents == list(files.values()) and "--records" in notices
    assert texts(tmp_path, records=True) == ["x = 1\n", *TEXTS, *TEXTS]
    assert texts(tmp_path / "fixture.csv") == TEXTS
    write(tmp_path / "z.jsonl", as_jsonl(ROWS))
    assert texts(tmp_path) == [*files.values(), *TEXTS]


def test_among_notes_only_plain_datasets_are_records(tmp_path):
    files = {
        "a.md": "A note.\n" * 2000,
        "b.csv": "name,town\nAnn Lee,New York\n",
        "c.json": "{oops",
        "d.csv": as_csv(ROWS),
    }
    write(tmp_path / "e.xlsx", as_xlsx(sums=[["month", "total"], [1, 2]]))
    documents, skipped, _ = survey(write_tree(tmp_path, files))
    assert documents == [files["a.md"], files["b.csv"], files["c.json"], *TEXTS]
    assert "--text-field" in skipped["e.xlsx"]


def test_a_dump_from_a_hub_is_records_and_doubt_is_an_error(tmp_path):
    files = {
        "README.md": "Card.\n" * 500,
        "data/train.json": as_jsonl(ROWS),
        "dataset_infos.json": "{}",
        "n.csv": "a,b\n1,2\n",
    }
    documents, skipped, _ = survey(write_tree(tmp_path, files))
    assert documents == [files["README.md"], *TEXTS] and skipped.keys() == {"dataset_infos.json", "n.csv"}
    write(tmp_path / "pairs.jsonl", as_jsonl([{"en": "Good day", "fr": "Bonne nuit"}] * 2))
    assert "en, fr" in refusal(tmp_path) and "--exclude" in refusal(tmp_path)


def test_patterns_and_missing_sources(tmp_path):
    write_tree(tmp_path, {"a.txt": "one", "b.txt": "two", "c.md": "three"})
    assert texts(tmp_path / "*.txt") == ["one", "two"]
    assert "does not exist" in refusal(tmp_path / "a.txt", tmp_path / "typo")
