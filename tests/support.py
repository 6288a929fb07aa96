"""Helpers shared by the tests."""

import contextlib
import io
import json
import random
import shlex
import subprocess
import sys
from dataclasses import dataclass

from snuglm.cli.main import run

SNUG = [sys.executable, "-m", "snuglm"]


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


def snug(*arguments):
    """Run a command line in this process, which saves importing torch again."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = run([str(argument) for argument in arguments])
    return Outcome(code, out.getvalue(), err.getvalue())


def snug_process(*arguments, **options):
    """Run a command line in a real second process."""
    done = subprocess.run(
        [*SNUG, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options
    )
    return Outcome(done.returncode, done.stdout, done.stderr)


def prose(seed, sentences=60):
    """Seeded text with enough structure for a tiny model to learn."""
    pick = random.Random(seed)
    who = ["The miller", "A sailor", "My aunt", "The old dog", "Her brother", "Every child"]
    does = ["paints", "counts", "carries", "mends", "hides", "sells"]
    what = ["green boats", "the lanterns", "warm bread", "copper keys", "winter coats", "small stones"]
    return "".join(
        f"{pick.choice(who)} {pick.choice(does)} {pick.randrange(100)} {pick.choice(what)}.\n"
        for _ in range(sentences)
    )


def offered(outcome):
    """The commands that a message gives to paste."""
    return [shlex.split(line)[1:] for line in outcome.err.splitlines() if line.startswith("  snug ")]


def pasted(outcome, at=-1):
    return snug(*offered(outcome)[at], "--json")
