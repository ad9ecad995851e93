"""The one decode loop: schedule, run, record."""

import contextlib
import logging
import time
from collections.abc import Iterator

import mlx.core as mx

from mlxrunner.cache.prefix import PrefixCache
from mlxrunner.drafting.speculator import Speculator
from mlxrunner.generation import Generation
from mlxrunner.media import Embedder
from mlxrunner.metrics import Metrics
from mlxrunner.models.step import Array, Model, Row
from mlxrunner.request import RequestError
from mlxrunner.scheduler import Feed, Scheduler
from mlxrunner.sequence import Sequence

log = logging.getLogger(__name__)

_STEPS_BETWEEN_CLEARS = 256


class Decoder:
    def __init__(
        self,
        model: Model,
        prefix: PrefixCache,
        parallel: int,
        speculator: Speculator,
        embedder: Embedder,
        metrics: Metrics,
    ) -> None:
        self.model, self.prefix, self.speculator, self._embedder = model, prefix, speculator, embedder
        self.scheduler = Scheduler(prefix, parallel, model.step_tokens)
        self._metrics = metrics
        self._flight: list[tuple[Sequence, list[Array]]] = []  # queued on the device and not yet read
        self._steps = 0

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    @property
    def nbytes(self) -> int:
        return self.model.nbytes + self.speculator.nbytes + self._embedder.nbytes + self.prefix.ledger.used

    def add(self, sequence: Sequence) -> None:
        self.scheduler.waiting.append(sequence)

    def reset(self) -> None:
        """Forgets earlier requests. Those that are running go on, and leave nothing behind."""
        self.prefix.reset()
        self.speculator.reset()
        self._embedder.reset()
        mx.clear_cache()

    def step(self) -> None:
        if self._flight and self.speculator.expects_gain(self._decoding(self.scheduler.running)):
            self._land()  # a draft continues from the token that is in flight
        self._retire()
        feeds = self.scheduler.plan()
        sequences = [feed.sequence for feed in feeds]
        decoding = self._decoding(sequences)
        prefills = len(decoding) < len(feeds)
        try:
            started, overlapped = time.perf_counter(), bool(self._flight)
            drafts = 0 if overlapped else self.speculator.draft(decoding, self.prefix)
            self._run(feeds, prefills)
            watched = self.speculator.on_trial or any(s.suspect for s in sequences)
            if prefills or drafts or watched or not self.model.pipelines:
                self._land()
            if overlapped or not self._flight:
                rows = sum(feed.size for feed in feeds) + drafts
                self.speculator.timed([] if prefills else decoding, rows, time.perf_counter() - started)
        except Exception as error:
            self._recover(sequences, error)
        else:
            self._tidy(sequences, prefills)

    def _run(self, feeds: list[Feed], prefills: bool) -> None:
        """Queues a step, and only then waits for the tokens of the step before it."""
        rows = [_row(*feed, self._embedder) for feed in feeds]
        logits = self.model.step(rows) if rows else []
        if any(isinstance(s, Generation) and s.request.guides for s, _ in self._flight):
            mx.async_eval(logits)  # the device works on while a grammar catches up
            self._land()
        flight = []
        for (sequence, _), own in zip(feeds, logits):
            if own is not None and not sequence.finished:
                with self._isolating(sequence):
                    flight.append((sequence, sequence.read(own)))
        if self.model.pipelines:
            mx.async_eval([results for _, results in flight])
        self._land()
        self._flight = flight
        if prefills:
            mx.eval([row.cache.arrays() for row in rows])

    def _land(self) -> None:
        flight, self._flight = self._flight, []
        for sequence, results in flight:
            with self._isolating(sequence):
                sequence.record(results)

    @contextlib.contextmanager
    def _isolating(self, sequence: Sequence) -> Iterator[None]:
        """What goes wrong for one sequence ends that one alone."""
        try:
            yield
        except RequestError as error:
            sequence.finish(error)
        except Exception as error:
            _fail(sequence, error)
            self.scheduler.discard([sequence])

    def _recover(self, sequences: list[Sequence], error: Exception) -> None:
        self._land()
        for sequence in sequences:
            sequence.in_flight = None
            if isinstance(sequence, Generation):
                sequence.draft = []
        self.scheduler.discard(sequences)
        if len(sequences) == 1:
            _fail(sequences[0], error)

    def _decoding(self, sequences: list[Sequence]) -> list[Generation]:
        return [s for s in sequences if isinstance(s, Generation) and s.wants_step and self.scheduler.is_decoding(s)]

    def _tidy(self, stepped: list[Sequence], prefills: bool) -> None:
        for sequence in stepped:
            sequence.suspect = False
        for sequence in list(self.scheduler.running):
            if sequence.wants_step and not sequence.pending:
                with self._isolating(sequence):
                    sequence.filled()
        self._steps += 1
        if self._steps % _STEPS_BETWEEN_CLEARS == 0:  # writes that no logit depends on would pile up unevaluated
            mx.async_eval([sequence.cache.arrays() for sequence in self.scheduler.running])
        if prefills or self._steps % _STEPS_BETWEEN_CLEARS == 0:
            mx.clear_cache()

    def _retire(self) -> None:
        if ended := self.scheduler.retire():
            for sequence in ended:
                self._metrics.count(sequence)
                self.speculator.forget(sequence)
            self.prefix.make_room(0)
            mx.clear_cache()


def _row(sequence: Sequence, size: int, embedder: Embedder) -> Row:
    done = sequence.cache.length
    if sequence.in_flight is not None:
        return Row(sequence.cache, sequence.in_flight, 1)
    draft = sequence.draft if isinstance(sequence, Generation) else []
    wanted = max(0, done + size - sequence.first_read)
    given = embedder.given(sequence.media, done, done + size)
    return Row(sequence.cache, sequence.tokens[done : done + size] + draft, wanted + len(draft), given)


def _fail(sequence: Sequence, error: Exception) -> None:
    log.warning("a request failed: %s", type(error).__name__)
    log.debug("its traceback", exc_info=error)
    sequence.finish(RequestError(500, f"generation failed: {type(error).__name__}: {error}"))
