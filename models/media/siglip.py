"""Puts the heavy parts of SmolVLM's vision tower on the CPU kernels. A patch is a token, and a tile a sequence."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlxrunner.cache.layout import AttentionLayer, Layout, Part
from mlxrunner.cache.ledger import Ledger
from mlxrunner.cache.sequence import SequenceCache
from mlxrunner.models.architectures import Module
from mlxrunner.models.cpu.replay import Machine
from mlxrunner.models.step import TokenFunction, Tokens
from mlxrunner.models.tokenwise import Reach, TokenwiseLayer, replaced


class _Replayed:
    """Stands in for a module from [tiles, tokens, width] to [tiles, tokens, another width]."""

    def __init__(self, machine: Machine, layout: Layout, module: Module, width: int, most_tokens: int) -> None:
        def forward(caches: list[TokenwiseLayer], _positions: mx.array, x: mx.array) -> list[mx.array]:
            def attention(queries: mx.array, keys: mx.array, values: mx.array, **_: Any) -> mx.array:
                return caches[0].attend(queries, keys, values, Reach(causal=False))

            with replaced(mx.fast, "scaled_dot_product_attention", attention):
                result = module(x)
            return [result[0] if isinstance(result, tuple) else result]

        self._layout = layout
        (self._run,) = machine.compile(module, layout.layers, [TokenFunction(forward, (width,), most_tokens)])

    def __call__(self, x: Any) -> mx.array:
        tiles = np.asarray(x.astype(mx.float32)) if isinstance(x, mx.array) else x
        cache = SequenceCache(self._layout, Ledger(0), tiles.shape[1])
        cache.prepare(tiles.shape[1])
        return mx.array(np.stack([self._run([Tokens(cache, 0, [tile], range(len(tile)))])[0].copy() for tile in tiles]))


class _Patches:
    """A convolution whose stride is its size is a product with each patch."""

    def __init__(self, convolution: Module, replay: Callable[[Module, int], _Replayed]) -> None:
        outputs, self._size = convolution.weight.shape[:2]
        linear = nn.Linear(1, outputs)
        linear.update({"weight": convolution.weight.reshape(outputs, -1), "bias": convolution.bias})
        self._product = replay(linear, linear.weight.shape[1])
        self.weight = mx.zeros(0)  # the tower computes in this one's type

    def __call__(self, images: mx.array) -> mx.array:
        count, height, width, _ = images.shape
        grid = (count, height // self._size, width // self._size)
        patches = np.asarray(images).reshape(*grid[:2], self._size, grid[2], self._size, -1).swapaxes(2, 3)
        return self._product(patches.reshape(count, grid[1] * grid[2], -1)).reshape(*grid, -1)


def accelerate(model: Module, threads: int | None) -> int:
    """Returns the bytes that the kernels hold."""
    tower, config, machine = model.vision_model, model.config.vision_config, Machine(threads)
    part = Part(config.num_attention_heads, config.hidden_size // config.num_attention_heads, mx.float16)
    layout = Layout((AttentionLayer((part, part)),), paged=True)

    def replay(module: Module, width: int) -> _Replayed:
        return _Replayed(machine, layout, module, width, tower.embeddings.num_patches)

    encoder = replay(tower.encoder, config.hidden_size)
    tower.encoder = lambda x, **_: (encoder(x), None)
    tower.post_layernorm = replay(tower.post_layernorm, config.hidden_size)
    tower.embeddings.patch_embedding = _Patches(tower.embeddings.patch_embedding, replay)
    connector = model.connector
    connector.modality_projection = replay(
        connector.modality_projection, config.hidden_size * connector.scale_factor**2
    )
    return machine.nbytes
