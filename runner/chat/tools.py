"""Tool calls: which of mlx-lm's parsers reads a model's, and the form that a forced call takes."""

import json
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

from mlxrunner.models.architectures import mlx_lm
from mlxrunner.tokenizer.text import Tokenizer


class ToolCall(NamedTuple):
    name: str
    arguments: str  # JSON
    id: str | None = None


class ToolFormat(NamedTuple):
    opener: str  # empty when the reply is nothing but the call
    closer: str  # empty when the call runs to the end of the reply
    parse: Callable[[str, Any], Any]

    def calls(self, text: str, tools: list[Any]) -> list[ToolCall]:
        """None at all if any part of the text cannot be read as a call to one of `tools`."""
        try:
            parsed = self.parse(text, tools)
            calls = [
                ToolCall(call["name"], _arguments(call.get("arguments", call.get("parameters", {}))), call.get("id"))
                for call in (parsed if isinstance(parsed, list) else [parsed])
            ]
        except Exception:  # each parser fails in its own way
            return []
        return calls if all(any(call.name == tool["function"]["name"] for tool in tools) for call in calls) else []


def _arguments(value: Any) -> str:
    return json.dumps(json.loads(value) if isinstance(value, str) else value, ensure_ascii=False, allow_nan=False)


BARE_JSON = ToolFormat("", "", lambda text, _tools: json.loads(text))


@cache
def tool_format(template: str, tokenizer: Tokenizer) -> ToolFormat | None:
    described = SimpleNamespace(chat_template=template, get_vocab=tokenizer.backend.get_vocab)
    name = mlx_lm("tokenizer_utils")._infer_tool_parser(described) or (
        "json_tools" if "<tool_call>" in template else None
    )
    if name is None:
        return None
    parser = mlx_lm(f"tool_parsers.{name}")
    return ToolFormat(parser.tool_call_start, parser.tool_call_end, parser.parse_tool_call)


def forced_format(native: ToolFormat | None) -> ToolFormat:
    """A grammar can hold arguments to their schema only as JSON, so models with another syntax write bare JSON."""
    return native if native and native.parse.__module__.endswith(".json_tools") else BARE_JSON


def call_schema(tools: list[Any]) -> dict[str, Any]:
    choices, definitions = [], {}
    for index, tool in enumerate(tools):
        # A schema's references start from its own root, which moves when it is nested.
        definitions[f"tool{index}"] = _rebased(
            tool["function"].get("parameters") or {"type": "object"}, f"#/$defs/tool{index}"
        )
        members = {"name": {"const": tool["function"]["name"]}, "arguments": {"$ref": f"#/$defs/tool{index}"}}
        choices.append(
            {"type": "object", "properties": members, "required": list(members), "additionalProperties": False}
        )
    return {"anyOf": choices, "$defs": definitions}


def _rebased(node: Any, root: str) -> Any:
    if isinstance(node, list):
        return [_rebased(item, root) for item in node]
    if not isinstance(node, dict):
        return node
    local = isinstance(node.get("$ref"), str) and node["$ref"].startswith("#")
    return {key: root + value[1:] if local and key == "$ref" else _rebased(value, root) for key, value in node.items()}
