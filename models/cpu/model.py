"""The step on the CPU kernels."""

import dataclasses
from typing import Any

import mlx.core as mx
import numpy as np

from mlxrunner.cache.layout import AttentionLayer, ForeignLayer, Layer, Layout, RecurrentLayer
from mlxrunner.models.cpu.graph import Unsupported
from mlxrunner.models.cpu.replay import Machine
from mlxrunner.models.layers import Network
from mlxrunner.models.step import Array, Compiled, Row, TokenFunction, Tokens

_PASS_TOKENS = 512  # for experts, each of which is read for only a few of a pass's tokens
_DENSE_PASS_TOKENS = 256  # the activations stay in cache, and the weights' reading is still hidden


def kernel_layout(layout: Layout) -> Layout:
    """The kernels compute in float32. They cache 16-bit keys as float16, which is closer to that than bfloat16."""

    def convert(layer: Layer) -> Layer:
        if not isinstance(layer, AttentionLayer):
            assert not isinstance(layer, ForeignLayer)
            return RecurrentLayer(tuple(slot and slot._replace(dtype=mx.float32) for slot in layer.slots))
        sides = tuple(side._replace(dtype=mx.float16 if side.dtype.size == 2 else mx.float32) for side in layer.sides)
        return dataclasses.replace(layer, sides=sides)

    if layout.foreign:
        raise Unsupported("a kind of cache of its own")
    return Layout(tuple(map(convert, layout.layers)), paged=True)


class KernelModel:
    pipelines = False

    def __init__(self, network: Network, step_tokens: int, threads: int | None) -> None:
        def forward(caches: list[Any], _position: mx.array, token: mx.array, *given: mx.array) -> list[mx.array]:
            return [network(token, caches, *given)]

        self.layout = kernel_layout(network.layout)
        self.vocab_size = network.vocab_size
        self.step_tokens = min(step_tokens, _PASS_TOKENS)
        machine = Machine(threads)
        widths = (0, 0, network.media_width) if network.media_width else (0,)
        functions = [TokenFunction(forward, widths, _DENSE_PASS_TOKENS, _PASS_TOKENS), *filter(None, [network.side])]
        self._replay, *others = machine.compile(network.module, self.layout.layers, functions)
        self.side: Compiled | None = others[0] if others else None
        self.nbytes, self.description = machine.nbytes, machine.description

    def step(self, rows: list[Row]) -> list[Array | None]:
        for row in rows:
            row.cache.prepare(len(row))
        pieces: list[list[Any]] = [[] for _ in rows]
        for batch in _passes(rows, self._replay.rows):
            (logits,) = self._replay([tokens for _, tokens in batch])
            for index, tokens in batch:
                tokens.cache.length += tokens.size
                pieces[index].append(logits[: len(tokens.wanted)].copy())
                logits = logits[len(tokens.wanted) :]
        return [
            (own[0] if len(own) == 1 else np.concatenate(own)) if row.wanted else None for row, own in zip(rows, pieces)
        ]


def _passes(rows: list[Row], most: int) -> list[list[tuple[int, Tokens]]]:
    """Cuts rows into passes of at most `most` tokens, each piece with the index of its row."""
    passes: list[list[tuple[int, Tokens]]] = []
    room = 0
    for index, row in enumerate(rows):
        done, inputs = 0, [row.tokens, *(row.given.spread(len(row)) if row.given else ([0] * len(row), None))]
        while done < len(row):
            if not room:
                passes.append([])
                room = most
            count = min(room, len(row) - done)
            wanted = range(max(0, len(row) - row.wanted - done), count)
            own = [None if values is None else values[done : done + count] for values in inputs]
            passes[-1].append((index, Tokens(row.cache, row.cache.length + done, own, wanted)))
            done, room = done + count, room - count
    return passes
