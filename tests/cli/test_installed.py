import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import snuglm
from snuglm.cli.main import all_commands

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
EXTRAS = PROJECT["optional-dependencies"]


def test_help_and_the_package_import_no_torch():
    script = f"""
import contextlib, sys, snuglm
from snuglm.cli.main import run
run(["--help"]), snuglm.train
for name in {list(all_commands())}:
    with contextlib.suppress(SystemExit):
        run([name, "--help"])
assert "torch" not in sys.modules
"""
    shown = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert shown.returncode == 0, shown.stderr
    assert all(f"usage: snug {name}" in shown.stdout for name in all_commands())


def test_every_public_name_loads():
    assert all(callable(getattr(snuglm, name)) for name in snuglm.__all__)
    with pytest.raises(AttributeError):
        snuglm.nothing  # noqa: B018


def locked(name):
    """The pins of a lock file. An index host or a path is no requirement, and fails to parse."""
    lines = (ROOT / f"lock/{name}.txt").read_text(encoding="utf-8").splitlines()
    return [Requirement(line) for line in lines if not line.startswith("#")]


@pytest.mark.parametrize("name", ["torch", "runtime", "dev"])
def test_the_lock_holds_exact_public_versions_and_no_address(name):
    for pin in locked(name):
        (exact,) = pin.specifier
        assert (exact.operator, pin.url) == ("==", None) and "+" not in exact.version, pin


@pytest.mark.parametrize(("name", "extras"), [("runtime", []), ("dev", list(EXTRAS))])
def test_the_lock_is_within_the_bounds(name, extras):
    pins = locked("torch") + locked(name)
    lines = PROJECT["dependencies"] + [line for extra in extras for line in EXTRAS[extra]]
    for wanted in (Requirement(line) for line in lines if not line.startswith("snuglm")):
        found = [pin for pin in pins if pin.name == canonicalize_name(wanted.name)]
        versions = [exact.version for pin in found for exact in pin.specifier]
        assert versions and all(version in wanted.specifier for version in versions), f"{wanted}: make lock"


def test_the_demo_installs_the_versions_that_are_tested():
    tested = {(pin.name, pin.specifier) for pin in locked("dev")}
    assert {(pin.name, pin.specifier) for pin in locked("runtime")} <= tested


def test_every_library_that_a_user_installs_has_a_lower_bound():
    printed = subprocess.check_output([sys.executable, ROOT / "scripts/lowest_versions.py"], text=True)
    pins = [Requirement(line) for line in printed.splitlines()]
    assert {"torch", "pyarrow"} <= {pin.name for pin in pins}
    assert [pin for pin in pins if [exact.operator for exact in pin.specifier] != ["=="]] == []
