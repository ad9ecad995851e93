"""POST /v1/chat/completions, and /v1/template, which shows the prompt that it would make."""

import asyncio
import json
import uuid
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from starlette.responses import Response

from mlxrunner.api import openai, options
from mlxrunner.api.exchange import Exchange, json_response
from mlxrunner.api.fields import Fields
from mlxrunner.chat.reply import Piece, ReplySplitter
from mlxrunner.chat.thinking import Thinking, ThinkingBudget, find_thinking
from mlxrunner.chat.tools import ToolCall, ToolFormat, call_schema, forced_format, tool_format
from mlxrunner.generation import Generation
from mlxrunner.media import Attachment
from mlxrunner.request import Completion, Done, Event, Guide, Text
from mlxrunner.service import LanguageService

MOST_MESSAGES, MOST_TOOLS = 20_000, 512
_RESERVED_VARIABLES = ("messages", "tools", "self")


def _part(part: Fields, service: LanguageService, media: list[Attachment]) -> dict[str, str]:
    kind = part.string("type")
    if kind == "text":
        return {"type": "text", "text": part.string("text")}
    if kind not in ("image_url", "input_audio"):
        raise part.error("type", "must be text, image_url or input_audio")
    source, key = part.child(kind, required=True), "url" if kind == "image_url" else "data"
    media.append(Attachment("image" if kind == "image_url" else "audio", source.string(key), source.name(key)))
    service.media.marker(media[-1])
    return {"type": media[-1].kind}


def _message(fields: Fields, service: LanguageService, media: list[Attachment]) -> dict[str, Any]:
    role = fields.string("role")
    known = role != "developer" or role in service.template.source
    message: dict[str, Any] = fields.raw | {"role": role if known else "system"}
    content = fields.get("content", str, list, default="")
    if isinstance(content, list):
        content = [_part(part, service, media) for part in fields.children("content", MOST_MESSAGES, required=False)]
    message["content"] = service.content(content)
    message.pop("tool_calls", None)
    for call in fields.children("tool_calls", MOST_TOOLS, required=False):
        function = call.child("function", required=True)
        try:  # the API carries arguments as JSON text, and templates expect the object
            arguments = function.get("arguments", str, dict) or {}
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError) as error:
            raise function.error("arguments", "must be JSON") from error
        message.setdefault("tool_calls", []).append(
            call.raw | {"function": {"name": function.string("name"), "arguments": arguments}}
        )
    return message


def _tools(fields: Fields) -> list[Any]:
    tools = list(fields.children("tools", MOST_TOOLS, required=False))
    for tool in tools:
        tool.child("function", required=True).string("name")
    return [tool.raw for tool in tools]


def _template_arguments(
    fields: Fields, service: LanguageService
) -> tuple[list[dict[str, Any]], dict[str, Any], list[Attachment]]:
    source = service.template.source
    media: list[Attachment] = []
    messages = [_message(message, service, media) for message in fields.children("messages", MOST_MESSAGES)]
    variables = dict(fields.child("chat_template_kwargs").raw)
    if reserved := next((name for name in _RESERVED_VARIABLES if name in variables), None):
        raise fields.error("chat_template_kwargs", f"may not set {reserved}")
    if effort := fields.string("reasoning_effort", ""):
        variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    variables |= {key: fields.flag(key) for key in ("enable_thinking", "add_generation_prompt") if key in fields}
    if (tools := _tools(fields)) and fields.get("tool_choice") != "none":
        if "tools" not in source:
            raise fields.error(
                "tools", "cannot be shown to this model: its chat template has no place for them; see --chat-template"
            )
        variables["tools"] = tools
    return messages, variables, media


@dataclass
class _Chat:
    """What shapes a reply, beyond sampling."""

    thinking: Thinking | None
    form: ToolFormat | None = None
    tools: list[Any] = field(default_factory=list)
    forced: bool = False


def _read_tool_choice(fields: Fields, service: LanguageService, chat: _Chat) -> None:
    choice, tools = fields.get("tool_choice", str, dict, default="auto"), _tools(fields)
    if isinstance(choice, dict):
        name = fields.child("tool_choice").child("function", required=True).string("name")
        tools = [tool for tool in tools if tool["function"]["name"] == name]
    elif choice not in ("auto", "none", "required"):
        raise fields.error("tool_choice", "must be auto, none, required or a function")
    chat.forced = choice not in ("auto", "none")
    if chat.forced and not tools:
        raise fields.error("tool_choice", "names no tool that is in tools")
    if tools and choice != "none":
        native = tool_format(service.template.source, service.tokenizer)
        chat.form, chat.tools = forced_format(native) if chat.forced else native, tools


def _guides(fields: Fields, service: LanguageService, chat: _Chat) -> list[Guide]:
    constraint, guides, thinking = openai.read_constraint(fields), [], chat.thinking

    def forced_call(grammar: Any) -> str:
        assert chat.form
        call = str(grammar.json(call_schema(chat.tools)))
        return (
            f"{grammar.literal(chat.form.opener)} /\\n?/ {call} /\\n?/ {grammar.literal(chat.form.closer)}"
            if chat.form.opener
            else call
        )

    def reply(grammar: Any) -> str:
        answer = forced_call(grammar) if chat.forced or not constraint else constraint[1](grammar)
        if constraint and chat.tools and not chat.forced:  # the model may still choose a tool over the format
            answer = grammar.either([answer, forced_call(grammar)])
        if not thinking:
            return answer
        thought = grammar.after_thinking([thinking.closer], answer)
        return str(
            thought if thinking.open else grammar.either([f"{grammar.literal(thinking.opener)} {thought}", answer])
        )

    if constraint and chat.tools and not chat.forced and not (chat.form and forced_format(chat.form).opener):
        raise fields.error(constraint[0], "cannot be combined with optional tools on this model; set tool_choice")
    if chat.forced or constraint:
        guides.append(options.constrain(service, constraint[0] if constraint and not chat.forced else "tools", reply))
    if "thinking_budget" in fields and thinking:
        guides.append(
            ThinkingBudget(thinking, fields.integer("thinking_budget", 0, 0), service.tokenizer, service.vocab_size)
        )
    return guides


def _parse(fields: Fields, service: LanguageService) -> tuple[list[Completion], _Chat]:
    messages, variables, media = _template_arguments(fields, service)
    samplings, stops = openai.samplings(fields, service), options.read_stops(fields)
    top = fields.integer("top_logprobs", 0, 0, options.MOST_TOP_LOGPROBS)
    limit = fields.integer("max_completion_tokens", fields.integer("max_tokens", 0, 1), 1)
    text = service.chat_prompt(messages, variables)
    prompt = service.encode(text, "messages", shielded=True, spare=1, media=media)
    chat = _Chat(find_thinking(service.tokenizer, service.template.source, text))
    _read_tool_choice(fields, service, chat)
    limit, top_logprobs = options.token_limit(limit, prompt, service), top if fields.flag("logprobs", top > 0) else None
    return [Completion(prompt, limit, s, stops, top_logprobs, _guides(fields, service, chat)) for s in samplings], chat


class _Choice:
    def __init__(self, index: int, chat: _Chat, most_calls: int) -> None:
        self._index, self._most_calls, self._calls = index, most_calls, 0
        self._splitter = ReplySplitter(chat.thinking, chat.form, chat.tools)

    def _delta(self, pieces: Iterable[Piece]) -> dict[str, Any]:
        delta: dict[str, Any] = {}
        for piece in pieces:
            if not isinstance(piece, ToolCall):
                for key in ("reasoning", "reasoning_content") if piece[0] == "reasoning" else ("content",):
                    delta[key] = delta.get(key, "") + piece[1]
            elif self._calls < self._most_calls:
                function = {"name": piece.name, "arguments": piece.arguments}
                call = {
                    "index": self._calls,
                    "id": piece.id or f"call_{uuid.uuid4().hex[:24]}",
                    "type": "function",
                    "function": function,
                }
                delta.setdefault("tool_calls", []).append(call)
                self._calls += 1
        return delta

    def chunk(self, event: Event, service: LanguageService) -> dict[str, Any]:
        chunk: dict[str, Any] = {"index": self._index, "logprobs": None, "finish_reason": None}
        if isinstance(event, Text):
            if event.logprob:
                chunk["logprobs"] = {"content": [options.logprob_entry(event.logprob, service.tokenizer)]}
            return chunk | {"delta": self._delta(self._splitter.push(event.text))}
        assert isinstance(event, Done)
        delta = self._delta(self._splitter.flush())
        reason = "tool_calls" if self._calls and event.reason != "length" else openai.finish_reason(event)
        return chunk | {"delta": delta, "finish_reason": reason, "profile": options.profile(event)}


async def chat_completions(exchange: Exchange) -> Response:
    service, fields = exchange.language, exchange.fields()
    requests, chat = await asyncio.to_thread(_parse, fields, service)
    reply = openai.Reply(fields, service, "chat.completion", len(requests))
    choices = [
        _Choice(i, chat, MOST_TOOLS if fields.flag("parallel_tool_calls", True) else 1) for i in range(len(requests))
    ]
    events = exchange.submit(partial(Generation, request, service.vocabulary) for request in requests)

    async def chunks() -> AsyncIterator[dict[str, Any]]:
        for index in range(len(choices)):
            yield {
                "index": index,
                "delta": {"role": "assistant", "content": ""},
                "logprobs": None,
                "finish_reason": None,
            }
        async for index, event in events:
            if isinstance(event, Done):
                reply.ended[index] = event
            chunk = choices[index].chunk(event, service)
            if chunk["delta"] or chunk["logprobs"] or chunk["finish_reason"]:
                yield chunk

    if reply.streams:
        return reply.stream(chunks())
    collected: list[list[dict[str, Any]]] = [[] for _ in choices]
    async for chunk in chunks():
        collected[chunk["index"]].append(chunk)
    return reply.whole(list(map(_merged, collected)))


def _merged(chunks: list[dict[str, Any]]) -> dict[str, Any]:
    deltas = [chunk.pop("delta") for chunk in chunks]
    message: dict[str, Any] = {}
    for key in ("role", "content", "reasoning", "reasoning_content"):
        if (text := "".join(delta.get(key, "") for delta in deltas)) or key == "content":
            message[key] = text
    if calls := [call for delta in deltas for call in delta.get("tool_calls", [])]:
        for call in calls:
            del call["index"]
        message |= {"tool_calls": calls, "content": message["content"] or None}
    logprobs = [entry for chunk in chunks if chunk["logprobs"] for entry in chunk["logprobs"]["content"]]
    return chunks[-1] | {"message": message, "logprobs": {"content": logprobs} if logprobs else None}


async def template(exchange: Exchange) -> Response:
    service = exchange.language
    messages, variables, _ = await asyncio.to_thread(_template_arguments, exchange.fields(), service)
    return json_response({"prompt": await asyncio.to_thread(service.chat_prompt, messages, variables, shielded=False)})
