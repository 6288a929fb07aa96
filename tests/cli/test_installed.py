import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from runs import SMALL

import snuglm
from snuglm.cli.main import COMMANDS

ROOT = Path(__file__).parents[2]


def test_help_and_the_package_import_no_torch():
    script = f"""
import contextlib, sys, snuglm
from snuglm.cli.main import run
run(["--help"]), snuglm.train
for name in {list(COMMANDS)}:
    with contextlib.suppress(SystemExit):
        run([name, "--help"])
assert "torch" not in sys.modules
"""
    shown = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert shown.returncode == 0, shown.stderr
    assert all(f"usage: snug {name}" in shown.stdout for name in COMMANDS)


def test_every_public_name_loads():
    assert all(callable(getattr(snuglm, name)) for name in snuglm.__all__)
    with pytest.raises(AttributeError):
        snuglm.nothing  # noqa: B018


def test_auto_works_from_a_wheel_outside_the_checkout(prose_folder, tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--target",
        tmp_path / "site",
        wheel,
    ]
    subprocess.run(install, check=True, capture_output=True)
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}, "text": True}
    where = subprocess.check_output(
        [sys.executable, "-c", "import snuglm; print(snuglm.__file__)"], **options
    )
    assert Path(where.strip()).is_relative_to(tmp_path)
    line = [tmp_path / "site/bin/snug", "auto", prose_folder, *map(str, SMALL), "--steps", "3", "--json"]
    result = json.loads(subprocess.check_output(line, **options))
    assert (tmp_path / result["export"] / "config.json").is_file() and (tmp_path / result["report"]).is_file()
