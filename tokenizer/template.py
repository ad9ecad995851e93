"""Chat templates, rendered in a sandbox with the names and filters that transformers provides."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from mlxrunner.tokenizer.text import Tokenizer

Message = Mapping[str, Any]


class TemplateError(ValueError):
    """The template is broken, or it refused the messages."""


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training; here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    def __init__(self, sources: Mapping[str, str], tokenizer: Tokenizer) -> None:
        """`sources` has a "default" template, and may have a "tool_use" one for requests with tools."""
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
        self.source = sources.get("tool_use", sources["default"])
        self._tokenizer = tokenizer
        try:
            self._plain = environment.from_string(sources["default"])
            self._with_tools = environment.from_string(self.source) if "tool_use" in sources else self._plain
        except jinja2.TemplateSyntaxError as error:
            raise TemplateError(f"the chat template is invalid at line {error.lineno}: {error.message}") from error

    def render(self, messages: Sequence[Message], *, add_generation_prompt: bool = True, **variables: Any) -> str:
        template = self._with_tools if variables.get("tools") else self._plain
        context = {"tools": None, "documents": None, **self._tokenizer.named, **variables}
        try:
            return template.render(context, messages=messages, add_generation_prompt=add_generation_prompt)
        except Exception as error:  # a template is a program: it can raise anything
            raise TemplateError(f"the chat template refused the messages: {error}") from error

    def end_of_turn(self) -> int | None:
        """The control token with which the template closes an assistant's turn, if it has one."""
        reply = "The reply."
        try:
            turns = [{"role": "user", "content": "A question?"}, {"role": "assistant", "content": reply}]
            _, found, after = self.render(turns, add_generation_prompt=False).rpartition(reply)
        except TemplateError:
            return None
        after = after.lstrip()
        spellings = [text for text in self._tokenizer.controls if found and after.startswith(text)]
        return self._tokenizer.controls[max(spellings, key=len)] if spellings else None
