"""A conversation with a model: its history, and the KV cache that spares reading the history again."""

import time
from collections.abc import Sequence

from snuglm.config.model_jobs import ChatJob
from snuglm.config.sampling import Sampling
from snuglm.core.errors import UserError
from snuglm.core.events import Notice, Reporter, Text, silent
from snuglm.data.chat.conversations import Message, Tools
from snuglm.data.chat.renderer import Renderer, stop_ids
from snuglm.infer.generate import Generated, checked_text
from snuglm.infer.generator import Generator, Request, whole_characters
from snuglm.infer.loading import LoadedModel, load_stored
from snuglm.infer.sampler import Sampler
from snuglm.weights.locate import open_model

LONGEST_DEFAULT_CONTEXT = 8192


class Chat:
    def __init__(
        self,
        loaded: LoadedModel,
        sampling: Sampling,
        history: Sequence[Message] = (),
        context: int | None = None,
        report: Reporter = silent,
        tools: Tools = (),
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
        self.generator = Generator(
            loaded, context or min(stored.spec.context, LONGEST_DEFAULT_CONTEXT), report
        )
        self.context, self.sampler = self.generator.context, Sampler(sampling)
        self.history, self.tools, self.report = list(history), tools, report

    def forget(self) -> None:
        self.history = [message for message in self.history if message.role == "system"]

    def say(self, text: str) -> Generated:
        return self.answer([Message("user", checked_text(text))])

    def answer(self, asked: Sequence[Message]) -> Generated:
        """The reply to a question, and to any calls and results since. It is reported as it grows, and if it
        is interrupted, the history keeps what was said so far."""
        alone = self.renderer.prompt(
            [*(each for each in self.history if each.role == "system"), *asked], self.tools
        )
        if len(alone) > self.context:
            raise UserError(
                f"This message takes {len(alone):,} tokens with its template, and the context holds "
                f"{self.context:,}. Shorten it."
            )
        # Dropping turns means reading the rest again, so room for a fair reply is made at once.
        for_prompt = self.context - min(self.sampler.sampling.max_tokens, self.context // 4)

        def drop_turns(seen: list[int], reply: list[int]) -> list[int]:
            return self._prompt_within(for_prompt - len(reply)) + reply

        started, said = time.perf_counter(), ""
        self.history += asked
        try:
            request = Request(self._prompt_within(for_prompt), self.sampler, self.stop_ids, drop_turns)
            for piece in whole_characters(self.generator.tokens(request), self.renderer.tokenizer):
                said += piece
                self.report(Text(piece))
        finally:
            self.history.append(Message("assistant", said))
        return Generated.of(request, said, started)

    def _prompt_within(self, limit: int) -> list[int]:
        """Drops the oldest exchanges until the prompt fits. The system message and the question stay."""
        while len(prompt := self.renderer.prompt(self.history, self.tools)) > limit:
            questions = [at for at, message in enumerate(self.history) if message.role == "user"]
            if len(questions) < 2:
                break
            del self.history[questions[0] : questions[1]]
        return prompt


def start_chat(job: ChatJob, report: Reporter = silent) -> Chat:
    loaded = load_stored(open_model(job.model, report), job.loading, report)
    history = [Message("system", checked_text(job.system))] if job.system else []
    return Chat(loaded, job.sampling, history, job.context, report)
