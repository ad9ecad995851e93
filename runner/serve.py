"""The server process, from binding its port to its exit."""

import asyncio
import json
import logging
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import uvicorn

from mlxrunner import ranks
from mlxrunner.api.app import create_app, is_loopback
from mlxrunner.api.exchange import SHUTTING_DOWN, Exchange, Service
from mlxrunner.assembly import cache_budget, load_options
from mlxrunner.engine import Engine
from mlxrunner.models.laya import AGENT_CONFIG
from mlxrunner.models.sources import find_checkpoint
from mlxrunner.request import RequestError
from mlxrunner.ring import watch_ring
from mlxrunner.scoring.decision import DecisionService
from mlxrunner.service import LanguageService
from mlxrunner.settings import Settings

log = logging.getLogger(__name__)

_GRACE_SECONDS = 0.5  # for last lines to reach their clients


def _bind(host: str, port: int) -> socket.socket:
    """Bound, and not listening until the model is loaded: parents take any answer as ready."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise OSError(
            f"cannot listen on {host} port {port} ({error.strerror}); pick another with --port or --host"
        ) from error
    return listener


class _Process:
    """Ends the process in order: open requests get an error line, and no thread is waited for."""

    def __init__(self) -> None:
        self.active: set[Exchange] = set()
        self.loop: asyncio.AbstractEventLoop | None = None
        self._leaving = threading.Lock()

    def leave(self, code: int, error: RequestError = SHUTTING_DOWN) -> None:
        if not self._leaving.acquire(blocking=False):
            return
        if self.loop is None or not (self.active or code):
            os._exit(code)
        for exchange in list(self.active):
            self.loop.call_soon_threadsafe(exchange.abort, error)
        threading.Timer(_GRACE_SECONDS, os._exit, [code]).start()

    def fail(self, message: str) -> None:
        print(f"Error: {message}", file=sys.stderr, flush=True)
        self.leave(1, RequestError(500, message))

    def died(self, error: BaseException) -> None:
        log.debug("its traceback", exc_info=error)
        self.fail(f"the generation thread died: {type(error).__name__}: {error}")


def open_service(
    model: str, settings: Settings, on_death: Callable[[BaseException], None], *, download: bool
) -> Service:
    checkpoint = find_checkpoint(model, download=download)
    if AGENT_CONFIG in checkpoint.files:
        return DecisionService(checkpoint, settings, on_death)
    return LanguageService(checkpoint, settings, on_death, download=download)


def _keep_in_touch(engine: Engine[Any]) -> None:
    while engine.alive:
        time.sleep(ranks.IDLE_SECONDS)
        engine.call(lambda decoder: decoder.busy or decoder.model.idle()).exception()


def serve(model: str, port: int, settings: Settings, *, download: bool) -> NoReturn:
    if not is_loopback(settings.host) and not settings.api_key:
        raise ValueError(f"listening on {settings.host} needs --api-key, or MLXRUNNER_API_KEY")
    process = _Process()
    if group := ranks.launched_group():
        watch_ring(process.fail)
    if group and group.rank():
        ranks.follow(find_checkpoint(model, download=download), load_options(settings), partial(cache_budget, settings))
    listener = _bind(settings.host, port)
    service = open_service(model, settings, process.died, download=download)
    if group:
        threading.Thread(target=_keep_in_touch, args=[service.engine], daemon=True).start()
    config = uvicorn.Config(
        create_app(service, process.active),
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        timeout_keep_alive=120,
    )
    server = uvicorn.Server(config)
    server.handle_exit = lambda *_: process.leave(0)  # type: ignore[method-assign]

    async def run() -> None:
        process.loop = asyncio.get_running_loop()
        listener.listen(config.backlog)
        host, chosen = listener.getsockname()[:2]
        url = f"http://[{host}]:{chosen}" if ":" in host else f"http://{host}:{chosen}"
        print(json.dumps({"port": chosen, "url": url}), flush=True)
        await server.serve([listener])

    # The HTTP thread needs the interpreter only briefly; the generation thread must not wait long to get it back.
    sys.setswitchinterval(0.001)
    asyncio.run(run())
    os._exit(0)
