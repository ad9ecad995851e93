"""Tells the kernels where a sequence's cache lies. They write into its arrays in place."""

import weakref
from typing import Any

import mlx.core as mx
import numpy as np

from mlxrunner.cache.pages import address
from mlxrunner.cache.sequence import SequenceCache
from mlxrunner.cache.storage import Block, Buffer
from mlxrunner.models.cpu.abi import SPAN_WORDS, Span


def _addresses(arrays: list[mx.array]) -> list[int]:
    views = [np.asarray(array) for array in arrays]
    assert all(view.flags.c_contiguous for view in views)
    return [address(view) for view in views]


def _record(buffer: Buffer) -> list[int]:
    parts = _addresses(buffer.parts)
    unused = [0] * (SPAN_WORDS - Span.PARTS - len(parts))
    return [buffer.stop, buffer.start, buffer.stop - buffer.start, *parts, *unused]


class Tables:
    def __init__(self) -> None:
        self._blocks: weakref.WeakKeyDictionary[Block, Any] = weakref.WeakKeyDictionary()
        self._sequences: weakref.WeakKeyDictionary[SequenceCache, tuple[int, int, Any]] = weakref.WeakKeyDictionary()

    def layers(self, cache: SequenceCache) -> int:
        """The address for Run.LAYERS. It holds until the cache's storage next changes."""
        if cache.recurrent and (cache.recurrent_shared or not cache.length):
            _own_states(cache)
        known = self._sequences.get(cache)
        if known is None or known[0] != cache.version:
            tables = self._build(cache)
            known = self._sequences[cache] = (cache.version, address(tables[0]), tables)
        return known[1]

    def _build(self, cache: SequenceCache) -> tuple[Any, Any]:
        layout = cache.layout
        mx.eval([span.block.arrays() for span in cache.spans if span.block not in self._blocks], cache.arrays())
        records = np.zeros((len(layout.layers), max(1, len(cache.spans)), SPAN_WORDS), np.int64)
        for index, span in enumerate(cache.spans if layout.history else []):
            if span.block not in self._blocks:
                self._blocks[span.block] = np.array([_record(span.block.buffers[i]) for i in layout.history])
            records[list(layout.history), index] = self._blocks[span.block]
            records[:, index, Span.STOP] = span.stop
        for layer, buffer in cache.windows.items():
            records[layer, 0] = _record(buffer)
        for layer, states in cache.recurrent.items():
            records[layer, 0, : len(states)] = [0 if state is None else _addresses([state])[0] for state in states]
        return address(records) + np.arange(len(records)) * records.strides[0], records


def _own_states(cache: SequenceCache) -> None:
    """Gives the sequence recurrent states that nothing else refers to."""
    for index, layer in cache.layout.recurrent.items():
        cache.recurrent[index] = [
            slot and mx.array(np.zeros(slot.shape, np.float32) if state is None else np.asarray(state))
            for slot, state in zip(layer.slots, cache.recurrent[index])
        ]
    cache.recurrent_shared = False
    cache.version += 1
