"""The routes, and what HTTP asks of every request: a key, a size, and a client that is still there."""

import asyncio
import hmac
import re
from collections.abc import AsyncIterator
from typing import Any

import msgspec
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from snuglm.core.errors import UserError, first_line
from snuglm.core.events import Notice, Reporter
from snuglm.server.answer import Answer
from snuglm.server.chat import Chats
from snuglm.server.completions import complete, prompts_of
from snuglm.server.errors import ApiError
from snuglm.server.parameters import ChatParameters, CompletionParameters, P, parse
from snuglm.server.served import Served
from snuglm.server.worker import Worker

ROUTES = "/v1/chat/completions, /v1/completions, /v1/models and /health"
LOCAL_PAGE = re.compile(r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?|(?!https?:)[\w-]+://.*")


class Api:
    def __init__(
        self, served: Served, worker: Worker, key: str | None, max_body: int, report: Reporter
    ) -> None:
        self.served, self.worker, self.key, self.max_body = served, worker, key, max_body
        self.chats: Chats | UserError
        try:
            self.chats = Chats(served)
        except UserError as error:
            self.chats = error
            report(Notice(f"Only /v1/completions is served. {error}", warning=True))
        routes = [
            Route("/health", self.health),
            Route("/v1/models", self.models),
            Route("/v1/models/{name:path}", self.model),
            Route("/v1/completions", self.completions, methods=["POST"]),
            Route("/v1/chat/completions", self.chat, methods=["POST"]),
        ]
        handled = (ApiError, HTTPException, ClientDisconnect, Exception)
        self.app = Starlette(routes=routes, exception_handlers=dict.fromkeys(handled, _refusal))

    async def health(self, request: Request) -> Response:
        return _json({"status": "ok", "queue": self.worker.taken})

    async def models(self, request: Request) -> Response:
        self._check_key(request)
        return _json({"object": "list", "data": [self.served.card()]})

    async def model(self, request: Request) -> Response:
        self._check_key(request)
        self.served.check_name(request.path_params["name"])
        return _json(self.served.card())

    async def completions(self, request: Request) -> "_Decoding":
        given = await self._parameters(request, CompletionParameters)
        self.worker.check_room(given.n * len(prompts_of(given)))
        return _Decoding(await run_in_threadpool(complete, self.served, given), self.worker)

    async def chat(self, request: Request) -> "_Decoding":
        given = await self._parameters(request, ChatParameters)
        if isinstance(self.chats, UserError):
            raise ApiError(str(self.chats), "messages")
        self.worker.check_room(given.n)
        return _Decoding(await run_in_threadpool(self.chats.answer, given), self.worker)

    def _check_key(self, request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if self.key and not (
            scheme.lower() == "bearer" and hmac.compare_digest(given.encode("latin-1"), self.key.encode())
        ):
            text = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise ApiError(text, code="invalid_api_key", status=401)

    async def _parameters(self, request: Request, kind: type[P]) -> P:
        self._check_key(request)
        # Any page that the user has open can post to loopback.
        origin = request.headers.get("origin")
        if origin and not self.key and not LOCAL_PAGE.fullmatch(origin):
            text = "Requests from web pages need a key. Start the server with --api-key."
            raise ApiError(text, code="foreign_origin", status=403)
        self._check_size(int(request.headers.get("content-length", 0)))
        body = bytearray()
        async for piece in request.stream():
            body += piece
            self._check_size(len(body))
        given = parse(bytes(body), kind)
        self.served.check_name(given.model)
        return given

    def _check_size(self, size: int) -> None:
        if size > self.max_body:
            text = f"The request is larger than {self.max_body:,} bytes, the server's --max-body."
            raise ApiError(text, code="request_too_large", status=413)


class _Decoding:
    """A response that holds its places in the queue for as long as the client stays."""

    def __init__(self, answer: Answer, worker: Worker) -> None:
        self.answer, self.worker = answer, worker

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def until_the_client_leaves() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        async def respond() -> None:
            if self.answer.given.stream:
                headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
                events = StreamingResponse(self._events(changed), 200, headers, "text/event-stream")
                await events.stream_response(send)
            else:
                await _json(await self.answer.whole(changed))(scope, receive, send)

        with self.worker.decoding([choice.request for choice in self.answer.choices]) as changed:
            tasks = [asyncio.create_task(respond()), asyncio.create_task(until_the_client_leaves())]
            try:
                for finished in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
                    finished.result()
            finally:
                for task in tasks:
                    task.cancel()

    async def _events(self, changed: asyncio.Event) -> AsyncIterator[bytes]:
        try:
            async for chunk in self.answer.chunks(changed):
                yield b"data: %s\n\n" % msgspec.json.encode(chunk)
        except ApiError as error:
            yield b"data: %s\n\n" % msgspec.json.encode(error.body())
        yield b"data: [DONE]\n\n"


def _json(content: Any, status: int = 200, headers: Any = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


async def _refusal(request: Request, error: Exception) -> Response:
    headers = getattr(error, "headers", None)
    if isinstance(error, HTTPException):
        text = f"There is no {request.method} {request.url.path}. This server has {ROUTES}."
        error = ApiError(text, code="unknown_url", status=error.status_code)
    elif not isinstance(error, ApiError):
        error = ApiError(f"{type(error).__name__}: {first_line(error)}", status=500)
    return _json(error.body(), error.status, headers)
