"""A sequence of tokens on its way through the engine. Subclasses say what to do with its logits."""

import time
from abc import ABC, abstractmethod
from typing import Any

from mlxrunner.models.media.prompt import media_of
from mlxrunner.request import Event, Sink


class Sequence(ABC):
    def __init__(self, tokens: list[int], sink: Sink) -> None:
        self.tokens = list(tokens)
        self.prompt_length = len(tokens)
        self.media = media_of(tokens)
        self.sink = sink
        self.arrived = time.perf_counter_ns()
        self.cancelled = False  # the only field that another thread writes
        self.finished = False
        self.in_flight: Any = None  # a token that follows `tokens` and that the device is still computing
        # The scheduler's:
        self.cache: Any = None
        self.cached_tokens: int | None = None  # how many came from the prefix cache when it first ran
        self.started = 0
        self.marks: set[int] = set()  # lengths at which to store a snapshot
        self.suspect = False  # was part of a step that failed, so its next step is its own

    @property
    def length(self) -> int:
        return len(self.tokens) + (self.in_flight is not None)

    @property
    def keys(self) -> list[int]:
        """The tokens as the prefix cache knows them: a medium's first position stands for its content."""
        keys = self.tokens.copy() if self.media else self.tokens
        for position, medium in self.media.items():
            keys[position] = medium.digest
        return keys

    @property
    def pending(self) -> int:
        """How many tokens the model has yet to see."""
        return int(self.length - self.cache.length)

    @property
    @abstractmethod
    def first_read(self) -> int:
        """The first position whose logits are still needed. Everything before it may come from the prefix cache."""

    @property
    def wants_step(self) -> bool:
        return not (self.finished or self.cancelled)

    @abstractmethod
    def read(self, logits: Any) -> list[Any]:
        """Queues what is to be computed from the logits of the last positions in the cache. Waits for nothing."""

    @abstractmethod
    def record(self, results: list[Any]) -> None:
        """Takes in what `read` queued."""

    def filled(self) -> None:  # noqa: B027
        """Called when the cache holds every token and the sequence has not finished."""

    def finish(self, event: Event) -> None:
        if not self.finished:
            self.finished = True
            self.sink(event)
