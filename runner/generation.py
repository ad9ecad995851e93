"""A completion in progress: sampling, checking drafts, stopping and emitting."""

import functools
import math
import time

import numpy as np

from mlxrunner.models.step import Array
from mlxrunner.models.vocabulary import Vocabulary
from mlxrunner.request import Completion, Done, Logprob, RequestError, Sink, StopReason, Text
from mlxrunner.sampler import Sampler, largest, library, log_softmax
from mlxrunner.sequence import Sequence
from mlxrunner.stops import StopScan
from mlxrunner.tokenizer.text import TextStream

NOT_FINITE = "the model produced logits that are not finite; its weights may be damaged or need more precision"


class Generation(Sequence):
    def __init__(self, request: Completion, vocabulary: Vocabulary, sink: Sink) -> None:
        super().__init__(request.prompt, sink)
        self.request = request
        self.sampler = Sampler(request.sampling, self.prompt_length)
        self.draft: list[int] = []  # guesses at the tokens after `tokens`, fed with the current step
        self.drafted = self.accepted = 0
        self.first_token_at = 0
        self._end_tokens = vocabulary.end_tokens
        self._text = TextStream(vocabulary.tokenizer)
        self._stops = StopScan(request.stops)

    @property
    def first_read(self) -> int:
        return self.length - 1

    @property
    def remaining(self) -> int:
        return self.request.max_tokens - (self.length - self.prompt_length)

    @property
    def wants_step(self) -> bool:
        return super().wants_step and self.remaining > 0

    def read(self, logits: Array) -> list[Array]:
        """Row i of the logits follows the first i draft tokens."""
        xp = library(logits)
        if self.sampler.is_argmax and not self.request.guides:
            chosen = xp.argmax(logits, axis=-1)
        else:
            chosen = xp.concatenate(self._sample(logits))
        self.in_flight = chosen
        logits = logits if len(chosen) == len(logits) else logits[: len(chosen)]
        results = [chosen, logits.max(axis=-1)]
        if (top := self.request.top_logprobs) is not None:
            logprobs = log_softmax(logits)
            ids = xp.concatenate([chosen[:, None], largest(logprobs, top)], axis=-1) if top else chosen[:, None]
            results += [ids, xp.take_along_axis(logprobs, ids, axis=-1)]
        return results

    def _sample(self, logits: Array) -> list[Array]:
        masks = zip(*(guide.allowed(self.draft) for guide in self.request.guides))
        chosen: list[Array] = []
        for i in range(len(logits)):
            allowed = functools.reduce(_narrowed, next(masks, ()), None)
            more = self.draft[:i] if self.in_flight is None else self.in_flight
            chosen.append(self.sampler.choose(logits[i], self.tokens, more, allowed))
            if isinstance(logits, np.ndarray) and chosen[-1].tolist() != self.draft[i : i + 1]:
                break  # the rest would be thrown away, and looking costs no wait here
        return chosen

    def record(self, results: list[Array]) -> None:
        if self.in_flight is results[0]:
            self.in_flight = None
        chosen, peaks, *logprobs = (result.tolist() for result in results)
        draft, self.draft = self.draft, []
        self.drafted += len(draft)
        self.first_token_at = self.first_token_at or time.perf_counter_ns()
        for i, token in enumerate(chosen):
            if self.finished:
                break
            if not math.isfinite(peaks[i]):
                return self.finish(RequestError(500, NOT_FINITE))
            guessed = draft[i : i + 1] == [token]
            self.accepted += guessed
            ids, values = (column[i] for column in logprobs) if logprobs else ([], [])
            self._emit(token, Logprob(token, values[0], ranked(ids[1:], values[1:])) if logprobs else None)
            if not guessed:
                break
        if draft:
            self.cache.rewind(len(self.tokens) - 1)

    def _emit(self, token: int, logprob: Logprob | None) -> None:
        self.tokens.append(token)
        if token in self._end_tokens:
            return self._end("end_of_turn", logprob)
        for guide in self.request.guides:
            guide.accept(token)
        self.sink(Text(self._stops.push(self._text.push(token)), logprob))
        if self._stops.found:
            self._end("stop_string")
        elif len(self.tokens) - self.prompt_length >= self.request.max_tokens:
            self._end("length")

    def _end(self, reason: StopReason, logprob: Logprob | None = None) -> None:
        count = len(self.tokens) - self.prompt_length - (reason == "end_of_turn")
        if not self._stops.found:
            text = self._stops.push(self._text.flush())
            if text := text + ("" if self._stops.found else self._stops.held):
                self.sink(Text(text))
        self.finish(
            Done(
                "stop_string" if self._stops.found else reason,
                self._stops.found,
                self.prompt_length,
                self.cached_tokens or 0,
                self.first_token_at - self.started,
                count,
                time.perf_counter_ns() - self.first_token_at,
                self.drafted,
                self.accepted,
                logprob,
            )
        )


def _narrowed(allowed: Array | None, mask: Array | None) -> Array | None:
    """A later guide narrows an earlier one's choice, and gives way where that would leave none."""
    if allowed is None or mask is None:
        return mask if allowed is None else allowed
    return both if (both := allowed & mask).any() else allowed


def ranked(ids: list[int], values: list[float]) -> list[tuple[int, float]]:
    return sorted(zip(ids, values), key=lambda pair: (-pair[1], pair[0]))
