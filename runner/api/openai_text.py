"""POST /v1/completions."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from starlette.responses import Response

from mlxrunner.api import openai, options
from mlxrunner.api.exchange import Exchange
from mlxrunner.api.fields import Fields
from mlxrunner.generation import Generation
from mlxrunner.readout import Readout
from mlxrunner.request import Completion, Done, Logprob, Text
from mlxrunner.service import LanguageService
from mlxrunner.tokenizer.text import Tokenizer

MOST_PROMPTS = 256
_DEFAULT_MAX_TOKENS = 16


def _prompts(fields: Fields, service: LanguageService) -> list[tuple[str, list[int]]]:
    """A prompt is text or token ids, and there may be an array of either. Ids get no BOS."""
    given = fields.get("prompt", str, list, required=True)
    prompts = [given] if isinstance(given, str) or not given or type(given[0]) is int else given
    if len(prompts) * fields.integer("n", 1) > MOST_PROMPTS:
        raise fields.error("prompt", f"must have at most {MOST_PROMPTS} entries, counting each n times")
    results = []
    for prompt in prompts:
        if isinstance(prompt, str):
            results.append((prompt, service.encode(prompt, "prompt", bos=True, spare=1)))
        elif isinstance(prompt, list) and all(type(token) is int for token in prompt):
            tokens = service.checked(prompt, "prompt", spare=1)
            results.append((service.tokenizer.decode(tokens), tokens))
        else:
            raise fields.error("prompt", "must be text or token ids, or an array of either")
    return results


def _parse(fields: Fields, service: LanguageService) -> list[tuple[str, Completion]]:
    samplings, stops = openai.samplings(fields, service), options.read_stops(fields)
    top = fields.integer("logprobs", 0, 0, options.MOST_TOP_LOGPROBS) if "logprobs" in fields else None
    limit, constraint = fields.integer("max_tokens", _DEFAULT_MAX_TOKENS, 0), openai.read_constraint(fields)

    def request(tokens: list[int], sampling: Any) -> Completion:
        guides = [options.constrain(service, *constraint)] if constraint else []
        return Completion(tokens, limit and options.token_limit(limit, tokens, service), sampling, stops, top, guides)

    return [(text, request(tokens, sampling)) for text, tokens in _prompts(fields, service) for sampling in samplings]


class _Logprobs:
    """One choice's log-probabilities in the columns that this route uses."""

    def __init__(self, tokenizer: Tokenizer, offset: int) -> None:
        self._tokenizer, self._offset = tokenizer, offset

    def _text(self, token: int) -> str:
        spelled = self._tokenizer.token_bytes(token)
        try:
            return spelled.decode()
        except UnicodeDecodeError:  # replacement characters would make different tokens one key
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)

    def columns(self, entries: list[tuple[int, Logprob | None]]) -> dict[str, list[Any]]:
        result: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, logprob in entries:
            top = logprob and {self._text(t): options.floored(value) for t, value in [*logprob.top, logprob[:2]]}
            for column, value in zip(
                result.values(), (self._text(token), logprob and options.floored(logprob.value), top, self._offset)
            ):
                column.append(value)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in self._tokenizer.token_bytes(token))
        return result


async def _choices(
    exchange: Exchange, requests: list[tuple[str, Completion]], echo: bool, reply: openai.Reply
) -> AsyncIterator[dict[str, Any]]:
    service, top = exchange.language, requests[0][1].top_logprobs
    columns = [_Logprobs(service.tokenizer, 0 if echo else len(text)) for text, _ in requests]

    def choice(
        index: int, text: str, entries: list[tuple[int, Logprob | None]], done: Done | None = None
    ) -> dict[str, Any]:
        if done:
            reply.ended[index] = done
        logprobs = None if top is None else columns[index].columns(entries)
        return {
            "index": index,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": done and openai.finish_reason(done),
        }

    if echo:
        prompts = [request.prompt for _, request in requests]
        targets = [{} if top is None else {at: [token] for at, token in enumerate(prompt[1:])} for prompt in prompts]
        scored = await exchange.scores(
            partial(Readout, p[: -1 if len(p) > 1 else None], t, top=top or 0) for p, t in zip(prompts, targets)
        )
        for index, ((text, request), scores) in enumerate(zip(requests, scored)):
            logprobs = [None, *(scores.positions[at][0] for at in sorted(scores.positions))]
            yield choice(index, text, list(zip(request.prompt, logprobs)))
    if not requests[0][1].max_tokens:
        for index, (_, request) in enumerate(requests):
            yield choice(index, "", [], Done("length", None, len(request.prompt), 0, 0, 0, 0, 0, 0))
        return
    async for index, event in exchange.submit(
        partial(Generation, request, service.vocabulary) for _, request in requests
    ):
        if isinstance(event, Text):
            yield choice(index, event.text, [(event.logprob.token, event.logprob)] if event.logprob else [])
        elif isinstance(event, Done):
            # Scoring clients count on an entry for the sampled token even when it ends the turn.
            yield choice(index, "", [(event.logprob.token, event.logprob)] if echo and event.logprob else [], event)


async def completions(exchange: Exchange) -> Response:
    service, fields = exchange.language, exchange.fields()
    requests = await asyncio.to_thread(_parse, fields, service)
    reply = openai.Reply(fields, service, "text_completion", fields.integer("n", 1))
    exchange.admit()
    choices = _choices(exchange, requests, fields.flag("echo"), reply)
    if reply.streams:
        return reply.stream(choices)
    merged: dict[int, dict[str, Any]] = {}
    async for piece in choices:
        if (whole := merged.setdefault(piece["index"], piece)) is not piece:
            whole.update(text=whole["text"] + piece["text"], finish_reason=piece["finish_reason"])
            for name, column in (piece["logprobs"] or {}).items():
                whole["logprobs"][name] += column
    return reply.whole([merged[index] for index in sorted(merged)])
