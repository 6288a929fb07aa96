"""The report's frame, with parts that misbehave in real processes."""

import getpass
import sys
from pathlib import Path

import psutil
import pytest


@pytest.fixture
def report(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    import device_report

    return device_report


def python(code):
    return lambda trial: trial.say(trial.run(sys.executable, "-c", code))


def test_it_goes_on_past_parts_that_fail_hang_or_raise(report, tmp_path, monkeypatch):
    started = tmp_path / "pid"

    def hanging(trial):
        child = "subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(99)'])"
        note = "print('so far'); open(sys.argv[1], 'w').write(str(child.pid))"
        code = f"import subprocess, sys; child = {child}; {note}; child.wait()"
        with trial.started(sys.executable, "-c", code, started):
            while True:
                if started.exists() and started.read_text():
                    trial.deadline = 0
                trial.check_time()

    parts = {
        "a": report.Part("Crash", 60, python("import sys; sys.exit('no ' + 'kernel')")),
        "b": report.Part("Hang", 60, hanging),
        "c": report.Part("Slow", 0.1, python("import time; time.sleep(99)")),
        "d": report.Part("Bug", 60, lambda trial: 1 / 0),
        "e": report.Part("Sound", 60, python("print('# fine ' + chr(0x4e2d))")),
    }
    monkeypatch.setattr(report, "PARTS", parts)
    out = tmp_path / "report.md"
    monkeypatch.setattr(sys, "argv", ["report", "--out", str(out)])
    assert report.main() == 1
    text = out.read_text("utf-8")
    headings = [line for line in text.splitlines() if line.startswith("## ")]
    outcomes = ["Crash: FAILED", "Hang: TIMED OUT", "Slow: TIMED OUT", "Bug: FAILED", "Sound: ok"]
    assert headings == [f"## {outcome}" for outcome in outcomes]
    assert all(said in text for said in ("no kernel", "\n    so far", "ZeroDivisionError", "    # fine 中"))
    pid = int(started.read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE

    monkeypatch.setattr(sys, "argv", ["report", "e", "--out", str(out)])
    assert report.main() == 0 and "Crash" not in out.read_text("utf-8")


def test_the_whole_has_a_limit_too(report, tmp_path):
    parts = [report.Part(name, 99, python("import time; time.sleep(99)")) for name in "ab"]
    first, second = report.write_report(parts, tmp_path / "report.md", "cpu", 0.2)
    assert first.outcome == second.outcome == "TIMED OUT" and "before this part" in second.text


def test_it_holds_no_secret_and_no_name(report, tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home-folder"))
    monkeypatch.setattr(getpass, "getuser", lambda: "login-name")
    monkeypatch.setenv("HF_TOKEN", "hf_not_for_others")
    code = "import os, pathlib; print(os.getenv('HF_TOKEN'), pathlib.Path.home(), 'pytest-of-Login-Name')"
    (section,) = report.write_report([report.Part("Chatter", 60, python(code))], tmp_path / "r.md", "cpu", 60)
    assert section.text == "None <home> pytest-of-<user>"


def test_another_file_is_not_overwritten(report, tmp_path, monkeypatch):
    (tmp_path / "notes.md").write_text("mine")
    monkeypatch.setattr(sys, "argv", ["report", "--out", str(tmp_path / "notes.md")])
    with pytest.raises(SystemExit):
        report.main()
    assert (tmp_path / "notes.md").read_text() == "mine"
