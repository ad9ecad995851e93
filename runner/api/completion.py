"""POST /completion, as every generation of Ollama parent speaks it."""

import asyncio
import re
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import orjson
from starlette.responses import Response, StreamingResponse

from mlxrunner.api import options
from mlxrunner.api.exchange import Exchange
from mlxrunner.api.fields import Fields
from mlxrunner.generation import Generation
from mlxrunner.media import MOST_MEDIA, Attachment
from mlxrunner.request import Completion, Done, Event, Guide, RequestError, Sampling, Text
from mlxrunner.service import LanguageService

_HAND_WRITTEN_WINDOW = 64
# Go matches keys ignoring case but not underscores, and parents differ in which spelling they read.
_ALSO_WITHOUT_UNDERSCORES = (
    "done_reason",
    "prompt_eval_count",
    "prompt_eval_cached_count",
    "prompt_eval_duration",
    "eval_count",
    "eval_duration",
)


def _parse(exchange: Exchange) -> Completion:
    service, fields = exchange.language, exchange.fields(any_case=True)
    # A parent leaves out every zero; a person leaves out what they do not care about.
    from_parent = "Prompt" in fields.raw
    beside = {key: value for key, value in fields.raw.items() if not from_parent}  # options also work at the top level
    given = Fields(beside | fields.child("options").raw, "options", any_case=True)
    window = given.integer("repeat_last_n", 0 if from_parent else _HAND_WRITTEN_WINDOW, -1)
    defaults = Sampling(seed=0 if from_parent else -1)
    window = service.context if window < 0 else window
    sampling = options.read_sampling(given, defaults, service, repeat_window=window, presence_window=window)
    top = fields.integer("toplogprobs" if "toplogprobs" in fields else "top_logprobs", 0, 0, options.MOST_TOP_LOGPROBS)
    limit, stops = given.integer("num_predict", 0), options.read_stops(given)
    text, media = _marked(fields, service)
    prompt = service.encode(text, "prompt", bos=True, spare=1, media=media)
    top_logprobs = top if fields.flag("logprobs", top > 0) else None
    return Completion(
        prompt, options.token_limit(limit, prompt, service), sampling, stops, top_logprobs, _guides(fields, service)
    )


def _marked(fields: Fields, service: LanguageService) -> tuple[str, list[Attachment]]:
    """The prompt with the model's own marker for each `[img-N]`, and the media in that order."""
    by_tag, placed = {}, []
    for index, entry in enumerate(
        fields.children("images" if "images" in fields else "media", MOST_MEDIA, required=False)
    ):
        if (kind := entry.string("kind", "") or "image") not in ("image", "audio"):
            raise entry.error("kind", "must be image or audio")
        attachment = Attachment("audio" if kind == "audio" else "image", entry.string("data"), entry.name("data"))
        by_tag[f"[img-{entry.integer('id', index, 0)}]"] = attachment
        service.media.marker(attachment)
    if missing := next((tag for tag in by_tag if tag not in fields.string("prompt")), None):
        raise fields.error("prompt", f"lacks {missing}, which says where that medium goes")

    def mark(match: re.Match[str]) -> str:
        if match[0] not in by_tag:
            return match[0]
        placed.append(by_tag[match[0]])
        return service.media.marker(placed[-1])

    return re.sub(r"\[img-\d+\]", mark, fields.string("prompt")), placed


def _guides(fields: Fields, service: LanguageService) -> list[Guide]:
    form = fields.get("format", str, dict, default="")
    if chosen := options.read_grammar(fields, *["format"] * (form != "")):
        return [options.constrain(service, *chosen)]
    if form == "":
        return []
    if isinstance(form, str) and form != "json":
        raise fields.error("format", 'must be "json", a JSON Schema or a structural tag')
    schema = {"type": "object"} if form == "json" else form
    tagged = schema.get("type") == "structural_tag"
    return [
        options.constrain(service, "format", lambda grammar: grammar.tag(schema) if tagged else grammar.json(schema))
    ]


async def _lines(events: AsyncIterator[tuple[int, Event]], service: LanguageService) -> AsyncIterator[bytes]:
    encode = partial(orjson.dumps, option=orjson.OPT_APPEND_NEWLINE)
    try:
        async for _, event in events:
            if isinstance(event, Text) and (event.text or event.logprob):
                logprobs = (
                    {"logprobs": [options.logprob_entry(event.logprob, service.tokenizer)]} if event.logprob else {}
                )
                yield encode({"content": event.text, "done": False, **logprobs})
            elif isinstance(event, Done):
                line: dict[str, Any] = {
                    "content": "",
                    "done": True,
                    "done_reason": int(event.reason == "length"),
                    **options.profile(event),
                }
                yield encode(line | {key.title().replace("_", ""): line[key] for key in _ALSO_WITHOUT_UNDERSCORES})
    except RequestError as error:
        yield encode({"Error": {"StatusCode": error.status, "error": str(error)}})


async def completion(exchange: Exchange) -> Response:
    service, request = exchange.language, await asyncio.to_thread(_parse, exchange)
    events = exchange.submit([partial(Generation, request, service.vocabulary)])
    return StreamingResponse(_lines(events, service), media_type="application/x-ndjson")
