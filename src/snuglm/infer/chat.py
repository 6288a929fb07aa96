"""A conversation with a model: its history, and the KV cache that spares reading the history again."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from snuglm.config.errors import UserError
from snuglm.config.events import Notice, Report, Text, silent
from snuglm.config.model_jobs import ChatJob
from snuglm.config.sampling import Sampling
from snuglm.data.chat import Renderer, stop_ids
from snuglm.data.conversations import Message
from snuglm.infer.decoder import Decoder, whole_characters
from snuglm.infer.generate import Generated, checked_text, remembered
from snuglm.infer.loaded import Loaded, load_stored
from snuglm.infer.locate import open_model
from snuglm.infer.sampler import Sampler

LONGEST_DEFAULT_CONTEXT = 8192


@dataclass
class _Turn:
    tokens: int = 0
    stopped: bool = False


class Chat:
    def __init__(
        self,
        loaded: Loaded,
        sampling: Sampling,
        history: Sequence[Message] = (),
        context: int | None = None,
        report: Report = silent,
    ) -> None:
        stored = loaded.stored
        if context and context > stored.spec.context:
            raise UserError(
                f"--context {context} is more than the model's {stored.spec.context:,}. Lower it."
            )
        if not stored.tokenizer.chat_template:
            advice = "Tune it with `snug sft`, or use `snug generate`."
            report(Notice(f"This model has no chat template and was not tuned for chat. {advice}", True))
        self.renderer = Renderer(stored.tokenizer)
        self.stop_ids = {*stored.stop_ids, *stop_ids(self.renderer.tokenizer)}
        self.context = remembered(
            loaded, context or min(stored.spec.context, LONGEST_DEFAULT_CONTEXT), report
        )
        self.decoder, self.sample = Decoder(loaded, self.context), Sampler(sampling)
        self.history, self.max_tokens, self.report = list(history), sampling.max_tokens, report

    def forget(self) -> None:
        self.history = [message for message in self.history if message.role == "system"]

    def say(self, text: str) -> Generated:
        """Reports the reply as it grows. If interrupted, the history keeps what was said so far."""
        asked = Message("user", checked_text(text))
        alone = self.renderer.prompt([*(each for each in self.history if each.role == "system"), asked])
        if len(alone) > self.context:
            raise UserError(
                f"This message takes {len(alone):,} tokens with its template, and the context holds "
                f"{self.context:,}. Shorten it."
            )
        turn, pieces, started = _Turn(), [], time.perf_counter()
        self.history.append(asked)
        try:
            for piece in whole_characters(self._reply(turn), self.renderer.tokenizer):
                pieces.append(piece)
                self.report(Text(piece))
        finally:
            self.history.append(Message("assistant", "".join(pieces)))
        speed = turn.tokens / (time.perf_counter() - started)
        return Generated(self.history[-1].content, turn.tokens, speed, turn.stopped)

    def _reply(self, turn: _Turn) -> Iterator[int]:
        # Dropping turns means reading the rest again, so room for a fair reply is made at once.
        room = min(self.max_tokens, self.context // 4)
        prompt = self._prompt_within(self.context - room)
        reply: list[int] = []
        while turn.tokens < self.max_tokens:
            if len(prompt) + len(reply) > self.context:
                prompt = self._prompt_within(self.context - len(reply) - room)
            if len(prompt) + len(reply) > self.context:
                return
            token = self.sample(self.decoder.logits_after(prompt + reply))
            turn.tokens += 1
            if token in self.stop_ids:
                turn.stopped = True
                return
            reply.append(token)
            yield token

    def _prompt_within(self, limit: int) -> list[int]:
        """Drops the oldest exchanges until the prompt fits. The system message and the question stay."""
        while len(prompt := self.renderer.prompt(self.history)) > limit:
            questions = [at for at, message in enumerate(self.history) if message.role == "user"]
            if len(questions) < 2:
                break
            del self.history[questions[0] : questions[1]]
        return prompt


def start_chat(job: ChatJob, report: Report = silent) -> Chat:
    loaded = load_stored(open_model(job.model, report), job.loading, report)
    history = [Message("system", checked_text(job.system))] if job.system else []
    return Chat(loaded, job.sampling, history, job.context, report)
