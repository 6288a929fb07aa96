"""Freeze a release: store files with its code, then record what its code gives for them.

python tests/release/make.py CHECKOUT            Record expected.json again, after adding a scenario.
python tests/release/make.py CHECKOUT --store    First make stored/, which must not exist.

CHECKOUT holds commit 51377fa. Never record with later code: the tests would compare that code with itself.
"""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
# A tuning run records the absolute path of its base.
WORKPLACE = Path("/tmp/snuglm-release")
# Runs record the machine's name too. Python runs this in every process, workers included.
ANONYMOUS = "from snuglm.runtime.hardware import Hardware\nHardware.signature = 'a CPU'\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--store", action="store_true")
    options = parser.parse_args()
    checkout = options.checkout.resolve()
    if not (checkout / "src/snuglm").is_dir():
        parser.error(f"{checkout} is not a checkout of snuglm.")
    if options.store and (HERE / "stored").exists():
        parser.error(f"{HERE / 'stored'} exists. Drop --store: what a release stored is never made again.")
    with tempfile.TemporaryDirectory() as startup:
        if options.store:
            Path(startup, "sitecustomize.py").write_text(ANONYMOUS)
            call("store", checkout, startup)
    call("record", checkout)


def call(function, checkout, *more_paths):
    """Call a function of this file in a process that imports the checkout's `snuglm` and `support`."""
    paths = [checkout / "src", checkout / "tests", HERE.parent, *more_paths]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths)), "OMP_NUM_THREADS": "1"}
    code = f"from release import make; make.{function}()"
    subprocess.run([sys.executable, "-P", "-c", code], env=environment, check=True)


def store():
    from release.scenarios import COMMANDS, OwnModel
    from support import snug

    def run(line):
        outcome = snug(*line.split())
        assert outcome.code == 0, outcome.err

    WORKPLACE.mkdir()
    try:
        with contextlib.chdir(WORKPLACE):
            write_sources()
            run(COMMANDS["data"])
            run(COMMANDS["finished"])
            for name in ("paused", "full", "lora"):
                run(f"{COMMANDS[name]} --until-step 5")
            run(f"{COMMANDS['restored']} --until-step 10")
            shutil.rmtree("restored")
            own = OwnModel("own")
            own.train(steps=3)
            own.store.save(3)
        shutil.copytree(WORKPLACE, HERE / "stored")
    finally:
        shutil.rmtree(WORKPLACE)


def write_sources():
    from support import prose

    Path("text").mkdir()
    for number in range(4):
        Path("text", f"{number}.txt").write_text(prose(number, sentences=20))
    with open("chat.jsonl", "w") as file:
        for sentence in prose(4, sentences=24).splitlines():
            turns = [{"role": "user", "content": sentence[:12]}, {"role": "assistant", "content": sentence}]
            print(json.dumps({"messages": turns}), file=file)


def record():
    from release.scenarios import SCENARIOS, observe

    expected = {}
    for name in SCENARIOS:
        with tempfile.TemporaryDirectory() as scratch:
            seen = observe(name, Path(scratch))
        expected[name] = {"names": sorted(seen.names), "values": seen.values}
    (HERE / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main()
