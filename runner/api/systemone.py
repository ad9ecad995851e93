"""POST /v1/systemone and /v1/prewarm: typed questions about a state."""

import asyncio
import uuid
from concurrent.futures import Future
from functools import partial
from typing import Any

from starlette.responses import Response

from mlxrunner.api.exchange import LARGEST_BODY, Exchange, json_response
from mlxrunner.api.fields import Fields
from mlxrunner.media import MOST_MEDIA, Attachment
from mlxrunner.models.laya import Verdict
from mlxrunner.readout import Readout
from mlxrunner.request import RequestError
from mlxrunner.scoring.decision import DecisionService
from mlxrunner.scoring.letters import LetterOptions, LetterReadout
from mlxrunner.scoring.questions import KINDS, Question, as_text

MOST_QUESTIONS, MOST_OPTIONS, MOST_PERMUTATIONS = 400, 255, 16


def error_response(error: RequestError) -> Response:
    """`error` is what Ollama's client reads, and `detail` what TypeSafe's does."""
    detail: Any = {"error_type": "api_usage_error", "message": str(error)}
    if error.status == 422:
        detail = [{"loc": ["body", *(error.field or "").split(".")], "msg": str(error), "type": "value_error"}]
    return json_response({"error": str(error), "detail": detail}, error.status)


def _question(name: str, fields: Fields) -> Question:
    kind = fields.string("type")
    if kind not in KINDS:
        raise fields.error("type", f"must be one of {', '.join(KINDS)}")
    for key in ("labels", "option_order"):
        if key in fields:
            raise fields.error(key, "is not supported")
    options: dict[str, Any]
    if kind == "noul":
        given = {key.lower(): value for key, value in fields.child("criteria").raw.items()}
        if not given.keys() <= {"true", "false"}:
            raise fields.error("criteria", 'may have only the keys "true" and "false"')
        options = {key: given.get(key) for key in ("false", "true")}
    elif kind == "score":
        options = {str(level): text for level, text in enumerate(fields.get("criteria", list, required=True))}
        if None in options.values():
            raise fields.error("criteria", "must describe every level")
    elif isinstance(options := fields.get("criteria", dict, list, required=True), list):
        names = fields.strings("criteria", MOST_OPTIONS, 1 << 16)
        if len(options := dict.fromkeys(names)) < len(names):
            raise fields.error("criteria", "names an option twice")
    if not 1 <= len(options) <= MOST_OPTIONS:
        raise fields.error("criteria", f"must have 1 to {MOST_OPTIONS} entries")
    return Question(name, kind, as_text(fields.get("instructions", str, dict, list)), options)


def _state(fields: Fields) -> Any:
    if fields.get("assets"):
        raise fields.error("assets", "is not supported; send pictures as base64 in images")
    return fields.get("state", str, dict, list, required=True)


def _letter_readout(exchange: Exchange, fields: Fields) -> LetterReadout:
    prefix = fields.string("letter_prefix", "auto")
    options = LetterOptions(
        None if prefix == "auto" else prefix,
        fields.string("assistant_prefix", ""),
        fields.integer("permutations", 1, 1, MOST_PERMUTATIONS),
        fields.number("temperature", 1, 0.01, 100),
    )
    images = fields.strings("images", MOST_MEDIA, LARGEST_BODY)
    media = [Attachment("image", image, f"images[{i}]") for i, image in enumerate(images)]
    return LetterReadout(exchange.language, _state(fields), media, options)


async def _by_letters(exchange: Exchange, fields: Fields, questions: list[Question]) -> dict[str, Any]:
    readout = _letter_readout(exchange, fields)
    cached: list[int] = []

    async def read(prompts: list[tuple[list[int], list[int]]]) -> list[list[float]]:
        results = await exchange.scores(
            partial(Readout, tokens, {len(tokens) - 1: labels}) for tokens, labels in prompts
        )
        cached.extend(result.cached_tokens for result in results)
        return [[logprob.value for position in result.positions.values() for logprob in position] for result in results]

    answers = await readout.answers(questions, read)
    return {
        "answers": answers,
        "usage": {"input_tokens": readout.input_tokens, "output_tokens": 0, "cached_tokens": sum(cached)},
    }


async def _by_decision_model(
    exchange: Exchange, service: DecisionService, fields: Fields, questions: list[Question]
) -> dict[str, Any]:
    for key in ("letter_prefix", "assistant_prefix", "permutations", "temperature", "images"):
        if fields.get(key) not in (None, []):
            raise fields.error(key, "applies to chat models, not to a decision model")
    items, usage = await asyncio.to_thread(service.lay_out, _state(fields), questions)
    exchange.admit()
    results: list[Future[Verdict]] = [Future() for _ in items]
    await asyncio.wrap_future(service.engine.call(lambda judge: judge.queue.extend(zip(items, results))))
    verdicts = await asyncio.gather(*map(asyncio.wrap_future, results))
    return {"answers": {q.name: service.answer(q, verdict) for q, verdict in zip(questions, verdicts)}, "usage": usage}


async def systemone(exchange: Exchange) -> Response:
    fields = exchange.fields(status=422)
    asked = fields.child("questions", required=True)
    if not 1 <= len(asked.raw) <= MOST_QUESTIONS:
        raise fields.error("questions", f"must have 1 to {MOST_QUESTIONS} entries")
    questions = [_question(name, asked.child(name, required=True)) for name in asked.raw]
    if isinstance(exchange.service, DecisionService):
        result = await _by_decision_model(exchange, exchange.service, fields, questions)
    else:
        result = await _by_letters(exchange, fields, questions)
    response = json_response({"model": exchange.service.checkpoint.name, **result})
    response.headers["x-typesafe-request-id"] = uuid.uuid4().hex
    return response


async def prewarm(exchange: Exchange) -> Response:
    fields = exchange.fields(status=422)
    if isinstance(exchange.service, DecisionService):  # its attention is bidirectional: no prefix can be kept
        _state(fields)
        return json_response({"ok": True, "prompt_tokens": 0})
    tokens = await asyncio.to_thread(_letter_readout(exchange, fields).state_tokens)
    await exchange.scores([partial(Readout, tokens, {})])
    return json_response({"ok": True, "prompt_tokens": len(tokens)})
