"""Where each reply stands in what a template writes.

A reply is found in the rendering of the conversation that ends with it, which is the only one that shows it
as the model must produce it. It starts after the generation prompt, and runs through the end marker.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from snuglm.data.chat.conversations import BadRow, Message, Tools
from snuglm.data.chat.escaping import Escaped, strings_in
from snuglm.data.chat.summary import Note
from snuglm.data.chat.template import Template

OPEN, CLOSE = "<think>", "</think>"
BEFORE, INSIDE = "SnugBefore", "SnugInside"
# A text shorter than this can be found in a rendering by chance.
TELLING_LENGTH = 32
TOOLS_LEFT_OUT = Note("left out", "the definitions in 'tools', which the template does not write")
ROLE_NAMES = {"system": "the system message", "user": "a question", "tool": "a tool's result"}


@dataclass(frozen=True)
class Reply:
    """`text` ends with the reply's end marker. `targets` are ranges of it."""

    text: str
    start: int
    targets: list[tuple[int, int]]


@dataclass(frozen=True)
class Ending:
    """How a template closes a reply."""

    marker: str
    trailer: str  # What it writes after that, at the end of a conversation.
    special: re.Pattern[str]  # Finds any special token.


@dataclass
class ReplyFinder:
    """Of one conversation. What the template drops or rewrites is added to `notes`."""

    template: Template
    escaped: Escaped
    ending: Ending
    notes: list[Note]

    def replies(self) -> list[Reply]:
        found, checked = [], 0
        for index, message in enumerate(self.escaped.messages):
            if index and message.role == "assistant" and message.trained and not message.is_blank:
                found.append(self._reply(index))
                self._check_context(checked, index, found[-1])
                checked = index + 1
        if found and self.escaped.tools:
            are_shown = shows_tools(self.template, found[0].text[: found[0].start], self.escaped.tools)
            self.notes.append(Note("used", "tool definitions") if are_shown else TOOLS_LEFT_OUT)
        if checked and not all(message.is_blank for message in self.escaped.messages[checked:]):
            self.notes.append(Note("left out", "the turns after the last reply"))
        return found

    def replies_in_one_text(self) -> list[Reply]:
        """Every reply as the whole conversation shows it, which is how runs from before splitting began."""
        messages = self.escaped.messages
        text, found = self._text(messages), []
        for index, message in enumerate(messages):
            if index and message.role == "assistant" and message.trained and not message.is_blank:
                asked = self._text(messages[:index], prompt=True)
                start = (
                    len(asked) if text.startswith(asked) else self._start_by_cue(text, index, len(messages))
                )
                end = self._end(text, start, message)
                found.append(Reply(text[:end], start, [(start, end)]))
        return found

    def _text(self, messages: Sequence[Message], prompt: bool = False) -> str:
        return self.escaped.mended(self.template.text(messages, self.escaped.tools, prompt))

    def _reply(self, index: int) -> Reply:
        messages = self.escaped.messages
        reply = messages[index]
        asked, text = self._text(messages[:index], prompt=True), self._text(messages[: index + 1])
        start = len(asked) if text.startswith(asked) else self._start_by_cue(text, index, index + 1)
        text = text[: self._end(text, start, reply)]
        if reply.content.strip() not in text[start:]:
            text, start = self._with_reasoning(text, start, asked, reply.content)
        self._check_reply(reply, text[start:])
        return Reply(text, start, _targets(reply, text, start))

    def _start_by_cue(self, text: str, index: int, count: int) -> int:
        """For a prompt that is no prefix of the text: the template has moved something before the reply, or
        opens replies in a way that this one does not. Marks in place of the two turns' words show the cue
        that the template writes between them."""
        *earlier, previous, reply = self.escaped.messages[: index + 1]
        later = self.escaped.messages[index + 1 : count]
        before = [*earlier, replace(previous, content=BEFORE)]
        asked = self._text(before, prompt=True).rpartition(BEFORE)[2]
        contents = [f"{OPEN}{INSIDE}{CLOSE}{INSIDE}", INSIDE] if CLOSE in reply.content else [INSIDE]
        for content in contents:
            marked = Message("assistant", content, reasoning=reply.reasoning and INSIDE, name=reply.name)
            _, has_mark, rest = self._text([*before, marked, *later]).rpartition(BEFORE)
            cue, has_reply, _ = rest.partition(INSIDE)
            outline = self._text([*earlier, previous, marked, *later])
            # What follows the prompt's own cue, such as a space, is the model's to write.
            start = len(outline) - len(rest) + len(asked if cue.startswith(asked) else cue)
            if has_mark and has_reply and outline.endswith(rest) and text.startswith(outline[:start]):
                return start
        raise _cannot_tell()

    def _end(self, text: str, start: int, reply: Message) -> int:
        marker = self.ending.marker
        if (at := text.find(marker, start)) >= 0:
            return at + len(marker)
        # A call may have an end marker of its own, which is then the last thing in its turn.
        turn = text.removesuffix(self.ending.trailer).rstrip()
        markers = list(self.ending.special.finditer(turn, start)) if reply.calls else []
        if not markers or markers[-1].end() != len(turn):
            raise _cannot_tell()
        return len(turn)

    def _with_reasoning(self, text: str, start: int, asked: str, content: str) -> tuple[str, int]:
        """Some templates strip the reasoning even from the last reply, though the model must write it."""
        thought, closed, answer = content.rpartition(CLOSE)
        kept = text[start:].lstrip().removeprefix(CLOSE).lstrip()
        if not (closed and kept.startswith(answer.strip())) or _has_reasoning(content, text[start:]):
            return text, start
        opening = asked[start:] if asked.startswith(text[:start]) else ""
        if opening.strip() == OPEN:
            text, start, thought = asked, len(asked), thought.lstrip().removeprefix(OPEN).lstrip("\n")
        elif text[:start].rstrip().endswith((OPEN, CLOSE)) or CLOSE in text[start:]:
            return text, start
        self.notes.append(Note("changed", "reasoning that the template removes, put back to be trained"))
        gap = answer[: len(answer) - len(answer.lstrip())]
        return f"{text[:start]}{thought}{CLOSE}{gap}{kept}", start

    def _check_reply(self, reply: Message, written: str) -> None:
        if reply.reasoning and not _holds(written, reply.reasoning):
            self.notes.append(Note("left out", "reasoning that the template does not write"))
        for call in reply.calls:
            words = re.findall("[A-Za-z0-9]+", " ".join(strings_in([call.name, call.arguments])))
            alike = sum(other.name == call.name for other in reply.calls)
            if written.count(call.name.split(".")[-1]) < alike or not all(word in written for word in words):
                raise BadRow("a tool call that the template leaves out", f"It is a call of {call.name!r}.")
        if _holds(written, reply.content):
            return
        thought, _, answer = reply.content.rpartition(CLOSE)
        if thought.lstrip().startswith(OPEN) and _holds(written, answer):
            if not _has_reasoning(reply.content, written):
                self.notes.append(Note("left out", "reasoning that the template does not write"))
        elif _has_its_end(written, reply.content):
            self.notes.append(Note("changed", "a reply, which the template rewrites"))
        elif reply.calls:
            self.notes.append(
                Note("left out", "the words beside a tool call, which the template does not write")
            )
        else:
            raise _cannot_tell()

    def _check_context(self, first: int, index: int, reply: Reply) -> None:
        """Of the messages from `first` up to the reply at `index`."""
        messages, before = self.escaped.messages[: index + 1], reply.text[: reply.start]
        for at in range(first, index):
            role, content = messages[at].role, messages[at].content
            if messages[at].is_blank:
                self.notes.append(Note("used", "a blank turn, kept as context"))
                continue
            is_there = role == "assistant" or _holds(before, content)
            if is_there and (role in ("user", "assistant") or len(content) >= TELLING_LENGTH):
                continue
            marked = [*messages[:at], replace(messages[at], content=INSIDE), *messages[at + 1 :]]
            place = self._text(marked).find(INSIDE)
            if reply.start <= place < len(reply.text):  # The prompt lacks it, so it would be a target.
                raise _cannot_tell()
            if 0 <= place < reply.start:
                if not is_there:
                    self.notes.append(Note("changed", f"{ROLE_NAMES[role]}, which the template rewrites"))
            elif role == "system":
                advice = "To train with it, write it into the question."
                self.notes.append(
                    Note("left out", "the system message, which the template leaves out", advice)
                )
            else:
                raise BadRow(f"{ROLE_NAMES[role]} that the template leaves out")


def shows_tools(template: Template, text: str, tools: Tools) -> bool:
    """A short name can be in the text by chance, so the template is tried too."""
    return template.takes_tools and all(_holds(text, tool["function"]["name"]) for tool in tools)


def _targets(reply: Message, text: str, start: int) -> list[tuple[int, int]]:
    if not reply.untrained:
        return [(start, len(text))]
    at = text.rfind(reply.content.strip(), start)
    if at < 0:
        raise _cannot_tell()
    first, last = at, at + len(reply.content.strip())
    shift = at - (len(reply.content) - len(reply.content.lstrip()))
    gaps = [[min(max(shift + edge, first), last) for edge in edges] for edges in sorted(reply.untrained)]
    edges = [start, *(edge for gap in gaps for edge in gap), len(text)]
    return [(begin, end) for begin, end in zip(edges[::2], edges[1::2], strict=True) if begin < end]


def _holds(text: str, content: str) -> bool:
    """Templates trim a turn, and some write a tool's result as a JSON string."""
    content = content.strip()
    return content in text or any(
        json.dumps(content, ensure_ascii=only)[1:-1] in text for only in (False, True)
    )


def _has_reasoning(content: str, written: str) -> bool:
    thought = content.rpartition(CLOSE)[0].strip().removeprefix(OPEN).strip()
    return thought in written.rpartition(CLOSE)[0]


def _has_its_end(written: str, content: str) -> bool:
    """A template may rewrite a reply, but if the last word is missing, the end marker is not the reply's."""
    return content.split()[-1].rpartition(">")[2].casefold() in written.casefold()


def _cannot_tell() -> BadRow:
    return BadRow(
        "a reply that the template moves or rewrites",
        "The model's chat template moves or rewrites this reply, so its tokens cannot be told from "
        "the prompt's. Make user and assistant take turns, or use another chat_template.jinja.",
    )
