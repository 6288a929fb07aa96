"""snug chat"""

import contextlib
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING

from snuglm.cli import generate
from snuglm.config.model_jobs import ChatJob
from snuglm.core.errors import UserError
from snuglm.core.events import Notice, Reporter, Text
from snuglm.pipeline.jobs import run_job

if TYPE_CHECKING:
    from snuglm.infer.chat import Chat
    from snuglm.infer.generate import Generated
    from snuglm.infer.prompts import Replies

Settings = ChatJob


@dataclass(frozen=True)
class Transcript:
    text: str  # The last reply.
    stopped: bool
    messages: list[dict[str, str]]


def run(job: ChatJob, report: Reporter) -> "Generated | Replies | Transcript":
    if job.prompt is not None or job.rows.prompts:
        return run_job("chat", job, report)
    from snuglm.infer.chat import start_chat

    return _converse(start_chat(job, report), report)


def _converse(chat: "Chat", report: Reporter) -> Transcript:
    if sys.stdin.isatty():
        report(Notice("Ctrl-C ends a reply, /clear forgets the conversation, /exit or Ctrl-D leaves."))
    text, stopped = "", False
    while (line := _read_line()) not in (None, "/exit", "/quit", "/bye"):
        if line == "/clear":
            chat.forget()
        elif line:
            try:
                reply = chat.say(line)
                text, stopped = reply.text, reply.stopped
            except KeyboardInterrupt:
                text, stopped = chat.history[-1].content if chat.history else "", False
            except UserError as error:
                report(Notice(str(error), warning=True))
                continue
            report(Text("\n"))
            if not stopped:
                report(Notice("[cut off]"))
    return Transcript(text, stopped, [{"role": each.role, "content": each.content} for each in chat.history])


def _read_line() -> str | None:
    """None at the end of the input."""
    if sys.stdin.isatty() and sys.stdout.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  Importing it gives `input` line editing and history.
        with contextlib.suppress(EOFError):
            return input("> ").strip()
        print()
        return None
    if sys.stdin.isatty():
        print("> ", end="", file=sys.stderr, flush=True)
    line = sys.stdin.readline()
    return line.strip() if line else None


def show(result: "Generated | Replies | Transcript") -> None:
    if not isinstance(result, Transcript):
        generate.show(result)
