"""`snug serve`: uvicorn in a thread, and the model in the caller's, where signals arrive."""

import ipaddress
import os
import socket
import threading

import uvicorn

from snuglm.config.serving import KEY_VARIABLE, ServeJob
from snuglm.core.errors import UserError
from snuglm.core.events import Notice, Reporter
from snuglm.core.units import format_size
from snuglm.infer.chat import chat_context
from snuglm.infer.generator import Generator
from snuglm.infer.loading import load_stored
from snuglm.server.app import Api
from snuglm.server.served import Served
from snuglm.server.worker import Worker
from snuglm.weights.locate import open_model

GRACE_SECONDS = 2


class Server:
    def __init__(self, job: ServeJob, listener: socket.socket, report: Reporter) -> None:
        self.job, self.listener, self.report = job, listener, report
        self.key = (job.api_key or os.environ.get(KEY_VARIABLE, "")).strip()
        stored = open_model(job.model, report)
        context = chat_context(stored, job.context, report)
        generator = Generator.of(load_stored(stored, job.loading, report), context, report, job.batch_size)
        self.served = Served(stored, job.model, job.name, generator.context)
        self.worker = Worker(generator, job.max_queue, report)
        app = Api(self.served, self.worker, self.key, job.max_body, report).app
        options = {
            "loop": "asyncio",
            "ws": "none",
            "lifespan": "off",
            "log_config": None,
            "access_log": False,
        }
        self.http = uvicorn.Server(uvicorn.Config(app, timeout_graceful_shutdown=GRACE_SECONDS, **options))  # type: ignore[arg-type]

    def run(self) -> None:
        thread = threading.Thread(target=self._listen, name="snug-serve", daemon=True)
        for notice in self._notices():
            self.report(notice)
        thread.start()
        try:
            self.worker.run()
        finally:
            self.http.should_exit = True
            thread.join(2 * GRACE_SECONDS)

    def stop(self) -> None:
        self.worker.stopping = True

    def _listen(self) -> None:
        try:
            self.http.run([self.listener])
        finally:
            self.stop()

    def _notices(self) -> list[Notice]:
        host, port = self.listener.getsockname()[:2]
        url = f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
        job, served, at_once = self.job, self.served, self.worker.generator.decoder.room.sequences
        limits = (
            f"Limits: {served.context:,} tokens of prompt and reply, {format_size(job.max_body)} a request, "
            f"{job.max_queue:,} replies in the queue, {at_once:,} at once."
        )
        return [
            *exposure(host, self.key),
            Notice(limits),
            Notice(f"Serving {served.name} at {url} until Ctrl-C."),
        ]


def exposure(address: str, key: str) -> list[Notice]:
    if key or ipaddress.ip_address(address).is_loopback:
        return []
    text = f"Anyone who can reach this machine on {address} can use the model. Give --api-key."
    return [Notice(text, warning=True)]


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, UnicodeError, TypeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise UserError(
            f"Cannot listen on {host}, port {port}: {cause}. Give another --port or --host."
        ) from None
    # Connections inherit it. Without it a small chunk can wait 40 ms for the last one's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve(job: ServeJob, report: Reporter) -> None:
    # The port comes first, so that a taken one is found before a long load.
    with listen(job.host, job.port) as listener:
        Server(job, listener, report).run()
