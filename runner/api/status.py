"""Routes that never wait for the device: health, status, metrics, the model list and the tokenizer."""

import asyncio
from datetime import UTC, datetime

from starlette.responses import PlainTextResponse, Response

from mlxrunner.api.exchange import Exchange, json_response
from mlxrunner.decoder import Decoder
from mlxrunner.request import RequestError

LONGEST_TEXT = 5_000_000  # the tokenizer takes about 200 bytes for each character


def _check_alive(exchange: Exchange) -> None:
    if not exchange.service.engine.alive:
        raise RequestError(503, "the generation thread has stopped; the runner is exiting")


async def health(exchange: Exchange) -> Response:
    _check_alive(exchange)
    return json_response({"status": "ok", "loaded": exchange.service.engine.worker is not None})


async def status(exchange: Exchange) -> Response:
    _check_alive(exchange)
    worker = exchange.service.engine.worker
    memory = worker.nbytes if worker else 0
    return json_response({"Status": 0, "Progress": 100, "ContextLength": exchange.service.context, "Memory": memory})


async def metrics(exchange: Exchange) -> Response:
    worker = exchange.service.engine.worker
    current = {"memory_bytes": worker.nbytes if worker else 0}
    if isinstance(worker, Decoder):
        current |= {
            "requests_waiting": len(worker.scheduler.waiting),
            "requests_running": len(worker.scheduler.running),
            "preemptions_total": worker.scheduler.preemptions,
            "cache_bytes": worker.prefix.ledger.used,
            "cache_limit_bytes": worker.prefix.ledger.limit,
        }
    return PlainTextResponse(exchange.service.metrics.render(current), media_type="text/plain; version=0.0.4")


async def models(exchange: Exchange) -> Response:
    """`data` is for OpenAI's clients and `models` for TypeSafe's."""
    checkpoint = exchange.service.checkpoint
    created = datetime.fromtimestamp(checkpoint.modified, UTC)
    entry = {"id": checkpoint.name, "object": "model", "created": int(created.timestamp()), "owned_by": "mlxrunner"}
    described = {
        "name": checkpoint.name,
        "description": "Served by mlxrunner",
        "release_date": created.date().isoformat(),
    }
    return json_response(
        {"object": "list", "data": [entry | {"max_model_len": exchange.service.context}], "models": [described]}
    )


async def _tokenize(exchange: Exchange, text: str, *, bos: bool) -> list[int]:
    if len(text) > LONGEST_TEXT:
        raise RequestError(413, f"the text is longer than {LONGEST_TEXT:,} characters")
    return await asyncio.to_thread(exchange.service.tokenizer.encode, text, bos=bos)


async def tokenize_json(exchange: Exchange) -> Response:
    return json_response(
        {"tokens": await _tokenize(exchange, exchange.fields(any_case=True).string("content"), bos=False)}
    )


async def tokenize_text(exchange: Exchange) -> Response:
    return json_response(await _tokenize(exchange, exchange.text(), bos=True))


async def detokenize(exchange: Exchange) -> Response:
    ids, size = exchange.json(), exchange.language.vocab_size
    if not isinstance(ids, list) or not all(type(token) is int and 0 <= token < size for token in ids):
        raise RequestError(400, f"the body must be an array of token ids from 0 to {size - 1}")
    return json_response(await asyncio.to_thread(exchange.service.tokenizer.decode, ids))


async def embeddings(exchange: Exchange) -> Response:
    raise RequestError(501, "this runner does not compute embeddings")
