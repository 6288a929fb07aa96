"""What Windows does differently, imitated on whichever system runs the tests."""

import ast
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path, PureWindowsPath

import psutil
import pytest
from runs import checkpoints, command, has_steps, wait_for
from support import SNUG, snug

import snuglm
from snuglm.cli.console import quoted
from snuglm.core import files
from snuglm.core.errors import SnugError
from snuglm.runtime.parent import PARENT
from snuglm.store import checkpoint_folder

SOURCE = Path(snuglm.__file__).parent


def calls():
    for path in SOURCE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Call):
                yield f"{path.relative_to(SOURCE).as_posix()}:{node.lineno}", ast.unparse(node.func), node


def takes_the_locales_encoding(name, call):
    keywords = {keyword.arg: keyword.value for keyword in call.keywords}
    modes = [
        each.value
        for each in (*call.args, keywords.get("mode"))
        if isinstance(each, ast.Constant) and isinstance(each.value, str)
    ]
    if "encoding" in keywords:
        return False
    if name in ("open", "os.fdopen"):
        return not any("b" in mode for mode in modes)
    if name.endswith(".open"):
        return any(mode in ("r", "w", "a", "x", "r+", "w+") for mode in modes)
    if name.endswith((".read_text", ".write_text")):
        return len(call.args) < (1 if name.endswith(".read_text") else 2)
    return name.startswith("subprocess.") and "text" in keywords


def test_no_call_in_the_source_counts_on_linux():
    faults = []
    for place, name, call in calls():
        if takes_the_locales_encoding(name, call):
            faults.append(f"{place} needs an encoding")
        renames = name in ("os.replace", "os.rename", "shutil.move") or name.endswith(".rename")
        if renames and not place.startswith("core/files.py"):
            faults.append(f"{place} must use core.files.rename")
        if name in ("shlex.quote", "shlex.join") and not place.startswith("config/command_line.py"):
            faults.append(f"{place} must use config.command_line.quoted")
    assert faults == []


def held(monkeypatch, function, refuses):
    """Fail as Windows does while a scanner has a file open."""
    real = getattr(os, function)

    def refusing(*arguments, **options):
        if refuses(Path(arguments[0])):
            error = PermissionError(13, "The file is being used by another process")
            error.winerror = 32
            raise error
        return real(*arguments, **options)

    monkeypatch.setattr(os, function, refusing)


def at_first():
    seen = set()

    def refuses(path):
        first = path not in seen
        seen.add(path)
        return first

    return refuses


def test_a_run_and_its_export_outlast_a_scanner(prose_data, tmp_path, monkeypatch):
    run = tmp_path / "run"
    for function in ("replace", "unlink"):
        held(monkeypatch, function, at_first())
    assert snug(*command(prose_data, run, "--save-every", 1, steps=4)).json["status"] == "done"
    assert sorted(os.listdir(run / "checkpoints")) == ["step-00000003", "step-00000004"]
    for dtype in ("fp32", "bf16"):
        assert (
            snug("export", run, "--out", tmp_path / "model", "--dtype", dtype, "--json").json["dtype"]
            == dtype
        )
    assert not list(tmp_path.rglob("*partial*"))


def test_an_old_checkpoint_that_stays_open_is_pruned_later(tmp_path, monkeypatch):
    kept = checkpoint_folder.CheckpointFolder(tmp_path)
    for step in range(1, 5):
        kept.path(step).mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint_folder, "BRIEF_SECONDS", 0)
        held(patch, "replace", lambda path: path == kept.path(1))
        kept.prune()
    assert kept.steps() == [1, 3, 4]
    kept.prune()
    assert kept.steps() == [3, 4]


def test_a_folder_that_cannot_be_replaced_stays(tmp_path, monkeypatch):
    target = tmp_path / "data"
    target.mkdir()
    (target / "old").touch()
    monkeypatch.setattr(files.rename, "__defaults__", (0,))
    held(monkeypatch, "replace", lambda path: path.name == files.partial_path(target).name)
    with pytest.raises(SnugError, match="Close the program"), files.written_aside(target, folder=True):
        pass
    assert os.listdir(tmp_path) == ["data"] and os.listdir(target) == ["old"]


def test_a_hub_is_given_forward_slashes(prose_data, tmp_path, monkeypatch):
    real = Path.relative_to

    def relative_to(path, *other):
        relative = real(path, *other)
        return PureWindowsPath(relative) if other == (tmp_path / "run",) else relative

    monkeypatch.setattr(Path, "relative_to", relative_to)
    hub = ["--hub", tmp_path / "hub"]
    assert snug(*command(prose_data, tmp_path / "run", *hub, "--until-step", 1)).code == 0
    assert "Restoring step 1" in snug(*command(prose_data, tmp_path / "other", *hub, "--until-step", 2)).err


def test_a_printed_path_suits_the_shell(monkeypatch):
    monkeypatch.setattr(sys, "platform", "linux")
    assert shlex.split(quoted("it's a $run")) == ["it's a $run"]
    monkeypatch.setattr(sys, "platform", "win32")
    assert quoted(r"runs\auto") == r"runs\auto"
    assert quoted(r"C:\my runs\a") == r'"C:\my runs\a"' and quoted("R&D") == '"R&D"'


def test_pipes_carry_utf8_whatever_the_code_page():
    code = """if True:
        import sys
        from snuglm.cli import main
        for stream in (sys.stdin, sys.stdout, sys.stderr):
            stream.reconfigure(encoding="cp1252")
        def run(arguments):
            line = sys.stdin.readline()
            print(len(line), line, end="")
            print(line, end="", file=sys.stderr)
            return 0
        main.run = run
        main.main()
    """
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONIOENCODING"}
    piped = "é中🎉".encode("utf-8-sig")
    done = subprocess.run([sys.executable, "-c", code], input=piped, capture_output=True, env=environment)
    assert (done.stdout.decode(), done.stderr.decode()) == ("3 é中🎉", "é中🎉")


def gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


FOLLOWER = """if True:
    import os, time
    from snuglm.runtime.parent import follow_parent
    follow_parent()
    time.sleep(0.3)
    print(os.getpid(), flush=True)
    time.sleep(99)
"""


def test_a_child_follows_its_parent_through_a_launcher():
    launcher = "import subprocess, sys; subprocess.run([sys.executable, '-c', sys.argv[1]])"
    parent = """if True:
        import subprocess, sys
        from snuglm.runtime.parent import child_environment
        subprocess.run([sys.executable, "-c", *sys.argv[1:]], env=child_environment())
    """
    with subprocess.Popen([sys.executable, "-c", parent, launcher, FOLLOWER], stdout=subprocess.PIPE) as top:
        child = psutil.Process(int(top.stdout.readline()))
        top.kill()
        wait_for(lambda: gone(child), 20)


def test_a_stranger_with_the_parents_id_keeps_no_child_alive():
    with subprocess.Popen(
        [sys.executable, "-c", "import sys; sys.stdin.read()"], stdin=subprocess.PIPE
    ) as other:
        environment = os.environ | {PARENT: str(other.pid)}
        done = subprocess.run(
            [sys.executable, "-c", FOLLOWER], env=environment, capture_output=True, timeout=60
        )
    assert (done.returncode, done.stderr) == (1, b"")


def test_doctors_hung_child_ends_with_its_parent(tmp_path):
    (tmp_path / "stuck.py").write_text(
        "import os, time\ndef hang(path): open(path, 'w').write(str(os.getpid())); time.sleep(99)"
    )
    code = (
        "import sys; from snuglm.perf.doctor.child import Child; Child('stuck', 99).call('hang', sys.argv[1])"
    )
    paths = os.pathsep.join([str(tmp_path), str(SOURCE.parent)])
    pid = tmp_path / "pid"
    with subprocess.Popen(
        [sys.executable, "-c", code, pid], env=os.environ | {"PYTHONPATH": paths}
    ) as parent:
        wait_for(lambda: pid.exists() and pid.read_text())
        child = psutil.Process(int(pid.read_text()))
        parent.kill()
    wait_for(lambda: gone(child), 20)


# Every Python process of the test runs this first.
WINDOWS_LIKE = """if True:
    import os, subprocess, threading
    subprocess.Popen.terminate = subprocess.Popen.kill
    read = os.read
    def checked_read(descriptor, size):
        if descriptor == 0 and threading.current_thread() is not threading.main_thread():
            os._exit(99)
        return read(descriptor, size)
    os.read = checked_read
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs a SIGINT for one process")
def test_workers_start_and_save_where_terminate_kills_and_reading_input_blocks(prose_data, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WINDOWS_LIKE)
    run, scratch = tmp_path / "run", tmp_path / "tëmp files"
    scratch.mkdir()
    environment = {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(SOURCE.parent)]), "TMPDIR": str(scratch)}
    line = [*SNUG, *map(str, command(prose_data, run, "--nproc", 2, "--no-compile", steps=10**6))]
    with subprocess.Popen(line, stdout=subprocess.PIPE, env=os.environ | environment) as parent:
        try:
            wait_for(lambda: has_steps(run, 2) or parent.poll() is not None, 120)
            for folder in scratch.glob("snug-*"):  # As a cleaner of old temporary files would.
                shutil.rmtree(folder)
            parent.send_signal(signal.SIGINT)
            out = parent.communicate(timeout=60)[0]
        finally:
            parent.kill()
    assert parent.returncode == 130 and checkpoints(run)[-1].name == f"step-{json.loads(out)['step']:08}"
