"""The one renderer: a conversation as tokens, for training, for chat and for what is exported."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from snuglm.core.errors import UserError
from snuglm.data.batches import Example
from snuglm.data.chat.conversations import Message
from snuglm.data.chat.template import fill_template
from snuglm.data.tokenizer.tokenizer import RESERVED, Tokenizer

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# For other people's base models: the same layout in tokens that they were trained on. Where they have
# ChatML's at all, these are among many unused ones of one embedding, which LoRA cannot tell apart.
PLAIN = CHATML.replace("<|im_start|>", "### ").replace("'<|im_end|>\\n'", "eos_token + '\\n'")
# Unicode keeps these for a program's internal use. They stand in for a character while a template runs.
STAND_INS = [chr(code) for code in range(0xFDD0, 0xFDF0)]
PROBE = (Message("user", "SnugQuestion"), Message("assistant", "SnugReply"))


def chat_tokenizer(tokenizer: Tokenizer) -> Tokenizer:
    """The tokenizer with a chat template: its own; or else ChatML for ours, and a plain one for others."""
    if tokenizer.chat_template:
        return tokenizer
    template = CHATML if set(tokenizer.special_ids) == set(RESERVED) else PLAIN
    return tokenizer.with_chat_template("{{ bos_token }}" * bool(leading_ids(tokenizer)) + template)


def leading_ids(tokenizer: Tokenizer) -> list[int]:
    """What the tokenizer itself puts before a text in transformers: Llama's start token, or nothing."""
    encoded = tokenizer.backend.encode("a", add_special_tokens=True)
    return encoded.ids[: [*encoded.special_tokens_mask, 0].index(0)]


def stop_ids(tokenizer: Tokenizer) -> tuple[int, ...]:
    """What ends generation: the token that closes a reply, if there is a template, and the end token."""
    try:
        closing = [tokenizer.special_ids[Renderer(tokenizer).end_marker]] if tokenizer.chat_template else []
    except UserError:  # A template that cannot chat is no reason to refuse the model's other uses.
        closing = []
    return tuple(dict.fromkeys([*closing, tokenizer.eos_id]))


class Renderer:
    """Gives the ids of transformers' `apply_chat_template`, except that a turn's text always stays text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = chat_tokenizer(tokenizer)
        spellings = sorted(self.tokenizer.special_ids, key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, spellings)))
        closing = self._special.search(self.text(PROBE).partition(PROBE[1].content)[2])
        if closing is None:
            raise UserError(
                "The model's chat template does not close a reply with a special token, so it could never "
                "stop. Add {{ eos_token }} after the reply in its chat_template.jinja."
            )
        self.end_marker = closing[0]

    def text(self, messages: Sequence[Message], prompt: bool = False) -> str:
        return fill_template(self.tokenizer.chat_template or "", self.tokenizer.roles, messages, prompt)

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """The tokens after which the assistant's next reply follows."""
        disguised, originals = self._disguise(messages)
        return self._encode(self.text(disguised, prompt=True), originals)[0]

    def example(self, messages: Sequence[Message]) -> Example:
        """The tokens of a whole conversation, with the replies and their end markers as targets."""
        disguised, originals = self._disguise(messages)
        text = self.text(disguised)
        ids, offsets = self._encode(text, originals)
        starts, ends = np.array(offsets).T
        trained = np.zeros(len(ids), bool)
        for index, message in enumerate(disguised):
            if message.role == "assistant" and message.trained and index and message.content.strip():
                start, end = self._reply_span(text, disguised[:index], message.content)
                # Some tokenizers trim a token's offsets to leave out its spaces, which can empty them.
                trained |= ((starts >= start) | (ends > start)) & (starts < end)
        trained[0] = False
        return Example(np.array(ids, np.int32), trained)

    def _reply_span(self, text: str, before: Sequence[Message], reply: str) -> tuple[int, int]:
        """A reply runs from where the model would be asked for it, through the next end marker."""
        asked = self.text(before, prompt=True)
        start = len(asked)
        if not text.startswith(asked):
            pairs = enumerate(zip(asked, text, strict=False))
            start = next((at for at, (expected, found) in pairs if expected != found), len(text))
        end = text.find(self.end_marker, start)
        # Templates may trim a reply or leave out its reasoning, but its last word stays.
        if end < 0 or reply.split()[-1].rpartition(">")[2] not in text[start:end]:
            raise UserError(
                "The model's chat template moves or rewrites this reply, so its tokens cannot be told from "
                "the prompt's. Make user and assistant take turns, or use another chat_template.jinja."
            )
        return start, end + len(self.end_marker)

    def _disguise(self, messages: Sequence[Message]) -> tuple[Sequence[Message], dict[int, str]]:
        """Swap the first character of each spelled special token for a stand-in; also give the way back."""
        everything = "\n".join(message.content for message in messages)
        firsts = {spelled[0] for spelled in self._special.findall(everything)}
        if not firsts:
            return messages, {}
        unused = [char for char in STAND_INS if char not in everything]
        if len(unused) < len(firsts):
            raise UserError("This text holds the noncharacters U+FDD0 to U+FDEF. Remove them.")
        swaps = dict(zip(sorted(firsts), unused, strict=False))

        def hide(spelled: re.Match[str]) -> str:
            return swaps[spelled[0][0]] + spelled[0][1:]

        disguised = [replace(each, content=self._special.sub(hide, each.content)) for each in messages]
        return disguised, {ord(stand_in): first for first, stand_in in swaps.items()}

    def _encode(self, text: str, originals: dict[int, str]) -> tuple[list[int], list[tuple[int, int]]]:
        if not originals:
            encoded = self.tokenizer.backend.encode(text, add_special_tokens=False)
            return encoded.ids, encoded.offsets
        ids: list[int] = []
        offsets: list[tuple[int, int]] = []
        start = 0
        for marker in [*self._special.finditer(text), None]:
            between = text[start : marker and marker.start()].translate(originals)
            more, spans = self.tokenizer.encode_with_offsets(between)
            ids += more
            offsets += [(start + first, start + last) for first, last in spans]
            if marker:
                ids.append(self.tokenizer.special_ids[marker[0]])
                offsets.append(marker.span())
                start = marker.end()
        return ids, offsets
