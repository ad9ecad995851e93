"""Splits a streamed reply into reasoning, content and tool calls."""

from collections.abc import Iterator
from typing import Any, Literal

from mlxrunner.chat.thinking import Thinking
from mlxrunner.chat.tools import ToolCall, ToolFormat
from mlxrunner.stops import StopScan

Piece = tuple[Literal["reasoning", "content"], str] | ToolCall


class ReplySplitter:
    def __init__(self, thinking: Thinking | None, form: ToolFormat | None, tools: list[Any]) -> None:
        self._thinking, self._form, self._tools = thinking, form, tools
        self._call = ""
        self._trim = False  # whitespace that only separates two parts is dropped
        self._enter("content" if not thinking else "reasoning" if thinking.open else "start")

    def _enter(self, state: str) -> None:
        thinking, form = self._thinking, self._form
        self._state = "call" if state == "content" and form and not form.opener else state
        markers = {
            "reasoning": thinking and thinking.closer,
            "content": form and form.opener,
            "call": form and form.closer,
        }
        self._scan = StopScan([markers.get(self._state) or ""])

    def push(self, text: str) -> Iterator[Piece]:
        if self._state == "start":  # a thought opens the reply, or there is none
            assert self._thinking
            text, self._call = self._call + text, ""
            if text.lstrip().startswith(self._thinking.opener):
                text, self._trim = text.lstrip().removeprefix(self._thinking.opener), True
                self._enter("reasoning")
            elif self._thinking.opener.startswith(text.lstrip()):
                self._call = text
                return
            else:
                self._enter("content")
        while True:
            yield from self._take(self._scan.push(text))
            if not self._scan.found:
                return
            text, self._trim = self._scan.held, True
            if self._state == "call":
                yield from self._end_call(self._scan.found)
            self._enter("call" if self._state == "content" else "content")

    def _take(self, text: str) -> Iterator[Piece]:
        if self._state == "call":
            self._call += text
        elif text := text.lstrip("\n") if self._trim else text:
            self._trim = False
            yield ("reasoning" if self._state == "reasoning" else "content"), text

    def _end_call(self, closer: str) -> Iterator[Piece]:
        assert self._form
        text, self._call = self._call, ""
        if calls := self._form.calls(text, self._tools):
            yield from calls
        else:
            self._trim = False
            yield "content", self._form.opener + text + closer

    def flush(self) -> Iterator[Piece]:
        yield from self._take(self._call if self._state == "start" else self._scan.held)
        if self._state == "call":
            yield from self._end_call("")
