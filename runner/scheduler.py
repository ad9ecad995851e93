"""Decides which sequences run and how many tokens each feeds. It holds no tensors: caches are opaque to it."""

import time
from collections import deque
from typing import Any, NamedTuple, Protocol

from mlxrunner.cache.tree import common_length
from mlxrunner.request import RequestError
from mlxrunner.sequence import Sequence

# Chat templates rewrite a prompt's last few tokens in the next turn, so that is where a snapshot is of most use.
_SNAPSHOT_BEFORE_END = 8
_WORTH_SHARING = 16  # tokens; a shorter common prefix is not worth waiting for or snapshotting
_MOST_LOGITS = 128  # rows of logits for one sequence in one step
_SHARE_BESIDE_DECODING = 8  # prefill gets one part in this many of the budget while other streams wait for tokens


class Store(Protocol):
    """cache.PrefixCache, as far as scheduling goes."""

    needs_snapshots: bool

    def match(self, tokens: list[int]) -> Any: ...
    def open(self, tokens: list[int]) -> Any: ...
    def reserve(self, cache: Any, length: int) -> bool: ...
    def keep(self, tokens: list[int], cache: Any, *, closing: bool = False) -> bool: ...


class Feed(NamedTuple):
    sequence: Sequence
    size: int


class Scheduler:
    def __init__(self, store: Store, parallel: int, step_tokens: int) -> None:
        self._store, self._parallel, self._step_tokens = store, parallel, step_tokens
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0
        self._short_of_memory = False  # nothing more is admitted until a sequence leaves

    def retire(self) -> list[Sequence]:
        """Removes what has ended and stores what it computed."""
        ended = [s for s in (*self.running, *self.waiting) if s.finished or s.cancelled]
        for sequence in ended:
            if sequence.cache is None:
                self.waiting.remove(sequence)
            else:
                self._release(sequence)
            self._short_of_memory = False
        return ended

    def _release(self, sequence: Sequence, *, keep: bool = True) -> None:
        if keep:
            self._store.keep(sequence.keys, sequence.cache, closing=True)
        sequence.cache = None
        self.running.remove(sequence)

    def discard(self, sequences: list[Sequence]) -> None:
        """After a failed step their caches cannot be trusted. They start again, each with a step of its own."""
        for sequence in reversed(sequences):
            if sequence.cache is not None:
                self._release(sequence, keep=False)
                self.waiting.appendleft(sequence)
            sequence.suspect = True

    def plan(self) -> list[Feed]:
        """The next step. Each sequence in it has room in its cache for what it feeds."""
        for sequence in self.running:
            if sequence.cache.length in sequence.marks:
                sequence.marks.remove(sequence.cache.length)
                self._store.keep(sequence.keys, sequence.cache)
        for sequence in list(self.running):
            self._grow(sequence)
        self._admit()
        ready = [s for s in self.running if s.wants_step and s.pending]
        ready = [s for s in ready if s.suspect][:1] or ready
        feeds = [Feed(s, s.pending) for s in ready if self.is_decoding(s)]
        budget = max(1, self._step_tokens // _SHARE_BESIDE_DECODING) if feeds else self._step_tokens
        # First come, first served, except that what is nearly done does not wait behind a long prompt.
        for sequence in sorted((s for s in ready if not self.is_decoding(s)), key=lambda s: s.pending > budget // 2):
            done = sequence.cache.length
            stops = [sequence.length, sequence.first_read + _MOST_LOGITS, done + budget]
            if size := min(stops + [mark for mark in sequence.marks if mark > done]) - done:
                feeds.append(Feed(sequence, size))
                budget -= size
        return feeds

    def is_decoding(self, sequence: Sequence) -> bool:
        """A few tokens may be pending after a rejected draft; many are after a preemption."""
        return sequence.length > sequence.prompt_length and sequence.pending <= _WORTH_SHARING * 2

    def _grow(self, sequence: Sequence) -> None:
        """When memory runs out, the youngest sequence goes back to wait; its cache stays in the tree while it can."""
        while (
            sequence.cache is not None
            and sequence.wants_step
            and not self._store.reserve(sequence.cache, sequence.length)
        ):
            youngest = self.running[-1]
            self._release(youngest)
            self.waiting.appendleft(youngest)
            self.preemptions += 1
            self._short_of_memory = True

    def _admit(self) -> None:
        for sequence in list(self.waiting):
            if len(self.running) >= self._parallel or (self._short_of_memory and self.running):
                return
            if not sequence.wants_step or sequence.in_flight is not None or self._follows_another(sequence):
                continue
            if self._start(sequence):
                self.waiting.remove(sequence)
                self.running.append(sequence)
                self._short_of_memory = False
            elif self.running:
                self._short_of_memory = True
            else:
                sequence.finish(
                    RequestError(507, f"{sequence.length} tokens do not fit in the memory budget; raise --memory")
                )

    def _start(self, sequence: Sequence) -> bool:
        reusable = sequence.keys[: sequence.first_read]
        known = self._store.match(reusable).known
        cache = self._store.open(reusable)
        if not self._store.reserve(cache, sequence.length):
            if self.running:
                return False
            cache = self._store.open([])  # sharing a prefix can take more memory than computing it again
            if not self._store.reserve(cache, sequence.length):
                return False
        sequence.cache = cache
        if sequence.cached_tokens is None:
            sequence.cached_tokens, sequence.started = cache.length, time.perf_counter_ns()
        if self._store.needs_snapshots:
            prompt = sequence.prompt_length
            near_end = min(sequence.first_read, prompt - (_SNAPSHOT_BEFORE_END if prompt > _SNAPSHOT_BEFORE_END else 1))
            sequence.marks = {near_end} if near_end > cache.length else set()
            if known >= cache.length + _WORTH_SHARING:  # a branch point that has no snapshot yet
                sequence.marks.add(known)
        return True

    def _follows_another(self, sequence: Sequence) -> bool:
        """Whether to wait for a running sequence that is computing this one's prefix. What is computed gets stored."""
        reusable = sequence.keys[: sequence.first_read]
        shared = [(common_length(reusable, other.keys), other) for other in self.running if not other.cancelled]
        shared = [(length, other) for length, other in shared if length >= _WORTH_SHARING]
        if not shared:
            return False
        stored = self._store.match(reusable).length
        for length, leader in sorted(shared, key=lambda pair: -pair[0]):
            if length < stored + _WORTH_SHARING:
                break
            if leader.cache.length < length:
                if self._store.needs_snapshots and not any(length - _WORTH_SHARING < m <= length for m in leader.marks):
                    leader.marks.add(length)
                return True
            if not self._store.needs_snapshots:
                self._store.keep(leader.keys, leader.cache)
                break
        return False
