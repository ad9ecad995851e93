"""The step in plain MLX operations: what Metal and CUDA run."""

import itertools
import logging
import operator
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxrunner.cache.layout import AttentionLayer, RecurrentLayer
from mlxrunner.cache.ledger import Ledger
from mlxrunner.cache.sequence import SequenceCache
from mlxrunner.models.architectures import Module, materialise, mlx_lm, tap
from mlxrunner.models.layers import Network, recurrent_view
from mlxrunner.models.ragged import RaggedAttention, attention_mask, first_visible, plain_function
from mlxrunner.models.step import Array, Row, Tokens
from mlxrunner.models.tokenwise import Reach, TokenwiseLayer, attention_sent_to, narrowest

log = logging.getLogger(__name__)

_LONGEST_SHARED_ROW = 64  # longer rows fill the device alone, and some models have a faster form for them


class PlainModel:
    pipelines = True

    def __init__(self, network: Network, step_tokens: int) -> None:
        self._network = network
        self._gather = _HeadGather(network.module)
        if mx.default_device() == mx.cpu:
            _widen_experts(network.module)
        self.vocab_size = network.vocab_size
        self.step_tokens = step_tokens
        self.side = plain_function(network.side) if network.side else None
        if self._fails(lambda: self._alone(self._trial_row())):
            self._gather.enabled = False
            if self._fails(lambda: self._alone(self._trial_row())):
                network.use_own_caches()
        self.layout = network.layout
        self._quantized_cache = any(layer.quantized for layer in self.layout.history.values())
        self.batches = not self.layout.foreign and not self._fails(self._trial_batch)
        if not self.batches:
            log.info("this architecture cannot share a pass between sequences; they take turns")
        self.description = f"MLX on {mx.device_info().get('device_name', mx.default_device())}"
        self.nbytes = materialise(network.module)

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
        if len(shared) > 1 or (shared and self._quantized_cache):  # alone, a model reads its cache dequantized
            logits = self._together([rows[i] for i in shared])
            stops = itertools.accumulate(rows[i].wanted for i in shared)
            results = {i: logits[stop - rows[i].wanted : stop] for i, stop in zip(shared, stops)}
        for i, row in enumerate(rows):
            if i not in results:
                results[i] = self._alone(row)
            row.cache.length += len(row)
        return [results[i] if row.wanted else None for i, row in enumerate(rows)]

    def _can_share(self, row: Row) -> bool:
        if row.given:
            return False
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
        given = [mx.array(array)[None] for array in row.given.spread(len(row))] if row.given else []
        return self._gather.run(self._network, _ids(row)[None], views, list(wanted), *given)

    def _together(self, rows: list[Row]) -> mx.array:
        """Several sequences as [tokens, 1]."""
        layout = rows[0].cache.layout
        runs = [
            Tokens(row.cache, row.cache.length, [row.tokens], range(len(row) - row.wanted, len(row))) for row in rows
        ]
        backend = RaggedAttention(runs)
        views: list[Any] = [
            recurrent_view([_stacked([row.cache.recurrent[i][s] for row in rows]) for s in range(len(layer.slots))])
            if isinstance(layer, RecurrentLayer)
            else TokenwiseLayer(i, backend, backend.positions)
            for i, layer in enumerate(layout.layers)
        ]
        with attention_sent_to(backend, layout.layers):
            tokens = mx.concatenate([_ids(row) for row in rows])[:, None]
            logits = self._gather.run(self._network, tokens, views, backend.wanted or [0])
        for i in layout.recurrent:
            for slot, state in enumerate(views[i].cache):
                for r, row in enumerate(rows):
                    row.cache.recurrent[i][slot] = None if state is None else state[r : r + 1]
        return logits


def _widen_experts(model: Module) -> None:
    """On a CPU, MLX multiplies by unquantized experts in float32 only."""
    for module in model.modules():
        if isinstance(module, mlx_lm("models.switch_layers").SwitchLinear) and module.weight.dtype != mx.float32:
            tap(module, operator.methodcaller("astype", module.weight.dtype))
            module.weight = module.weight.astype(mx.float32)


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
            tap(trunk, self._pick)

    def _pick(self, hidden: Any) -> Any:
        if self._wanted is None or not isinstance(hidden, mx.array) or hidden.ndim != 3:
            return hidden
        return hidden.flatten(0, 1)[self._wanted][None]

    def run(
        self, network: Network, tokens: mx.array, views: list[Any], wanted: list[int], *given: mx.array
    ) -> mx.array:
        """[wanted, vocabulary] logits; `wanted` indexes the flattened tokens."""
        self._wanted = mx.array(wanted) if self.enabled and len(wanted) < tokens.size else None
        try:
            logits = network(tokens, views, *given).flatten(0, 1)
        finally:
            self._wanted = None
        return logits if logits.shape[0] == len(wanted) else logits[mx.array(wanted)]


class _SoloLayer:
    """One sequence's attention layer, with the interface of mlx-lm's KVCache."""

    def __init__(self, cache: SequenceCache, index: int, layer: AttentionLayer) -> None:
        self._cache, self._index, self._layer = cache, index, layer
        self.offset = cache.length
        self._first = first_visible(cache.length, layer.window)

    def make_mask(self, count: int, window_size: int | None = None, return_array: bool = False) -> Any:
        reach = Reach(narrowest(window_size, self._layer.window))
        return attention_mask(count, self.offset - self._first, reach, return_array)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        self._cache.buffer(self._index).write(self.offset, self._layer.encode(keys, values))
        self.offset += keys.shape[2]
        return self.keys_and_values()

    def keys_and_values(self) -> tuple[mx.array, mx.array]:
        return self._layer.decode(self._cache.buffer(self._index).read(self._first, self.offset))
