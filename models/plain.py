"""The step in plain MLX operations: what Metal and CUDA run."""

import itertools
import logging
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlxrunner.cache.layout import AttentionLayer, RecurrentLayer
from mlxrunner.cache.ledger import Ledger
from mlxrunner.cache.sequence import SequenceCache
from mlxrunner.models.architectures import Module
from mlxrunner.models.layers import Network, recurrent_view
from mlxrunner.models.step import Array, Row
from mlxrunner.models.tokenwise import Attention, Reach, TokenwiseLayer, attention_sent_to

log = logging.getLogger(__name__)

_LONGEST_SHARED_ROW = 64  # longer rows fill the device alone, and some models have a faster form for them
_attention = mx.fast.scaled_dot_product_attention


class PlainModel:
    pipelines = True

    def __init__(self, network: Network, step_tokens: int) -> None:
        self._network = network
        self._gather = _HeadGather(network.module)
        self.vocab_size = network.vocab_size
        self.step_tokens = step_tokens
        if self._fails(lambda: self._alone(self._trial_row())):
            self._gather.enabled = False
            if self._fails(lambda: self._alone(self._trial_row())):
                network.use_own_caches()
        self.layout = network.layout
        self.batches = not self.layout.foreign and not self._fails(self._trial_batch)
        if not self.batches:
            log.info("this architecture cannot share a pass between sequences; they take turns")
        self.description = f"MLX on {mx.device_info().get('device_name', mx.default_device())}"
        parameters: Any = tree_flatten(network.module.parameters())
        self.nbytes = sum(array.nbytes for _, array in parameters)
        for _, array in parameters:  # one at a time, so that quantizing holds one source tensor at most
            mx.eval(array)

    @staticmethod
    def _fails(trial: Any) -> bool:
        """Trials only build graphs; nothing is computed."""
        try:
            trial()
        except Exception:
            log.debug("trial failed", exc_info=True)
            return True
        return False

    def _trial_row(self) -> Row:
        cache = SequenceCache(self._network.layout, Ledger(0), self.step_tokens)
        cache.prepare(8)
        return Row(cache, [0, 0], 1)

    def _trial_batch(self) -> None:
        rows = [self._trial_row() for _ in range(3)]
        for row in rows:
            self._alone(row)
            row.cache.length = len(row)
        assert self._together([Row(row.cache, [0], 1) for row in rows]).shape == (3, self.vocab_size)

    def step(self, rows: list[Row]) -> list[Array | None]:
        for row in rows:
            row.cache.prepare(len(row))
        results: dict[int, mx.array] = {}
        shared = [i for i, row in enumerate(rows) if self._can_share(row)]
        if len(shared) > 1:
            logits = self._together([rows[i] for i in shared])
            stops = itertools.accumulate(rows[i].wanted for i in shared)
            results = {i: logits[stop - rows[i].wanted : stop] for i, stop in zip(shared, stops)}
        for i, row in enumerate(rows):
            if i not in results:
                results[i] = self._alone(row)
            row.cache.length += len(row)
        return [results[i] if row.wanted else None for i, row in enumerate(rows)]

    def _can_share(self, row: Row) -> bool:
        if self.layout.recurrent:  # a token needs the state that the token before it left
            return self.batches and len(row) == 1 and row.cache.length > 0
        return self.batches and len(row) <= _LONGEST_SHARED_ROW

    def _alone(self, row: Row) -> mx.array:
        """One sequence as [1, tokens], exactly as mlx-lm runs it."""
        cache = row.cache
        views = [
            _SoloLayer(cache, i, layer)
            if isinstance(layer, AttentionLayer)
            else recurrent_view(cache.recurrent[i])
            if isinstance(layer, RecurrentLayer)
            else cache.foreign[i]
            for i, layer in enumerate(cache.layout.layers)
        ]
        wanted = range(len(row) - max(row.wanted, 1), len(row))
        return self._gather.run(self._network, _ids(row)[None], views, list(wanted))

    def _together(self, rows: list[Row]) -> mx.array:
        """Several sequences as [tokens, 1]."""
        layout = rows[0].cache.layout
        backend = _RaggedAttention(rows)
        positions = mx.array([row.cache.length + i for row in rows for i in range(len(row))])
        views = [
            recurrent_view([_stacked([row.cache.recurrent[i][s] for row in rows]) for s in range(len(layer.slots))])
            if isinstance(layer, RecurrentLayer)
            else TokenwiseLayer(i, backend, positions)
            for i, layer in enumerate(layout.layers)
        ]
        stops = itertools.accumulate(map(len, rows))
        wanted = [i for row, stop in zip(rows, stops) for i in range(stop - row.wanted, stop)]
        with attention_sent_to(backend, layout.layers):
            tokens = mx.concatenate([_ids(row) for row in rows])[:, None]
            logits = self._gather.run(self._network, tokens, views, wanted or [0])
        for i in layout.recurrent:
            for slot, state in enumerate(views[i].cache):
                for r, row in enumerate(rows):
                    row.cache.recurrent[i][slot] = None if state is None else state[r : r + 1]
        return logits


def _ids(row: Row) -> mx.array:
    return row.tokens if isinstance(row.tokens, mx.array) else mx.array(row.tokens, mx.uint32)


def _stacked(states: list[Any]) -> mx.array | None:
    return None if states[0] is None else mx.concatenate(states)


class _HeadGather:
    """Picks the wanted positions between the trunk and the head, leaving the model's own head code to run."""

    def __init__(self, module: Module) -> None:
        self.enabled = True
        self._wanted: mx.array | None = None
        while "language_model" in module:
            module = module.language_model
        trunk = next((module[name] for name in ("model", "transformer", "backbone") if name in module), None)
        if isinstance(trunk, nn.Module):
            original, gather = type(trunk), self._pick

            def call(trunk: Module, *args: Any, **options: Any) -> Any:
                return gather(original.__call__(trunk, *args, **options))

            trunk.__class__ = type(original.__name__, (original,), {"__call__": call})

    def _pick(self, hidden: Any) -> Any:
        if self._wanted is None or not isinstance(hidden, mx.array) or hidden.ndim != 3:
            return hidden
        return hidden.flatten(0, 1)[self._wanted][None]

    def run(self, network: Network, tokens: mx.array, views: list[Any], wanted: list[int]) -> mx.array:
        """[wanted, vocabulary] logits; `wanted` indexes the flattened tokens."""
        self._wanted = mx.array(wanted) if self.enabled and len(wanted) < tokens.size else None
        try:
            logits = network(tokens, views).flatten(0, 1)
        finally:
            self._wanted = None
        return logits if logits.shape[0] == len(wanted) else logits[mx.array(wanted)]


def _first_visible(position: int, window: int | None) -> int:
    return max(0, position - window + 1) if window else 0


def _mask(count: int, before: int, reach: Reach, as_array: bool) -> mx.array | str | None:
    """For `count` new tokens that follow `before` fetched ones."""
    windowed = reach.window is not None and before + count > reach.window
    if not windowed and (count == 1 or not reach.causal):
        return None
    if not windowed and not as_array:
        return "causal"
    distance = mx.arange(before, before + count)[:, None] - mx.arange(before + count)
    if not windowed:
        return distance >= 0
    assert reach.window
    return (distance < reach.window) & (distance >= (0 if reach.causal else 1 - reach.window))


class _SoloLayer:
    """One sequence's attention layer, with the interface of mlx-lm's KVCache."""

    def __init__(self, cache: SequenceCache, index: int, layer: AttentionLayer) -> None:
        self._cache, self._index, self._layer = cache, index, layer
        self.offset = cache.length
        self._first = _first_visible(cache.length, layer.window)

    def make_mask(self, count: int, window_size: int | None = None, return_array: bool = False) -> Any:
        reach = Reach(window_size or self._layer.window)
        return _mask(count, self.offset - self._first, reach, return_array)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        self._cache.buffer(self._index).write(self.offset, self._layer.encode(keys, values))
        self.offset += keys.shape[2]
        return self.keys_and_values()

    def keys_and_values(self) -> tuple[mx.array, mx.array]:
        return self._layer.decode(self._cache.buffer(self._index).read(self._first, self.offset))


class _RaggedAttention:
    """Attention one sequence at a time: no padding, and no cache is copied into a batch."""

    def __init__(self, rows: list[Row]) -> None:
        self._rows = rows
        self._layers: tuple[Any, ...] = rows[0].cache.layout.layers
        self._cuts = list(itertools.accumulate(map(len, rows)))[:-1]

    def _by_row(self, array: mx.array) -> list[mx.array]:
        """[tokens, heads, 1, width] to one [1, heads, row's tokens, width] per row."""
        return list(mx.split(array.swapaxes(0, 2), self._cuts, axis=2)) if self._cuts else [array.swapaxes(0, 2)]

    def store(self, layer: int, keys: mx.array, values: mx.array) -> None:
        parts = map(self._by_row, self._layers[layer].encode(keys, values))
        for row, own in zip(self._rows, zip(*parts)):
            row.cache.buffer(layer).write(row.cache.length, own)

    def attend(self, call: Attention) -> mx.array:
        layer, outputs = call.keys.layer, []
        extra_queries = self._by_row(call.extra.queries) if call.extra else []
        for i, (row, queries) in enumerate(zip(self._rows, self._by_row(call.queries))):
            length = row.cache.length
            first = _first_visible(length, call.reach.window)
            sides = self._layers[layer].decode(row.cache.buffer(layer).read(first, length + len(row)))
            mask = _mask(len(row), length - first, call.reach, as_array=call.extra is not None)
            if call.extra:
                scores = extra_queries[i] @ sides[call.extra.keys.side].swapaxes(-1, -2)
                mask = mx.where(mask, scores, mx.finfo(scores.dtype).min) if isinstance(mask, mx.array) else scores
            keys, values = sides[call.keys.side], sides[call.values.side]
            outputs.append(_attention(queries, keys, values, scale=call.scale, mask=mask, sinks=call.sinks))
        return mx.concatenate(outputs, axis=2).swapaxes(0, 2)
