"""The one renderer: a conversation as tokens, for training, for chat and for what is exported."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from snuglm.core.errors import UserError
from snuglm.data.batches import Example
from snuglm.data.chat.conversations import Message, Tools, Unlearnable
from snuglm.data.chat.escaping import Escaped, Escaper, any_of
from snuglm.data.chat.replies import CLOSE, OPEN, TOOLS_LEFT_OUT, Ending, Reply, ReplyFinder, shows_tools
from snuglm.data.chat.summary import UNWRITABLE_CALL, Note
from snuglm.data.chat.template import QUESTION, REPLY, Template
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
SPLIT = "a conversation, split into several examples because the template rewrites earlier turns"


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
        self._special = any_of(self.tokenizer.special_ids)
        self._plain = Template(self.tokenizer.chat_template or "", self.tokenizer.roles)
        for_tools = getattr(self.tokenizer, "chat_templates", {}).get("tool_use")
        self._for_tools = Template(for_tools, self.tokenizer.roles) if for_tools else self._plain
        self.sources = (self._plain.source, self._for_tools.source)
        self._exchange = self.text([QUESTION, REPLY])
        closing = self._special.search(self._exchange.partition(REPLY.content)[2])
        if closing is None:
            raise UserError(
                "The model's chat template does not close a reply with a special token, so it could never "
                "stop. Add {{ eos_token }} after the reply in its chat_template.jinja."
            )
        self.end_marker = closing[0]
        self._ending = Ending(closing[0], closing.string[closing.end() :], self._special)

    @cached_property
    def _escaper(self) -> Escaper:
        return Escaper(self.tokenizer, "\n".join(self.sources), self._exchange)

    def text(self, messages: Sequence[Message], prompt: bool = False) -> str:
        return self._plain.text(messages, prompt=prompt)

    def prompt(
        self, messages: Sequence[Message], tools: Tools = (), notes: list[Note] | None = None
    ) -> list[int]:
        """The tokens after which the assistant's next reply follows."""
        notes = [] if notes is None else notes
        template, escaped = self._prepare(messages, tools, notes)
        text = escaped.mended(template.text(escaped.messages, escaped.tools, prompt=True))
        if tools and not shows_tools(template, text, escaped.tools):
            notes.append(TOOLS_LEFT_OUT)
        return self._escaper.encode(text, escaped)[0]

    def examples(
        self,
        messages: Sequence[Message],
        tools: Tools = (),
        notes: list[Note] | None = None,
        split: bool = True,
    ) -> list[Example]:
        """A conversation with its replies and their end markers as targets, up to the last of them.

        It is one example, unless the template writes an earlier reply in another way than the model must.
        What happens to the conversation on the way is added to `notes`.
        """
        notes = [] if notes is None else notes
        if messages and messages[0].role == "text":
            return [self._plain_text(messages[0], notes)]
        template, escaped = self._prepare(messages, tools, notes)
        finder = ReplyFinder(template, escaped, self._ending, notes)
        joined: list[Reply] = []
        for reply in reversed(finder.replies() if split else finder.replies_in_one_text()):
            host = next((later for later in joined if later.text.startswith(reply.text)), None)
            if host is None:
                joined.insert(0, reply)
            else:
                host.targets.extend(reply.targets)
        if len(joined) > 1:
            notes.append(Note("changed", SPLIT))
        return [_example(*self._escaper.encode(each.text, escaped), each.targets) for each in joined]

    def _prepare(
        self, messages: Sequence[Message], tools: Tools, notes: list[Note]
    ) -> tuple[Template, Escaped]:
        """The template for a conversation, and what it can take of it."""
        template = self._for_tools if tools else self._plain
        if any(message.calls for message in messages):
            if template.call_style is None:
                advice = "Tool calls need a model whose template has them, such as Qwen's or Llama 3.1's."
                raise Unlearnable(UNWRITABLE_CALL, advice)
            notes.append(Note("used", "tool calls"))
        if any(each.name and each.role != "tool" for each in messages) and not template.takes_names:
            notes.append(Note("left out", "the key 'name' of a turn"))
        escaped = self._escaper.escape(messages, tools)
        if escaped.originals:
            notes.append(Note("used", "text that spells a special token, kept as text"))
        if any(message.reasoning for message in messages):
            escaped = replace(escaped, messages=_with_reasoning(template, escaped.messages, notes))
        return template, escaped

    def _plain_text(self, message: Message, notes: list[Note]) -> Example:
        """Between the tokens that part documents in pretraining."""
        notes.append(Note("used", "plain text, trained without the chat template"))
        if self._special.search(message.content):
            notes.append(Note("used", "text that spells a special token, kept as text"))
        ids, offsets = self.tokenizer.encode_with_offsets(message.content)
        length = len(message.content)
        edges = [0, *(edge for gap in message.untrained for edge in gap), length + 1]
        return _example(
            [self.tokenizer.start_id, *ids, self.tokenizer.eos_id],
            [(0, 0), *offsets, (length, length + 1)],
            [(start, end) for start, end in zip(edges[::2], edges[1::2], strict=True) if start < end],
        )


def _with_reasoning(template: Template, messages: Sequence[Message], notes: list[Note]) -> Sequence[Message]:
    """A template with no key for reasoning may know it by its tags within the reply."""
    if template.takes_reasoning:
        notes.append(Note("used", "reasoning"))
        return messages
    if OPEN not in template.source and CLOSE not in template.source:
        advice = "The model's template has no place for it. To train it, write it into the reply."
        notes.append(Note("left out", "reasoning (reasoning_content, thinking)", advice))
        return [replace(message, reasoning="") for message in messages]
    notes.append(Note("used", "reasoning"))
    return [_inline(message) if message.reasoning else message for message in messages]


def _inline(message: Message) -> Message:
    thought = f"{OPEN}\n{message.reasoning.strip()}\n{CLOSE}\n\n"
    untrained = tuple((start + len(thought), end + len(thought)) for start, end in message.untrained)
    return replace(message, content=thought + message.content, reasoning="", untrained=untrained)


def _example(ids: list[int], offsets: list[tuple[int, int]], targets: list[tuple[int, int]]) -> Example:
    starts, ends = map(np.array, zip(*offsets, strict=True))
    trained = np.zeros(len(ids), bool)
    for start, end in targets:
        # Some tokenizers trim a token's offsets to leave out its spaces, which can empty them.
        trained |= ((starts >= start) | (ends > start)) & (starts < end)
    trained[0] = False
    return Example(np.array(ids, np.int32), trained)
