"""The routes, who may use them, and the server's start and end."""

import asyncio
import contextlib
import hmac
import ipaddress
import json
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import prometheus_client as prometheus
import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from pegasus import terminal
from pegasus.errors import Failure, UserError
from pegasus.inference.predictor import Prediction
from pegasus.serving import protocol
from pegasus.serving.batching import Batcher
from pegasus.serving.protocol import MOST_BODY_BYTES, Refusal

_log = logging.getLogger(__name__)

KEY_VARIABLE = "PEGASUS_API_KEY"
_LEAST_KEY_LENGTH = 16
_BODY_SECONDS = 30
_CLIENT_LEFT = 499  # As nginx counts it.
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_HEADERS[503] = _HEADERS[429]


class Endpoint:
    def __init__(self, key: str) -> None:
        self._key = key
        self._batcher: Batcher | None = None
        self._registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        own: dict[str, Any] = {"namespace": "pegasus", "registry": registry}
        self._requests = prometheus.Counter("requests", "Requests to POST /.", ["status"], **own)
        self._seconds = prometheus.Histogram("request_seconds", "Time to a summary.", **own)
        self._truncated = prometheus.Counter("truncated_inputs", "Inputs that were cut.", **own)
        self._batches = prometheus.Summary("batch_size", "Texts in a batch.", **own)
        self._waiting = prometheus.Gauge("waiting_texts", "Texts in the queue.", **own)
        routes = [
            Route("/", self._summarize, methods=["POST"]),
            Route("/health", self._health),
            Route("/metrics", self._metrics),
        ]
        handlers = dict.fromkeys((Refusal, HTTPException), _refuse)
        self.app = Starlette(routes=routes, exception_handlers=handlers)

    def open(self, batcher: Batcher) -> None:
        batcher.on_batch = self._batches.observe
        self._waiting.set_function(lambda: batcher.waiting)
        self._batcher = batcher

    async def _health(self, request: Request) -> Response:
        self._ready()
        return _json({"status": "ok"})

    async def _metrics(self, request: Request) -> Response:
        self._check_the_client(request)
        text = prometheus.generate_latest(self._registry)
        return Response(text, media_type=prometheus.CONTENT_TYPE_LATEST)

    async def _summarize(self, request: Request) -> Response:
        began, status = time.perf_counter(), 200
        try:
            self._check_the_client(request)
            batcher = self._ready()
            asked = protocol.parse(await _body(request), batcher.params)
            found = await _predictions(request, batcher, asked)
            cut = [number for number, each in enumerate(found, 1) if each.input_truncated]
            self._truncated.inc(len(cut))
            if cut and not asked.may_truncate:
                raise Refusal(
                    422,
                    f"Input {cut[0]} is over the model's {batcher.params.max_input_len} tokens. "
                    "Shorten it, or remove truncation.",
                )
            self._seconds.observe(time.perf_counter() - began)
            return _json(list(map(_answer, found)))
        except ClientDisconnect:
            return Response(status_code=(status := _CLIENT_LEFT))
        except Exception as error:
            status = error.status if isinstance(error, Refusal) else 500
            raise
        finally:
            self._requests.labels(status).inc()

    def _ready(self) -> Batcher:
        if not self._batcher:
            raise Refusal(503, "The model is being loaded. Try again shortly.")
        return self._batcher

    def _check_the_client(self, request: Request) -> None:
        headers = request.headers
        if self._key:
            scheme, _, token = headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(token.strip().encode(), self._key.encode())
            if not (is_right and scheme.lower() == "bearer"):
                raise Refusal(401, "Send the server's key, as in Authorization: Bearer KEY.")
        # A web page can make a browser call loopback, and a proxy can bring in the whole network.
        elif "origin" in headers or not _names_loopback(headers.get("host", "")):
            raise Refusal(
                403,
                f"Without {KEY_VARIABLE}, this server answers only programs that call localhost. "
                "Start it with a key.",
            )


async def _body(request: Request) -> bytes:
    too_large = Refusal(413, f"The body is over {MOST_BODY_BYTES:,} bytes. Send less at once.")
    if int(request.headers.get("content-length", 0)) > MOST_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for piece in request.stream():
                body += piece
                if len(body) > MOST_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise Refusal(408, f"The body took over {_BODY_SECONDS} s to arrive.") from None
    return bytes(body)


async def _predictions(
    request: Request, batcher: Batcher, asked: protocol.Request
) -> list[Prediction]:
    futures = batcher.submit(asked.texts, asked.decoding)
    waited = map(asyncio.wrap_future, futures)
    results: asyncio.Future[Any] = asyncio.gather(*waited, return_exceptions=True)
    leaving = asyncio.ensure_future(request.receive())  # After the body, only that can come.
    try:
        await asyncio.wait([results, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not results.done():
            raise ClientDisconnect
        return [future.result() for future in futures]
    finally:
        leaving.cancel()
        for future in futures:
            future.cancel()


def _answer(prediction: Prediction) -> dict[str, object]:
    return {
        "summary_text": prediction.text,
        "input_truncated": prediction.input_truncated,
        "hit_length_cap": prediction.hit_length_cap,
    }


def _json(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps(value), status, headers, "application/json")


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        text = f"{error.detail}. The routes are POST /, GET /health and GET /metrics."
        return _json({"error": text}, error.status_code, error.headers)
    assert isinstance(error, Refusal)
    return _json({"error": str(error)}, error.status, _HEADERS.get(error.status))


def _names_loopback(host_header: str) -> bool:
    name, colon, port = host_header.lower().rpartition(":")
    name = name if colon and port.isdecimal() else host_header.lower()
    with contextlib.suppress(ValueError):
        return name == "localhost" or ipaddress.ip_address(name.strip("[]")).is_loopback
    return False


def serve(host: str, port: int, load: Callable[[], Batcher]) -> None:
    """Answers until it is interrupted, and then finishes what it has accepted."""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    endpoint = Endpoint(key)
    # The access log would hold each URL, which a client may have put a text into.
    config = uvicorn.Config(
        endpoint.app, log_config=None, access_log=False, ws="none", proxy_headers=False
    )
    server = uvicorn.Server(config)
    with _listening(host, port, key) as listener, contextlib.ExitStack() as stack:
        # In a thread, so that /health answers while this one loads the model and takes signals.
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            with terminal.busy("warming up"):
                endpoint.open(stack.enter_context(contextlib.closing(load())))
            _wait(thread, *listener.getsockname()[:2])
        finally:
            server.should_exit = True
            thread.join()


def _wait(thread: threading.Thread, address: str, port: int) -> None:
    with terminal.idle(), contextlib.suppress(KeyboardInterrupt):
        _log.info("Serving at http://%s:%d", f"[{address}]" if ":" in address else address, port)
        while thread.is_alive():  # An interrupted `join` would take the thread for ended.
            time.sleep(0.2)
        raise Failure("The HTTP server has stopped. Start it again.")
    _log.info("Finishing the requests that were accepted.")


def _listening(host: str, port: int, key: str) -> socket.socket:
    fix = f"Set {KEY_VARIABLE} to a secret, such as the output of `openssl rand -hex 32`."
    if key and not (len(key) >= _LEAST_KEY_LENGTH and key.isascii() and key.isprintable()):
        raise UserError(f"A key needs {_LEAST_KEY_LENGTH} or more ASCII characters. {fix}")
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (key or ipaddress.ip_address(address[0]).is_loopback):
            raise UserError(f"--host={host} lets other machines in, so it needs a key. {fix}")
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"Cannot listen on port {port} of {host!r} ({error}). Choose another --port or --host."
        ) from None
    # Otherwise an answer's body would wait 40 ms for the client to acknowledge its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
