"""What OpenAI's two generation routes share: options, errors, usage and server-sent events."""

import time
import uuid
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import orjson
from starlette.responses import Response, StreamingResponse

from mlxrunner.api import options
from mlxrunner.api.exchange import json_response
from mlxrunner.api.fields import Fields
from mlxrunner.request import Done, RequestError, Sampling
from mlxrunner.service import LanguageService

if TYPE_CHECKING:
    from collections.abc import Callable

    from mlxrunner.grammar import Grammar

MOST_CHOICES = 16
# Options that would change the answer and that are not honoured, with the values at which they change nothing.
_NOT_HONOURED: dict[str, tuple[Any, ...]] = {
    "audio": (),
    "best_of": (1,),
    "function_call": ("none",),
    "functions": ([],),
    "modalities": (["text"],),
    "suffix": ("",),
    "verbosity": ("medium",),
    "web_search_options": (),
    "ignore_eos": (False,),
    "min_tokens": (0,),
    "stop_token_ids": ([],),
    "use_beam_search": (False,),
    "continue_final_message": (False,),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"), ()),
}


def _error_body(error: RequestError) -> dict[str, Any]:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    return {"error": {"message": str(error), "type": kind, "param": error.field, "code": None}}


def error_response(error: RequestError) -> Response:
    return json_response(_error_body(error), error.status)


def samplings(fields: Fields, service: LanguageService) -> list[Sampling]:
    """One for each choice. What the request leaves out comes from the model's generation config."""
    for key, harmless in _NOT_HONOURED.items():
        if key in fields and fields.get(key) not in harmless:
            raise fields.error(key, "is not supported")
    config = Fields(service.generation_config, "generation_config.json", status=500)
    stated = options.read_sampling(config, Sampling(temperature=1.0), service)
    defaults = replace(stated, seed=-1, temperature=0.0 if config.get("do_sample") is False else stated.temperature)
    first = options.read_sampling(fields, defaults, service, repeat_window=service.context)
    if fields.get("top_p") == 0:  # the smallest nucleus, where Ollama means "off"
        first = replace(first, top_k=1)
    return [replace(first, seed=first.seed + i) for i in range(fields.integer("n", 1, 1, MOST_CHOICES))]


def read_constraint(fields: Fields) -> "tuple[str, Callable[[Grammar], str]] | None":
    form = fields.child("response_format")
    kind = form.string("type", "text")
    if kind == "text":
        return options.read_grammar(fields)
    options.read_grammar(fields, "response_format")
    if kind not in ("json_object", "json_schema"):
        raise form.error("type", "must be text, json_object or json_schema")
    schema = (
        {"type": "object"} if kind == "json_object" else form.child("json_schema").get("schema", dict, required=True)
    )
    return "response_format", lambda grammar: grammar.json(schema)


def finish_reason(done: Done) -> str:
    return "length" if done.reason == "length" else "stop"


class Reply:
    """The envelope of one response, and the counts for its usage."""

    def __init__(self, fields: Fields, service: LanguageService, kind: str, choices_per_prompt: int) -> None:
        self.streams = fields.flag("stream")
        self._usage_chunk = fields.child("stream_options").flag("include_usage")
        self._each = choices_per_prompt
        kind += ".chunk" if self.streams and kind == "chat.completion" else ""
        self._head = {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": service.checkpoint.name,
        }
        self.ended: dict[int, Done] = {}

    def _usage(self) -> dict[str, Any]:
        firsts = [done for index, done in self.ended.items() if index % self._each == 0]
        prompt, completion = (
            sum(done.prompt_tokens for done in firsts),
            sum(done.tokens for done in self.ended.values()),
        )
        cached = {"cached_tokens": sum(done.cached_tokens for done in firsts)}
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": cached,
        }

    def whole(self, choices: Sequence[dict[str, Any]]) -> Response:
        return json_response({**self._head, "choices": choices, "usage": self._usage()})

    def stream(self, choices: AsyncIterator[dict[str, Any]]) -> Response:
        def event(value: Any) -> bytes:
            return b"data: " + orjson.dumps(value) + b"\n\n"

        async def events() -> AsyncIterator[bytes]:
            try:
                async for choice in choices:
                    yield event({**self._head, "choices": [choice]})
                if self._usage_chunk:
                    yield event({**self._head, "choices": [], "usage": self._usage()})
            except RequestError as error:
                yield event(_error_body(error))
            yield b"data: [DONE]\n\n"

        return StreamingResponse(events(), media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
