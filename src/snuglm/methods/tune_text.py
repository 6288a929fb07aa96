"""`tune` on plain text, which the model learns to continue."""

from dataclasses import replace
from functools import cached_property

from snuglm.config.spec import ModelSpec
from snuglm.core.errors import UserError
from snuglm.data.chat.encoding import Encoding
from snuglm.data.chat.passages import TextKind, text_kind
from snuglm.data.tokenizer.tokenizer import Tokenizer
from snuglm.methods.sft import Sizes
from snuglm.methods.tune import TuneSft
from snuglm.plan import tune_defaults


class TuneText(TuneSft):
    name, command, title = "tune-text", "tune --method text", "Tuning on text"
    chats, unit = False, "passages"
    uncompiled_because = "passages differ in length, and each length would compile anew"

    @cached_property
    def _kind(self) -> TextKind:
        return text_kind(self.job.data, self.job.reading, self.job.fields) or "documents"

    def _context(self, spec: ModelSpec) -> int:
        return self.job.context or min(spec.context, tune_defaults.PASSAGE_TOKENS)

    def _encoding(self, context: int, spec: ModelSpec) -> Encoding:
        return replace(super()._encoding(context, spec), text=self._kind)

    def tokenizer(self) -> Tokenizer:
        """It gains no chat template."""
        if self.run.tokenizer.is_dir() and (self.run.checkpoints.steps() or self.base_if_present is None):
            return Tokenizer.load(self.run.tokenizer)
        assert self.base is not None
        return self.base.tokenizer

    def check(self) -> None:
        super().check()
        if self.job.scoring.metric or self.job.fields.prompt_field or self.job.fields.reply_field:
            raise UserError(
                "Plain text has no prompts or replies, and is judged by its loss. Drop --metric and the "
                "flags for columns, or give --method sft."
            )

    def defaults(self, sizes: Sizes, batch_size: int | None, spec: ModelSpec) -> tune_defaults.Defaults:
        return tune_defaults.for_text(sizes.examples, batch_size, spec)
