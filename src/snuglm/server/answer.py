"""The response to one request, whole or in chunks, as its replies are decoded."""

import asyncio
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any

from snuglm.infer.request import Request
from snuglm.server.errors import ApiError
from snuglm.server.parameters import Parameters

Json = dict[str, Any]


class Choice(ABC):
    """One reply. The other thread writes its text before it sets `done`, so `done` is read first."""

    def __init__(self, request: Request) -> None:
        self.request = request

    @property
    def finish_reason(self) -> str:
        return "stop" if self.request.stopped else "length"

    @abstractmethod
    def whole(self) -> Json:
        """Once it is done."""

    @abstractmethod
    def news(self, done: bool) -> list[Json]:
        """The chunks of what has come since the last call."""


@dataclass(frozen=True)
class Kind:
    id_prefix: str
    whole: str
    chunk: str


@dataclass(frozen=True)
class Answer:
    kind: Kind
    model: str
    given: Parameters
    choices: Sequence[Choice]

    def _heading(self, kind: str) -> Json:
        id = f"{self.kind.id_prefix}-{uuid.uuid4().hex}"
        return {"id": id, "object": kind, "created": int(time.time()), "model": self.model}

    def _usage(self) -> Json:
        read = sum(len(choice.request.prompt) for choice in self.choices[:: self.given.n])
        written = sum(choice.request.tokens_generated for choice in self.choices)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    async def whole(self, changed: asyncio.Event) -> Json:
        for choice in self.choices:
            while not _is_done(choice.request):
                await changed.wait()
                changed.clear()
        choices = [{"index": at} | choice.whole() for at, choice in enumerate(self.choices)]
        return self._heading(self.kind.whole) | {"choices": choices, "usage": self._usage()}

    async def chunks(self, changed: asyncio.Event) -> AsyncIterator[Json]:
        counts = self.given.stream_options.include_usage
        heading, unfinished = self._heading(self.kind.chunk), dict(enumerate(self.choices))
        heading |= {"usage": None} if counts else {}
        while unfinished:
            await changed.wait()
            changed.clear()
            for at, choice in list(unfinished.items()):
                if done := _is_done(choice.request):
                    del unfinished[at]
                for news in choice.news(done):
                    yield heading | {
                        "choices": [{"index": at, "logprobs": None, "finish_reason": None} | news]
                    }
        if counts:
            yield heading | {"choices": [], "usage": self._usage()}


def _is_done(request: Request) -> bool:
    done, error = request.done, request.error
    if error:
        raise error if isinstance(error, ApiError) else ApiError(str(error), status=500)
    return done
