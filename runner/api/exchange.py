"""One HTTP request: reading it, sending work to the engine, and cancelling that if the client goes."""

import asyncio
import gzip
import io
import logging
import sys
import zlib
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

import orjson
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from mlxrunner.api.fields import Fields
from mlxrunner.request import Event, RequestError, Scores, Sink, Text
from mlxrunner.scoring.decision import DecisionService
from mlxrunner.sequence import Sequence
from mlxrunner.service import LanguageService

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

log = logging.getLogger(__name__)

Service = LanguageService | DecisionService
LARGEST_BODY = 32 << 20  # after decompression
MOST_WAITING = 256  # requests beyond those that run
_DEEPEST_JSON = 100
_GATHER_SECONDS = 0.016  # a stream is written once a frame at most: each write takes a core from the kernels
_DECOMPRESSORS: dict[str, Callable[..., Any]] = {"gzip": gzip.open, "zstd": zstd.open}
SHUTTING_DOWN = RequestError(503, "the runner is shutting down")


def json_response(value: Any, status: int = 200) -> Response:
    return Response(orjson.dumps(value), status, media_type="application/json")


def plain_error(error: RequestError) -> Response:
    """Ollama's parent shows the body to its user as it is."""
    return PlainTextResponse(str(error), error.status)


def json_error(error: RequestError) -> Response:
    return json_response({"error": str(error)}, error.status)


class Exchange:
    def __init__(self, service: Service, active: set["Exchange"], body: bytes) -> None:
        self.service, self.body, self._active = service, body, active
        self._sequences: list[Sequence] = []
        self._events: deque[tuple[int, Event]] = deque()
        self._arrival = asyncio.Event()
        self._gathering = False  # text that arrives now waits for a timer rather than waking the HTTP thread
        self._unsent: list[Any] = []
        self._send: Send | None = None

    @property
    def language(self) -> LanguageService:
        if not isinstance(self.service, LanguageService):
            name = self.service.checkpoint.name
            raise RequestError(
                400, f"{name} is a decision model: it cannot generate text, and answers only /v1/systemone"
            )
        return self.service

    def json(self) -> Any:
        try:
            value = orjson.loads(self.body.removeprefix(b"\xef\xbb\xbf"))
        except orjson.JSONDecodeError as error:
            raise RequestError(400, f"the body is not valid UTF-8 JSON: {error}") from error
        level = [value]
        for _ in range(_DEEPEST_JSON):
            containers = (item.values() if type(item) is dict else item for item in level if type(item) in (dict, list))
            if not (level := [item for container in containers for item in container]):
                return value
        raise RequestError(400, f"the body is nested more than {_DEEPEST_JSON} deep")

    def fields(self, **options: Any) -> Fields:
        return Fields(self.json(), **options)

    def text(self) -> str:
        try:
            return self.body.decode()
        except UnicodeDecodeError as error:
            raise RequestError(400, f"the body is not valid UTF-8: {error}") from error

    def admit(self) -> None:
        """Takes a place in the queue."""
        if self not in self._active and len(self._active) >= self.service.settings.parallel + MOST_WAITING:
            raise RequestError(503, f"the queue is full, with {len(self._active)} requests in hand; try again")
        self._active.add(self)

    def submit(self, makers: Iterable[Callable[[Sink], Sequence]]) -> AsyncIterator[tuple[int, Event]]:
        """Sends sequences to the engine together. Yields their events, each with its sequence's index, until all have
        ended; a failure of any is raised."""
        self.admit()
        loop = asyncio.get_running_loop()

        def post(index: int, event: Event) -> None:
            self._events.append((index, event))
            if not (self._gathering and isinstance(event, Text)):
                loop.call_soon_threadsafe(self._arrival.set)

        sequences = [make(partial(post, index)) for index, make in enumerate(makers)]
        self._sequences += sequences

        def report_failure(sent: "Future[Any]") -> None:
            if error := sent.exception():
                post(0, RequestError(500, f"the model could not be loaded: {error}"))

        self.language.engine.call(lambda decoder: list(map(decoder.add, sequences))).add_done_callback(report_failure)
        return self._follow(len(sequences))

    async def _follow(self, unfinished: int) -> AsyncIterator[tuple[int, Event]]:
        while unfinished:
            while not self._events:
                self._arrival.clear()
                await self._flush()
                if not self._events:
                    await self._arrival.wait()
            index, event = self._events.popleft()
            if not self._gathering:
                self._gathering = True
                asyncio.get_running_loop().call_later(_GATHER_SECONDS, self._stop_gathering)
            if isinstance(event, RequestError):
                raise event
            unfinished -= not isinstance(event, Text)
            yield index, event

    def _stop_gathering(self) -> None:
        self._gathering = False
        if self._events:
            self._arrival.set()

    async def stream(self, response: StreamingResponse, send: Send) -> None:
        """What is ready together is written together."""
        await send({"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers})
        self._send = send
        async for piece in response.body_iterator:
            self._unsent.append(piece)
        await send({"type": "http.response.body", "body": b"".join(self._unsent)})

    async def _flush(self) -> None:
        if self._send and self._unsent:
            body, self._unsent = b"".join(self._unsent), []
            await self._send({"type": "http.response.body", "body": body, "more_body": True})

    async def scores(self, makers: Iterable[Callable[[Sink], Sequence]]) -> list[Scores]:
        results = {index: event async for index, event in self.submit(makers) if isinstance(event, Scores)}
        return [results[index] for index in range(len(results))]

    def abort(self, error: RequestError) -> None:
        self._events.append((0, error))
        self._arrival.set()

    def close(self) -> None:
        for sequence in self._sequences:
            sequence.cancelled = True
        self._active.discard(self)


Handler = Callable[[Exchange], Awaitable[Response]]


@dataclass
class Endpoint:
    """An ASGI application around a handler, with errors in the shape of the handler's API."""

    _handler: Handler
    _on_error: Callable[[RequestError], Response]
    _service: Service
    _active: set[Exchange]
    _guard: Callable[[Headers], None]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        try:
            self._guard(headers)
            body = await _read_body(headers, receive)
        except RequestError as error:
            return await self._refusal(error)(scope, receive, send)
        exchange = Exchange(self._service, self._active, body)
        tasks = [asyncio.ensure_future(self._respond(exchange, scope, receive, send)), asyncio.ensure_future(receive())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)  # after the body, only a disconnect arrives
        finally:
            exchange.close()
            for task in tasks:
                task.cancel()

    def _refusal(self, error: RequestError) -> Response:
        response = self._on_error(error)
        if error.status == 503:
            response.headers["Retry-After"] = "1"
        return response

    async def _respond(self, exchange: Exchange, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await self._handler(exchange)
        except RequestError as error:
            response = self._refusal(error)
        except Exception as error:
            log.warning("%s failed with %s", scope["path"], type(error).__name__)
            log.debug("its traceback", exc_info=error)
            response = self._refusal(RequestError(500, f"{type(error).__name__}: {error}"))
        if isinstance(response, StreamingResponse):
            await exchange.stream(response, send)
        else:
            await response(scope, receive, send)


async def _read_body(headers: Headers, receive: Receive) -> bytes:
    too_large = RequestError(413, f"the body is larger than {LARGEST_BODY >> 20} MiB")
    if int(headers.get("content-length", 0)) > LARGEST_BODY:
        raise too_large
    received, more = bytearray(), True
    while more:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise RequestError(400, "the connection closed before the body ended")
        received += message.get("body", b"")
        more = message.get("more_body", False)
        if len(received) > LARGEST_BODY:
            raise too_large
    encoding = headers.get("content-encoding", "identity").lower()
    if encoding == "identity":
        return bytes(received)
    if encoding not in _DECOMPRESSORS:
        raise RequestError(415, f"Content-Encoding {encoding!r} is not one of {', '.join(_DECOMPRESSORS)}")
    try:
        body: bytes = await asyncio.to_thread(_DECOMPRESSORS[encoding](io.BytesIO(received)).read, LARGEST_BODY + 1)
    except (OSError, EOFError, zlib.error, zstd.ZstdError) as error:
        raise RequestError(400, f"the body is not valid {encoding}: {error}") from error
    if len(body) > LARGEST_BODY:
        raise too_large
    return body
