"""One model across the processes that `mlx.launch` starts, split by mlx-lm's tensor sharding.

Rank 0 is an ordinary runner, except that it writes down what it does to its caches. Before each step it sends that
journal to the other ranks, which do the same to theirs. So only rank 0 schedules, samples and drafts.
"""

import contextlib
import itertools
import os
import time
import weakref
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NoReturn

import mlx.core as mx
import numpy as np
import orjson

from mlxrunner.cache.prefix import PrefixCache
from mlxrunner.cache.sequence import SequenceCache
from mlxrunner.models.checkpoint import Checkpoint
from mlxrunner.models.layers import Network
from mlxrunner.models.load import LoadOptions, load_shard
from mlxrunner.models.plain import PlainModel
from mlxrunner.models.step import Array, Row

# MLX spins while it waits for a message. So idle ranks sleep, and ask this often; that also finds a dead rank.
IDLE_SECONDS = 0.05
_FIRST_BYTES = 1024  # most journals fit in one message of this size


class RankLost(BaseException):
    """The ranks are out of step for good. No handler for a request's failure may catch this."""


@cache
def launched_group() -> Any:
    """None unless this process is one of several ranks."""
    if "MLX_RANK" not in os.environ:
        return None
    group = mx.distributed.init()
    return group if group.size() > 1 else None


@contextlib.contextmanager
def _together() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise RankLost(f"a rank stopped or failed ({error})") from error


def _broadcast(data: bytes) -> bytes:
    """Rank 0's bytes; the other ranks pass none."""

    def summed(own: bytes, size: int) -> bytes:
        words = mx.array(np.frombuffer(own.ljust(-(-size // 4) * 4, b"\0"), np.int32))
        total = mx.distributed.all_sum(words, group=launched_group())
        mx.eval(total)
        return np.asarray(total).tobytes()

    framed = len(data).to_bytes(4) + data
    first = summed(framed[:_FIRST_BYTES], _FIRST_BYTES)
    size = 4 + int.from_bytes(first[:4])
    return (first + (summed(framed[_FIRST_BYTES:], size - _FIRST_BYTES) if size > _FIRST_BYTES else b""))[4:size]


def smallest(number: int) -> int:
    """Of the ranks' numbers, to the nearest 1,024 below."""
    return int(mx.distributed.all_gather(mx.array([number >> 10], mx.int32), group=launched_group()).min()) << 10


class Shard(PlainModel):
    """Every rank must evaluate the same operations in the same order, so a step leaves nothing lazy."""

    pipelines = False

    def step(self, rows: list[Row]) -> list[Array | None]:
        with _together():
            logits = super().step(rows)
            mx.eval(logits, [row.cache.arrays() for row in rows])
        return logits


class Leader(Shard):
    def __init__(self, network: Network, step_tokens: int) -> None:
        super().__init__(network, step_tokens)
        self._journal: list[Any] = []
        self._numbers: weakref.WeakKeyDictionary[SequenceCache, int] = weakref.WeakKeyDictionary()
        self._counter = itertools.count()
        self._nested = False

    def mirror(self, prefix: PrefixCache) -> None:
        """From now on the other ranks repeat what is done to `prefix`, and to the caches that it hands out."""
        leader = self

        def noted(kind: type, *names: str) -> type:
            def method(name: str) -> Any:
                return lambda own, *args, **options: leader._note(getattr(kind, name), own, *args, **options)

            return type(kind.__name__, (kind,), {name: method(name) for name in names})

        self._cache_class = noted(SequenceCache, "checkpoint", "rewind")
        prefix.__class__ = noted(PrefixCache, "open", "match", "reserve", "make_room", "keep", "reset")

    def _note(self, method: Any, *args: Any, **options: Any) -> Any:
        if self._nested:
            return method(*args, **options)
        plain = [{"cache": self._numbers[a]} if isinstance(a, SequenceCache) else a for a in args]
        entry = [method.__name__, None if isinstance(args[0], PrefixCache) else plain[0], plain[1:], options]
        self._journal.append(orjson.Fragment(orjson.dumps(entry)))  # now: the token lists go on changing
        self._nested = True
        try:
            with _together():
                result = method(*args, **options)
        finally:
            self._nested = False
        if isinstance(result, SequenceCache):
            result.__class__ = self._cache_class
            self._numbers[result] = number = next(self._counter)
            weakref.finalize(result, self._journal.append, ["drop", None, [number], {}])
        return result

    def _send(self, *last: Any) -> None:
        entries: list[Any] = [*self._journal, [*last, {}]]
        del self._journal[: len(entries) - 1]
        with _together():
            _broadcast(orjson.dumps(entries))

    def idle(self) -> None:
        self._send("idle", None, [])

    def step(self, rows: list[Row]) -> list[Array | None]:
        self._send("step", None, [[self._numbers[row.cache], row.tokens, row.wanted] for row in rows])
        return super().step(rows)


def follow(checkpoint: Checkpoint, options: LoadOptions, budget: Callable[[int], int]) -> NoReturn:
    """The life of a rank other than 0. `budget(weights)` is the bytes that this rank could give to caches."""
    model = Shard(load_shard(checkpoint, options, launched_group()), options.step_tokens)
    prefix = PrefixCache(model.layout, smallest(budget(model.nbytes)), model.step_tokens)
    caches: dict[int, SequenceCache] = {}
    counter = itertools.count()

    def found(value: Any) -> Any:
        return caches[value["cache"]] if isinstance(value, dict) else value

    while True:
        with _together():
            journal = orjson.loads(_broadcast(b""))
        for name, owner, args, keywords in journal:
            if name == "step":
                model.step([Row(caches[number], tokens, wanted) for number, tokens, wanted in args])
            elif name == "idle":
                mx.clear_cache()
                time.sleep(IDLE_SECONDS)
            elif name == "drop":
                del caches[args[0]]
            elif name == "open":
                caches[next(counter)] = prefix.open(*args)
            else:
                getattr(found(owner) or prefix, name)(*map(found, args), **keywords)
