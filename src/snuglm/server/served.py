"""The model as both endpoints see it: its names, its limits and its tokens."""

import math
import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from snuglm.infer.request import Request
from snuglm.infer.sampler import Sampler
from snuglm.server.errors import ApiError
from snuglm.server.parameters import Parameters
from snuglm.weights.stored import StoredModel

# JSON has no infinity. This is OpenAI's stand-in.
LEAST_LOGPROB = -9999.0


class Served:
    def __init__(self, stored: StoredModel, given: str, name: str | None, context: int) -> None:
        self.stored, self.tokenizer, self.context = stored, stored.tokenizer, context
        self.name, self.created = name or given, int(time.time())
        self.names = {"", self.name, given, given.rstrip("/\\"), stored.name, Path(given).name}
        self._special = {token: text.encode() for text, token in self.tokenizer.special_ids.items()}
        self._longest_token = max(len(self.spelling(token)) for token in range(self.tokenizer.vocab_size))

    def card(self) -> dict[str, Any]:
        return {
            "id": self.name,
            "object": "model",
            "created": self.created,
            "owned_by": "snuglm",
            "max_model_len": self.context,
        }

    def check_name(self, name: str) -> None:
        if name not in self.names:
            text = f"The model {name!r} is not served here. Ask for {self.name!r}."
            raise ApiError(text, "model", "model_not_found", 404)

    def check_characters(self, count: int, param: str) -> None:
        """Spares tokenizing what cannot fit."""
        if count > self.context * self._longest_token:
            raise self._too_long(f"The prompt has {count:,} characters", param)

    def check_ids(self, ids: Collection[int], param: str) -> None:
        if ids and not 0 <= min(ids) <= max(ids) < self.stored.spec.vocab_size:
            raise ApiError(f"Token ids go from 0 to {self.stored.spec.vocab_size - 1}.", param)

    def room_after(self, prompt: Sequence[int], wanted: int | None, param: str) -> int:
        """How many tokens the reply may have: those wanted, or all that are left."""
        left = self.context - len(prompt)
        if left < (1 if wanted is None else wanted):
            more = f", max_tokens asks for {wanted:,} more" if wanted else ""
            raise self._too_long(f"The prompt has {len(prompt):,} tokens{more}", param)
        return left if wanted is None else wanted

    def _too_long(self, cause: str, param: str) -> ApiError:
        text = f"{cause}, and the model's maximum context length is {self.context:,} tokens. Shorten it."
        return ApiError(text, param, "context_length_exceeded")

    def requests(
        self, given: Parameters, prompt: list[int], max_tokens: int, stop_ids: Collection[int], **options: Any
    ) -> list[Request]:
        """The `n` replies to one prompt."""
        bias = {int(token): shift for token, shift in given.logit_bias.items()}
        self.check_ids(bias, "logit_bias")
        sampling = given.sampling(max_tokens).with_defaults(self.stored.inherited.sampling)
        samplers = (Sampler(sampling.numbered(number), bias) for number in range(given.n))
        return [Request(prompt, sampler, stop_ids, self.tokenizer, **options) for sampler in samplers]

    def spelling(self, token: int) -> bytes:
        return self._special.get(token) or self.tokenizer.token_bytes(token)

    def token_name(self, token: int) -> str:
        """Part of a character is written as its bytes, so that no two tokens look alike."""
        spelling = self.spelling(token)
        try:
            return spelling.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def finite(logprob: float) -> float:
    return max(logprob, LEAST_LOGPROB) if math.isfinite(logprob) else LEAST_LOGPROB
