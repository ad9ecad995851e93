"""The tokenwise backend in plain MLX: attention one sequence at a time, with no padding and no copy of a cache."""

import itertools
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from mlxrunner.models.architectures import mlx_lm
from mlxrunner.models.step import Compiled, TokenFunction, Tokens
from mlxrunner.models.tokenwise import Attention, Reach, TokenwiseLayer

_attention = mx.fast.scaled_dot_product_attention
_quantized_attention = mlx_lm("models.base").quantized_scaled_dot_product_attention


def first_visible(position: int, window: int | None) -> int:
    return max(0, position - window + 1) if window else 0


def attention_mask(count: int, before: int, reach: Reach, as_array: bool) -> mx.array | str | None:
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


class RaggedAttention:
    def __init__(self, runs: Sequence[Tokens]) -> None:
        self._runs = runs
        self._layers: tuple[Any, ...] = runs[0].cache.layout.layers
        self._starts = [0, *itertools.accumulate(run.size for run in runs[:-1])]
        self.positions = mx.array([run.position + i for run in runs for i in range(run.size)])
        self.wanted = [start + i for run, start in zip(runs, self._starts) for i in run.wanted]

    def _by_run(self, array: mx.array) -> list[mx.array]:
        """[tokens, heads, 1, width] to one [1, heads, run's tokens, width] per run."""
        array = array.swapaxes(0, 2)
        return list(mx.split(array, self._starts[1:], axis=2)) if len(self._runs) > 1 else [array]

    def store(self, layer: int, keys: mx.array, values: mx.array) -> None:
        parts = map(self._by_run, self._layers[layer].encode(keys, values))
        for run, own in zip(self._runs, zip(*parts)):
            run.cache.buffer(layer).write(run.position, own)

    def attend(self, call: Attention) -> mx.array:
        layer, kind, outputs = call.keys.layer, self._layers[call.keys.layer], []
        extra_queries = self._by_run(call.extra.queries) if call.extra else []
        for i, (run, queries) in enumerate(zip(self._runs, self._by_run(call.queries))):
            first = first_visible(run.position, call.reach.window)
            parts = run.cache.buffer(layer).read(first, run.position + run.size)
            mask = attention_mask(run.size, run.position - first, call.reach, as_array=call.extra is not None)
            if len(parts) == 6 and (group := kind.group(0)) == kind.group(1) and not call.extra and call.sinks is None:
                outputs.append(_quantized_attention(queries, parts[:3], parts[3:], call.scale, mask, group, 8))
                continue
            sides = kind.decode(parts)
            if call.extra:
                scores = extra_queries[i] @ sides[call.extra.keys.side].swapaxes(-1, -2)
                mask = mx.where(mask, scores, mx.finfo(scores.dtype).min) if isinstance(mask, mx.array) else scores
            keys, values = sides[call.keys.side], sides[call.values.side]
            outputs.append(_attention(queries, keys, values, scale=call.scale, mask=mask, sinks=call.sinks))
        return mx.concatenate(outputs, axis=2).swapaxes(0, 2)

    def earlier(self, x: mx.array, distance: int) -> mx.array:
        zero = len(x)
        rows = [
            start + i - distance if i >= distance else zero
            for run, start in zip(self._runs, self._starts)
            for i in range(run.size)
        ]
        return mx.concatenate([x, mx.zeros_like(x[:1])])[mx.array(rows)]


def plain_function(function: TokenFunction) -> Compiled:
    def run(runs: Sequence[Tokens]) -> list[mx.array]:
        backend = RaggedAttention(runs)
        layers = [TokenwiseLayer(i, backend, backend.positions) for i in range(len(runs[0].cache.layout.layers))]
        inputs = [mx.array([[value] for run in runs for value in run.inputs[i]]) for i in range(len(function.widths))]
        results = function.forward(layers, backend.positions, *inputs)
        return [result.flatten(1)[mx.array(backend.wanted)] for result in results]

    return run
