"""Reads from a model what its layers cache, and hands it caches in the nesting that it expects."""

import copy
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import mlx.core as mx

from mlxrunner.cache.layout import AttentionLayer, ForeignLayer, Layer, Layout, Part, RecurrentLayer, Slot
from mlxrunner.models.architectures import Module, mlx_lm, tap
from mlxrunner.models.step import TokenFunction

_caches = mlx_lm("models.cache")


def _flatten(caches: Iterable[Any]) -> Iterator[Any]:
    for cache in caches:
        yield from _flatten(cache.caches) if isinstance(cache, _caches.CacheList) else [cache]


class Network:
    """An mlx-lm model, called with a flat list of layer caches."""

    def __init__(self, module: Module, kv_bits: int | None = None, media_width: int = 0) -> None:
        self.module, self.media_width = module, media_width
        self._given: Sequence[mx.array] = ()
        if media_width:
            table = next(inner for path, inner in module.named_modules() if path.endswith("embed_tokens"))
            tap(table, self._replace_embeddings)
        self.side: TokenFunction | None = getattr(module, "side_function", None)  # runs on the same caches
        self._template = _caches.make_prompt_cache(module)
        used = copy.deepcopy(self._template)
        logits = module(mx.array([[0, 0]]), cache=used)  # never evaluated: only the shapes are read
        self.vocab_size: int = logits.shape[-1]
        self.dtype: mx.Dtype = logits.dtype
        pairs = list(zip(_flatten(self._template), _flatten(used)))  # not kept: its graph holds every weight
        self._own_layers = tuple(_foreign(*pair) for pair in pairs)
        self.layout = Layout(tuple(_describe(*pair, quantized=bool(kv_bits)) for pair in pairs), paged=False)

    def use_own_caches(self) -> None:
        """For a model that reaches into its caches in ways that ours do not offer."""
        self.layout = dataclasses.replace(self.layout, layers=self._own_layers)

    def __call__(self, tokens: mx.array, layers: Iterable[Any], *given: mx.array) -> mx.array:
        """`given` is nothing, or for each token whether its embedding is replaced, and by what."""
        self._given = given
        try:
            logits: mx.array = self.module(tokens, cache=self._nest(self._template, iter(layers)))
        finally:
            self._given = ()
        return logits

    def _replace_embeddings(self, looked_up: mx.array) -> mx.array:
        if not self._given:
            return looked_up
        flags, vectors = self._given
        return mx.where(flags[..., None] != 0, vectors.astype(looked_up.dtype), looked_up)

    def _nest(self, template: Iterable[Any], layers: Iterator[Any]) -> list[Any]:
        return [
            _caches.CacheList(*self._nest(cache.caches, layers))
            if isinstance(cache, _caches.CacheList)
            else next(layers)
            for cache in template
        ]


def _describe(empty: Any, used: Any, *, quantized: bool) -> Layer:
    kind = type(empty)
    if kind is _caches.KVCache or (kind is _caches.RotatingKVCache and not empty.keep):
        sides = tuple(Part(a.shape[1], a.shape[3], a.dtype) for a in (used.keys, used.values) if a is not None)
        return AttentionLayer(sides, getattr(empty, "max_size", None), quantized)
    if kind is _caches.ArraysCache and all(state is None or isinstance(state, mx.array) for state in used.cache):
        return RecurrentLayer(tuple(None if state is None else Slot(state.shape, state.dtype) for state in used.cache))
    return _foreign(empty, used)


def _foreign(empty: Any, used: Any) -> ForeignLayer:
    arrays = [value for value in vars(used).values() if isinstance(value, mx.array) and value.ndim > 2]
    return ForeignLayer(partial(copy.deepcopy, empty), sum(a.nbytes // max(1, a.shape[-2]) for a in arrays))


def recurrent_view(states: list[mx.array | None]) -> Any:
    """mlx-lm's own cache class over `states`, which the model then updates."""
    view = _caches.ArraysCache(len(states))
    view.cache = states
    return view
