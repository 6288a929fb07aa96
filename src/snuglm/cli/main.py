"""The entry point. A command is a module here with `Settings` and `show(result)`, or a method.

Its work is `pipeline.jobs.run_job`, unless the module has a `run` of its own. A result may have an
`exit_code`. Nothing here imports torch, so help is instant.
"""

import contextlib
import functools
import gc
import importlib
import io
import json
import os
import signal
import sys
import traceback
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from snuglm.core.errors import SnugError, Stopped, UserError, first_line

COMMANDS = {
    "tune": "Teach an open model your rows or your text, and show whether it got better.",
    "auto": "Go from text to an exported model: prepare, train, evaluate, export.",
    "prepare": "Turn files and folders into a tokenizer and token shards.",
    "eval": "Score a model's replies to rows, or its loss on text.",
    "generate": "Continue a prompt, or every prompt in a file.",
    "chat": "Talk to a tuned model, or have it answer every row of a file.",
    "serve": "Answer applications over the OpenAI API.",
    "export": "Write a Hugging Face folder, a GGUF file or a PEFT adapter.",
    "grow": "Make a trained model deeper or wider.",
    "info": "Describe a model or a run.",
    "doctor": "Check that PyTorch and the device really work.",
    "bench": "Measure matrix products, a small MLP or a training step.",
    "profile": "Show where a step's time and memory go.",
    "plan": "Predict whether a run fits and how long it takes.",
    "report": "Write a run's curves and settings as one HTML page.",
}
# The commands that take a step in this process, or predict one. `tune` and `auto` have a worker for that.
TAKE_STEPS = ("train", "sft", "dpo", "grpo", "plan", "bench", "profile")


def main() -> None:
    _restart_with_tidy_heap()

    from snuglm.pipeline.spawning import one_early
    from snuglm.runtime.host import prepare_environment
    from snuglm.training.stopping import stop_on_signals

    _open_closed_streams()
    prepare_environment()
    # PowerShell can put a byte order mark before what it pipes.
    _set_encoding(sys.stdin, "utf-8-sig", "surrogateescape")
    _set_encoding(sys.stdout, "utf-8", "backslashreplace")
    _set_encoding(sys.stderr, "utf-8", "backslashreplace")
    only_shows = {"-h", "--help", "--preview"} & set(sys.argv)
    has_worker = sys.argv[1:2] == ["tune"] and not only_shows and "WORLD_SIZE" not in os.environ
    with one_early() if has_worker else contextlib.nullcontext():
        stop_on_signals()
        status = run(sys.argv[1:])
    if status > 128 or os.environ.get("WORLD_SIZE", "1") != "1":
        # At once: a normal exit would wait for compiler and upload threads. And gloo's threads can abort
        # one, for which torchrun would end the first process while it exports.
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(status)
    gc.freeze()  # Spares the exit several collections over all of PyTorch's objects.
    sys.exit(status)


def _restart_with_tidy_heap() -> None:
    """Replace this process by one with `host.TIDY_HEAP`. A wrapper or a debugger must not run twice."""
    from snuglm.runtime.host import tidy_heap_environment

    arguments, started = sys.argv[1:], sys.orig_argv[-len(sys.argv) :]
    is_program = (
        started[1:] == arguments
        and os.path.basename(started[0]) in ("snug", "snuglm")
        and set(sys.orig_argv[1 : -len(sys.argv)]) <= {"-m", "-u", "-P", "-I"}
    )
    if is_program and arguments and arguments[0] in TAKE_STEPS and (tidy := tidy_heap_environment()):
        with contextlib.suppress(OSError, ValueError):
            # Started as a script, it keeps the name by which `top` and `pkill` know it.
            is_script = Path("/proc/self/comm").read_bytes() == b"snug\n"
            command = started if is_script else [sys.executable, *sys.orig_argv[1:]]
            os.execve(command[0], command, os.environ | tidy)


def _set_encoding(stream: object, encoding: str, errors: str) -> None:
    """Windows gives pipes and files its ANSI code page. A terminal's encoding, or one asked for, stands."""
    if isinstance(stream, io.TextIOWrapper):
        stands = stream.isatty() or os.environ.get("PYTHONIOENCODING")
        stream.reconfigure(encoding=None if stands else encoding, errors=errors)


def _open_closed_streams() -> None:
    """Otherwise a file of the run would get the number of one, and with it all that libraries print."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
        mode = "w" if descriptor else "r"
        setattr(sys, ("stdin", "stdout", "stderr")[descriptor], os.fdopen(descriptor, mode, encoding="utf-8"))
    os.close(descriptor)


def _complain(text: str) -> None:
    with contextlib.suppress(OSError):  # The terminal may be gone.
        print(text, file=sys.stderr, flush=True)


def run(arguments: list[str]) -> int:
    """Run one command line and return its exit status."""
    try:
        return _dispatch(arguments)
    except KeyboardInterrupt:
        _complain("Interrupted.")
        return 128 + signal.SIGINT
    except Stopped as stop:
        _complain(f"Stopped by {signal.Signals(stop.signal).name}.")
        return 128 + stop.signal
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if "--debug" in arguments:
            traceback.print_exc()
        if isinstance(error, SnugError):
            _complain(f"error: {error}")
            return error.exit_code
        summary = first_line(error)
        _complain(f"error: {type(error).__name__}: {summary} (add --debug for the traceback)")
        return 1


def all_commands() -> dict[str, str]:
    from snuglm.methods import METHODS

    first = {name: COMMANDS[name] for name in ("tune", "auto", "prepare")}
    return first | {each.command: each.summary for each in METHODS if not each.stage_of_tune} | COMMANDS


def _command(name: str) -> tuple[str, Any]:
    """Its summary, and what has its `Settings` and `show`."""
    if name in COMMANDS:
        return COMMANDS[name], importlib.import_module(f"snuglm.cli.{name}")
    from snuglm.cli.train import show
    from snuglm.methods import by_command

    method = by_command().get(name)
    if method is None or method.stage_of_tune:
        raise UserError(f"Unknown command {name!r}. Choose from: {', '.join(all_commands())}.")
    return method.summary, SimpleNamespace(
        Settings=method.Settings, show=functools.partial(show, chats=method.chats)
    )


def _dispatch(arguments: list[str]) -> int:
    if not arguments or arguments[0] in ("-h", "--help"):
        print("usage: snug COMMAND [options]\n\nTrain a language model on the machine you actually have.\n")
        print("\n".join(f"  {name:10}{summary}" for name, summary in all_commands().items()))
        print("\nStart with `snug tune MODEL ROWS.csv`, or from scratch with `snug auto FOLDER --minutes 5`.")
        print("`snug COMMAND --help` lists a command's options.")
        return 0
    name, *rest = arguments
    if name == "--version":
        print(f"snuglm {version('snuglm')}")
        return 0

    from snuglm.cli.parser import parse
    from snuglm.core.files import to_plain
    from snuglm.pipeline.jobs import run_job
    from snuglm.progress import ConsoleReporter

    summary, command = _command(name)
    invocation = parse(name, summary, command.Settings, rest)
    work = getattr(command, "run", functools.partial(run_job, name))
    reporter = ConsoleReporter(stream_text=not invocation.json)
    try:
        result = work(invocation.settings, reporter)
    finally:
        reporter.close()
    if not reporter.quiet:
        if invocation.json:
            print(json.dumps(to_plain(result)))
        else:
            command.show(result)
    return getattr(result, "exit_code", 0)
