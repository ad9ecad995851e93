"""Models that think before they answer: their markers, and a budget for it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mlxrunner.stops import StopScan
from mlxrunner.tokenizer.text import TextStream, Tokenizer

_MARKERS = (
    ("<think>", "</think>"),
    ("<longcat_think>", "</longcat_think>"),
    ("<seed:think>", "</seed:think>"),
    ("<|think:start|>", "<|think:end|>"),
    ("<|channel>thought", "<channel|>"),
    ("[THINK]", "[/THINK]"),
)
_OPENER_TOKENS = 8  # a thought opens at the start of a reply or not at all


class Thinking(NamedTuple):
    opener: str
    closer: str
    open: bool  # the prompt ends inside a thought


def find_thinking(tokenizer: Tokenizer, template: str, prompt: str) -> Thinking | None:
    """None if the model has no markers, or the prompt ends with a thought that is already closed."""
    ending = prompt.rstrip()
    for opener, closer in _MARKERS:
        if closer in template or tokenizer.backend.token_to_id(closer) is not None:
            return None if ending.endswith(closer) else Thinking(opener, closer, ending.endswith(opener))
    return None


class ThinkingBudget:
    """A Guide that closes a thought once the reply has `budget` tokens."""

    def __init__(self, thinking: Thinking, budget: int, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._left, self._size = budget, vocab_size
        self._closing = tokenizer.encode(thinking.closer)
        self._text, self._open = TextStream(tokenizer), thinking.open
        self._start, self._opener, self._closer = "", thinking.opener, StopScan([thinking.closer])

    def forced(self) -> list[int]:
        return self._closing if self._open and self._left <= 0 and not self._closer.found else []

    def legal(self, draft: Sequence[int]) -> int:
        """Drafts stop short of the budget, so that only their first row can need a mask."""
        return (
            len(draft)
            if self._closer.found or (not self._open and self._left < -_OPENER_TOKENS)
            else max(0, self._left - 1)
        )

    def allowed(self, draft: Sequence[int]) -> list[Any]:
        return [np.arange(self._size) == forced[0] if (forced := self.forced()) else None, *[None] * len(draft)]

    def accept(self, token: int) -> None:
        if self.forced()[:1] == [token]:
            self._closing = self._closing[1:]
        self._left -= 1
        text = self._text.push(token)
        if not self._open and self._left >= -_OPENER_TOKENS:
            self._start += text
            self._open = self._start.lstrip().startswith(self._opener)
        if not self._closer.found:
            self._closer.push(text)
