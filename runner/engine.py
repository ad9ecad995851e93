"""The generation thread: the one owner of the model and of MLX's stream."""

import gc
import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import mlx.core as mx

from mlxrunner.request import RequestError

log = logging.getLogger(__name__)

DEVICE_LOCK = threading.Lock()  # held for all device work in the process


class Worker(Protocol):
    """A loaded model and the work that it has in hand."""

    @property
    def busy(self) -> bool: ...
    @property
    def nbytes(self) -> int: ...
    def step(self) -> None: ...


W = TypeVar("W", bound=Worker)
T = TypeVar("T")


class _Command(NamedTuple):
    action: Callable[[Any], Any] | None  # None unloads
    needs_model: bool
    result: "Future[Any]"


class Engine(Generic[W]):
    def __init__(self, load: Callable[[], W], on_death: Callable[[BaseException], None]) -> None:
        self.worker: W | None = None  # other threads may read counts from it, and nothing else
        self.alive = True
        self._load, self._on_death = load, on_death
        self._inbox: queue.SimpleQueue[_Command] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._main, name="generation", daemon=True)
        self._thread.start()

    def call(self, action: Callable[[W], T], *, loading: bool = True) -> "Future[T]":
        """Runs `action` between steps, in order of arrival. Without `loading`, an unloaded model skips it."""
        return self._send(action, loading)

    def unload(self) -> "Future[None]":
        """Frees the model once the work sent before this has ended. Work sent after it loads the model again."""
        return self._send(None, False)

    def _send(self, action: Callable[[W], Any] | None, needs_model: bool) -> "Future[Any]":
        if not self.alive:
            raise RequestError(503, "the generation thread has stopped; the runner is exiting")
        command = _Command(action, needs_model, Future())
        self._inbox.put(command)
        return command.result

    def _main(self) -> None:
        try:
            with mx.stream(mx.new_stream(mx.default_device())):
                if mx.metal.is_available() and (size := mx.device_info().get("max_recommended_working_set_size")):
                    mx.set_wired_limit(int(size))
                self._serve()
        except BaseException as error:
            self.alive = False
            self._on_death(error)
        finally:
            self.alive, self.worker = False, None
            mx.clear_streams()

    def _serve(self) -> None:
        while True:
            while not self._inbox.empty() or not self._busy:
                command = self._inbox.get()
                while command.action is None and self._busy:
                    self._step()
                self._obey(command)
            self._step()

    @property
    def _busy(self) -> bool:
        return self.worker is not None and self.worker.busy

    def _step(self) -> None:
        assert self.worker
        with DEVICE_LOCK:
            self.worker.step()

    def _obey(self, command: _Command) -> None:
        if not command.result.set_running_or_notify_cancel():
            return
        try:
            with DEVICE_LOCK:
                command.result.set_result(self._perform(command))
        except Exception as error:
            command.result.set_exception(error)

    def _perform(self, command: _Command) -> Any:
        if command.action is None:
            self.worker = None
            gc.unfreeze()
            gc.collect()
            mx.random.seed(0)  # each layer ever built adds to the global key's lazy graph; nothing here draws from it
            mx.clear_cache()
            return None
        if self.worker is None and command.needs_model:
            gc.disable()  # loading makes many objects that stay; walking them again and again costs time
            try:
                self.worker = self._load()
            finally:
                gc.enable()
            gc.collect()
            gc.freeze()
        return command.action(self.worker) if self.worker else None
