"""Saving, loading and resetting the cache, and unloading the model."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from starlette.responses import Response

from mlxrunner.api.exchange import Exchange, json_response
from mlxrunner.cache.saved import SavedCache, SavedCacheError
from mlxrunner.decoder import Decoder
from mlxrunner.models.checkpoint import LoadError
from mlxrunner.ranks import launched_group
from mlxrunner.readout import Readout
from mlxrunner.request import RequestError

T = TypeVar("T")


def _reported(action: Callable[..., T], *args: Any) -> T:
    try:
        return action(*args)
    except SavedCacheError as error:
        raise RequestError(error.status, str(error), "name") from error
    except LoadError as error:
        raise RequestError(409, str(error)) from error


def _alone(what: str) -> None:
    if launched_group():
        raise RequestError(501, f"{what} is not supported when the model is split across ranks")


async def _named(exchange: Exchange) -> tuple[SavedCache, str]:
    _alone("saving or loading a cache")
    service = exchange.language
    saved = _reported(SavedCache, service.settings.saved_caches, exchange.fields().string("name"))
    return saved, await asyncio.to_thread(_reported, lambda: service.identity)


async def save(exchange: Exchange) -> Response:
    service, (saved, identity) = exchange.language, await _named(exchange)
    tokens = await asyncio.to_thread(service.encode, exchange.fields().string("prompt"), "prompt", bos=True)
    sizes = []

    def write(cache: Any) -> None:
        assert service.engine.worker
        sizes.append(_reported(saved.save, identity, tokens, cache, service.engine.worker.prefix))

    await exchange.scores([partial(Readout, tokens, {}, then=write)])
    return json_response({"name": saved.name, "tokens": len(tokens), "bytes": sizes[0]})


async def load(exchange: Exchange) -> Response:
    saved, identity = await _named(exchange)
    loading = exchange.language.engine.call(lambda decoder: _reported(saved.load, identity, decoder.prefix))
    return json_response({"name": saved.name, "tokens": await asyncio.wrap_future(loading)})


async def reset(exchange: Exchange) -> Response:
    await asyncio.wrap_future(exchange.language.engine.call(Decoder.reset, loading=False))
    return json_response({"ok": True})


async def unload(exchange: Exchange) -> Response:
    _alone("unloading")
    await asyncio.wrap_future(exchange.service.engine.unload())
    return json_response({"ok": True})
