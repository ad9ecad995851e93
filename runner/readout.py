"""Sequences that generate nothing: they read log-probabilities at given positions, or only fill the cache."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from mlxrunner.generation import NOT_FINITE, ranked
from mlxrunner.models.step import Array
from mlxrunner.request import Logprob, RequestError, Scores, Sink
from mlxrunner.sampler import largest, library, log_softmax
from mlxrunner.sequence import Sequence


class Readout(Sequence):
    def __init__(
        self,
        tokens: list[int],
        targets: Mapping[int, list[int]],
        sink: Sink,
        top: int = 0,
        then: Callable[[Any], None] | None = None,
    ) -> None:
        """`targets` gives, for a position, the tokens to score as the next one. `then` is given the filled cache."""
        super().__init__(tokens, sink)
        self._targets, self._top, self._then = targets, top, then
        self._unread = sorted(targets, reverse=True)
        self._reading: list[int] = []
        self._scores: dict[int, list[Logprob]] = {}

    @property
    def first_read(self) -> int:
        return self._unread[-1] if self._unread else len(self.tokens)

    def read(self, logits: Array) -> list[Array]:
        xp, first = library(logits), self.cache.length - len(logits)
        self._reading = []
        while self._unread and self._unread[-1] < self.cache.length:
            self._reading.append(self._unread.pop())
        logprobs = log_softmax(logits[xp.array([position - first for position in self._reading])])
        rows, ids = zip(*((row, token) for row, at in enumerate(self._reading) for token in self._targets[at]))
        results = [logprobs[xp.array(rows), xp.array(ids)]]
        if self._top:
            best = largest(logprobs, self._top)
            results += [best, xp.take_along_axis(logprobs, best, axis=-1)]
        return results

    def record(self, results: list[Array]) -> None:
        values, *best = (result.tolist() for result in results)
        if any(map(math.isnan, values)):
            return self.finish(RequestError(500, NOT_FINITE))
        remaining = iter(values)
        for row, position in enumerate(self._reading):
            top = ranked(best[0][row], best[1][row]) if best else []
            self._scores[position] = [Logprob(token, next(remaining), top) for token in self._targets[position]]

    def filled(self) -> None:
        if self._then:
            self._then(self.cache)
        self.finish(Scores(self._scores, self.cached_tokens or 0))
