"""Constrained output on llguidance. Every kind of constraint becomes a rule of one Lark grammar."""

import itertools
import json
import re
from collections.abc import Sequence
from typing import Any

import llguidance
import numpy as np
from llguidance.gbnf_to_lark import any_to_lark

from mlxrunner.models.vocabulary import Vocabulary
from mlxrunner.request import RequestError

LARGEST_GRAMMAR = 1 << 20  # characters
# Enough to indent, and too little to stall in: unbounded whitespace is how valid JSON fails to end.
_JSON_OPTIONS = {"whitespace_flexible": True, "whitespace_pattern": r"[ ]|\n[ \t]{0,40}", "coerce_one_of": True}
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


class Grammar:
    """A grammar being put together. Each method returns an expression that can be used in later ones."""

    def __init__(self, controls: dict[str, int], field: str) -> None:
        self._controls, self.field = controls, field
        self._rules: list[str] = []
        self._nested: list[dict[str, Any]] = []

    def _rule(self, body: str, options: str = "") -> str:
        self._rules.append(f"r{len(self._rules)}{options}: {body}")
        return f"r{len(self._rules) - 1}"

    def _subgrammar(self, **definition: Any) -> str:
        self._nested.append({"name": f"g{len(self._nested)}", **definition})
        return self._rule(f"@g{len(self._nested) - 1}")

    def literal(self, text: str) -> str:
        return f"<[{self._controls[text]}]>" if text in self._controls else json.dumps(text, ensure_ascii=False)

    def json(self, schema: Any) -> str:
        if not isinstance(schema, dict | bool):
            raise RequestError(400, f"{self.field} must hold a JSON Schema object", self.field)
        return self._subgrammar(
            json_schema={**(schema if isinstance(schema, dict) else {"allOf": [schema]}), "x-guidance": _JSON_OPTIONS}
        )

    def regex(self, pattern: str) -> str:
        return self._rule(f"/{llguidance.regex_to_lark(pattern, 'dws')}/")

    def gbnf(self, text: str) -> str:
        try:
            return self._subgrammar(lark_grammar=any_to_lark(text.removeprefix("\ufeff").replace("\r\n", "\n")))
        except Exception as error:  # the converter raises plain Exception
            raise RequestError(400, f"{self.field} is not valid GBNF: {error}", self.field) from error

    def either(self, choices: Sequence[str]) -> str:
        return self._rule(" | ".join(choices))

    def text_until(self, closer: str) -> str:
        """Any text, up to and including the first `closer`."""
        if closer in self._controls:
            return self._rule(f"/(?s:.*)/ {self.literal(closer)}")
        return self._rule(f"/(?s:.*)/ {self.literal(closer)}", "[lazy]")

    def after_thinking(self, closers: Sequence[str], answer: str) -> str:
        return self._rule(f"{self.either([self.text_until(closer) for closer in closers])} /[ \\n]{{0,4}}/ {answer}")

    def tag(self, node: Any) -> str:
        """One of xgrammar's structural tag formats."""
        kind = node["type"]
        if kind == "structural_tag":
            return self.tag(node["format"])
        if kind == "json_schema":
            return self.json(node["json_schema"])
        if kind == "const_string":
            return self.literal(node["value"])
        if kind == "regex":
            return self.regex(node["pattern"])
        if kind == "grammar":
            return self.gbnf(node["grammar"])
        if kind == "or":
            return self.either([self.tag(element) for element in node["elements"]])
        if kind in (suffixes := {"optional": "?", "star": "*", "plus": "+"}):
            return self._rule(f"({self.tag(node['content'])}){suffixes[kind]}")
        if kind == "any_text" and not node.get("excludes"):
            return self._rule("/(?s:.*)/")
        if kind == "sequence":
            return self._thinking_tag(node["elements"]) or self._rule(" ".join(map(self.tag, node["elements"])))
        raise RequestError(
            400, f"{self.field} uses the structural tag {kind!r} in a way that is not supported", self.field
        )

    def _thinking_tag(self, elements: list[Any]) -> str | None:
        """Ollama's form for thinking: text without the closers, then optionally a closer and the answer."""
        if len(elements) != 2 or not elements[0].get("excludes") or elements[1]["type"] != "optional":
            return None
        closer, *answer = elements[1]["content"]["elements"]
        closers = [choice["value"] for choice in closer.get("elements", [closer])]
        if elements[0]["type"] != "any_text" or set(closers) != set(elements[0]["excludes"]):
            return None
        return self.after_thinking(closers, " ".join(map(self.tag, answer)))

    def source(self, start: str) -> str:
        return json.dumps({"grammars": [{"lark_grammar": "\n".join([f"start: {start}", *self._rules])}, *self._nested]})


class _TokenTable:
    """The tokenizer as llguidance wants it. Tokens that spell nothing or control the turn are never plain text."""

    def __init__(self, vocabulary: Vocabulary, size: int) -> None:
        tokenizer = self._tokenizer = vocabulary.tokenizer
        spelled = [tokenizer.token_bytes(token) for token in range(size)]
        special = {
            *tokenizer.controls.values(),
            *vocabulary.end_tokens,
            *(i for i, text in enumerate(spelled) if not text),
        }
        self.tokens = [text or f"<unused{i}>".encode() for i, text in enumerate(spelled)]
        self.special_token_ids = sorted(token for token in special if token < size)
        self.eos_token_id, self.bos_token_id = min(vocabulary.end_tokens), None

    def __call__(self, text: str) -> list[int]:
        return self._tokenizer.encode(text)


class GrammarCompiler:
    def __init__(self, vocabulary: Vocabulary, vocab_size: int) -> None:
        if not vocabulary.end_tokens:
            raise RequestError(400, "constrained output needs a model with an end-of-turn token")
        self._vocabulary, self._size = vocabulary, vocab_size
        table = llguidance.TokenizerWrapper(_TokenTable(vocabulary, vocab_size))
        self._tokenizer = llguidance.LLTokenizer(
            table, eos_token=sorted(t for t in vocabulary.end_tokens if t < vocab_size)
        )

    def new(self, field: str) -> Grammar:
        return Grammar(self._vocabulary.tokenizer.controls, field)

    def guide(self, grammar: Grammar, start: str) -> "GrammarGuide":
        source, field = grammar.source(start), grammar.field
        if len(source) > LARGEST_GRAMMAR:
            raise RequestError(413, f"{field} is larger than {LARGEST_GRAMMAR} characters", field)
        matcher = llguidance.LLMatcher(self._tokenizer, source, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()
        if matcher.is_error():
            cause = re.sub(r"\s+", " ", matcher.get_error())[:500]
            raise RequestError(400, f"{field} cannot be enforced: {cause}", field)
        return GrammarGuide(matcher, self._tokenizer, self._size)


class GrammarGuide:
    def __init__(self, matcher: llguidance.LLMatcher, tokenizer: llguidance.LLTokenizer, size: int) -> None:
        self._matcher, self._tokenizer, self._size = matcher, tokenizer, size

    def _mask(self, matcher: llguidance.LLMatcher) -> Any:
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():
            raise RequestError(400, f"the grammar cannot be followed further: {matcher.get_error().splitlines()[0]}")
        return np.unpackbits(bits, count=self._size, bitorder="little").view(bool)

    def allowed(self, draft: Sequence[int]) -> list[Any]:
        masks = [self._mask(self._matcher)]
        for token in draft:
            self._matcher.consume_token(token)
            masks.append(self._mask(self._matcher))
        if draft:
            self._matcher.rollback(len(draft))
        return masks

    def legal(self, draft: Sequence[int]) -> int:
        ends = self._tokenizer.eos_tokens
        return self._matcher.validate_tokens(list(itertools.takewhile(lambda token: token not in ends, draft)))

    def forced(self) -> list[int]:
        return self._matcher.compute_ff_tokens()

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
