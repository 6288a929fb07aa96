"""Calling functions in a second process, so that a crash or a hang is only an answer. Imports no torch."""

import contextlib
import importlib
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from typing import IO, Any

from snuglm.core.errors import first_line
from snuglm.core.files import to_plain
from snuglm.runtime.parent import KILLED, child_environment, follow_parent


class Fault(Exception):
    """The call raised, crashed or hung. The message says which."""

    def __init__(self, message: str, hung: bool = False, killed: bool = False) -> None:
        super().__init__(message)
        self.hung, self.killed = hung, killed


class Child:
    """One process serves call after call, since importing torch is slow. A fault gets a fresh one."""

    def __init__(self, module: str, timeout: float) -> None:
        self.module, self.timeout = module, timeout
        self.process: subprocess.Popen[bytes] | None = None

    def call(self, function: str, *arguments: Any) -> Any:
        process = self.process or self._start()
        assert process.stdin
        with contextlib.suppress(OSError):  # If it is dead, its output has ended too.
            process.stdin.write(json.dumps([function, arguments]).encode() + b"\n")
        try:
            line = self.answers.get(timeout=min(self.timeout, threading.TIMEOUT_MAX))
        except queue.Empty:
            self.close()
            raise Fault(f"hung: no answer in {self.timeout:g} s", hung=True) from None
        answer = json.loads(line) if line.endswith(b"\n") else {"error": self._cause_of_death(process)}
        if "error" in answer:
            killed = process.returncode == KILLED
            # After one failed kernel, CUDA fails every later call of the process.
            self.close()
            raise Fault(answer["error"], killed=killed)
        return answer["value"]

    def close(self) -> None:
        process, self.process = self.process, None
        if process is None:
            return
        process.kill()
        # A process stuck inside a driver cannot even be killed.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(5)
        assert process.stdin
        process.stdin.close()
        self.log.close()

    def _start(self) -> subprocess.Popen[bytes]:
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        self.answers: queue.Queue[bytes] = queue.Queue()
        # -P: a torch.py or a random.py in the user's folder must not be imported.
        command = [sys.executable, "-P", "-m", __name__, self.module]
        pipe = subprocess.PIPE
        # On a busy machine, threads that spin while they wait make the checks several times slower.
        environment = {"OMP_WAIT_POLICY": "PASSIVE", **child_environment()}
        self.process = subprocess.Popen(
            command, bufsize=0, stdin=pipe, stdout=pipe, stderr=self.log, env=environment
        )
        threading.Thread(target=_forward, args=(self.process.stdout, self.answers), daemon=True).start()
        return self.process

    def _cause_of_death(self, process: subprocess.Popen[bytes]) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(5)
        code = process.returncode or 0
        names = {-each.value: each.name for each in signal.Signals}
        self.log.seek(0)
        last = self.log.read().decode(errors="replace").strip().rpartition("\n")[2][:200]
        return f"crashed with {names.get(code, f'exit status {code}')}" + (f": {last}" if last else "")


def _forward(stream: IO[bytes], answers: queue.Queue[bytes]) -> None:
    with stream:
        for line in stream:
            answers.put(line)
    answers.put(b"")


def serve(module: str) -> None:
    follow_parent()  # A call that hangs never sees its input end.
    # Drivers print to standard output, so the answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)
    for line in sys.stdin:
        function, arguments = json.loads(line)
        try:
            answer = {"value": to_plain(getattr(importlib.import_module(module), function)(*arguments))}
        except Exception as error:
            answer = {"error": f"{type(error).__name__}: {first_line(error)[:300]}"}
        answers.write(json.dumps(answer) + "\n")
        answers.flush()


if __name__ == "__main__":
    serve(sys.argv[1])
