"""The step on the CPU kernels."""

import dataclasses
from typing import Any

import mlx.core as mx
import numpy as np

from mlxrunner.cache.layout import AttentionLayer, ForeignLayer, Layer, Layout, RecurrentLayer
from mlxrunner.models.cpu.graph import Unsupported
from mlxrunner.models.cpu.replay import Machine, Replay, Tokens
from mlxrunner.models.layers import Network
from mlxrunner.models.step import Array, Row

_PASS_TOKENS = 512  # the kernels are at full speed well below this, and the activations still fit in cache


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
        def forward(caches: list[Any], _position: mx.array, token: mx.array) -> list[mx.array]:
            return [network(token, caches)]

        self.layout = kernel_layout(network.layout)
        self.vocab_size = network.vocab_size
        self.step_tokens = min(step_tokens, _PASS_TOKENS)
        machine = Machine(threads)
        lowered = machine.lower(network.module, self.layout.layers, forward, [mx.array([[0]])], _PASS_TOKENS)
        machine.pack()
        self._replay = Replay(machine, lowered)
        self.nbytes = machine.nbytes + self._replay.nbytes
        self.description = f"CPU kernels, {machine.pool.threads} threads of {machine.compiler.target.lanes * 32}-bit vectors"

    def step(self, rows: list[Row]) -> list[Array | None]:
        for row in rows:
            row.cache.prepare(len(row))
        pieces: list[list[Any]] = [[] for _ in rows]
        for batch in _passes(rows):
            (logits,) = self._replay([tokens for _, tokens in batch])
            for index, tokens in batch:
                tokens.cache.length += len(tokens.inputs[0])
                pieces[index].append(logits[: tokens.wanted].copy())
                logits = logits[tokens.wanted :]
        return [(own[0] if len(own) == 1 else np.concatenate(own)) if row.wanted else None for row, own in zip(rows, pieces)]


def _passes(rows: list[Row]) -> list[list[tuple[int, Tokens]]]:
    """Cuts rows into passes of at most _PASS_TOKENS, each piece with the index of its row."""
    passes: list[list[tuple[int, Tokens]]] = []
    room = 0
    for index, row in enumerate(rows):
        done = 0
        while done < len(row):
            if not room:
                passes.append([])
                room = _PASS_TOKENS
            count = min(room, len(row) - done)
            wanted = max(0, min(count, done + count - (len(row) - row.wanted)))
            passes[-1].append((index, Tokens(row.cache, row.cache.length + done, [row.tokens[done : done + count]], wanted)))
            done, room = done + count, room - count
    return passes
