"""Runs a model on tokens that each form a row of their own, so that sequences of any lengths share one pass.

All that mixes tokens is attention. The model gets stand-ins for its cached keys and values, and its attention call
is handed to a backend that knows which sequence each token belongs to.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import mlx.core as mx

from mlxrunner.cache.layout import AttentionLayer


class Reach(NamedTuple):
    """Which positions a token attends to. Stands in for a mask."""

    window: int | None = None  # positions at this distance or more are hidden
    causal: bool = True


def narrowest(*windows: int | None) -> int | None:
    return min(filter(None, windows), default=None)


@dataclass(frozen=True)
class Cached:
    """Stands in for a layer's keys (side 0) or values (side 1)."""

    layer: int
    side: int
    width: int
    dtype: mx.Dtype

    def astype(self, dtype: mx.Dtype) -> "Cached":
        """Attention promotes its inputs by itself."""
        return self

    def swapaxes(self, first: int, second: int) -> "_Transposed":
        if {first, second} != {-1, -2}:
            raise TypeError("the model rearranges its cached keys")
        return _Transposed(self)


@dataclass(frozen=True)
class _Transposed:
    cached: Cached


@dataclass(frozen=True)
class ExtraScores:
    """`queries @ keys.T`, which latent attention computes itself and passes as an additive mask."""

    queries: mx.array
    keys: Cached

    @property
    def dtype(self) -> mx.Dtype:
        return self.queries.dtype


@dataclass(frozen=True)
class Attention:
    queries: mx.array  # [tokens, heads, 1, width]
    keys: Cached
    values: Cached
    scale: float
    reach: Reach
    extra: ExtraScores | None
    sinks: mx.array | None


class Backend(Protocol):
    def store(self, layer: int, keys: mx.array, values: mx.array) -> None: ...

    def attend(self, call: Attention) -> mx.array: ...

    def earlier(self, x: mx.array, distance: int) -> mx.array:
        """For each token, `x` of the token that far before it in this pass; zero where there is none."""


class TokenwiseLayer:
    """What the model sees in place of an attention layer's cache."""

    def __init__(self, index: int, backend: Backend, positions: mx.array) -> None:
        self._index, self.backend = index, backend
        self.offset = self._positions = positions

    def make_mask(self, length: int, window_size: int | None = None, return_array: bool = False) -> Reach | None:
        return Reach(window_size) if window_size else None

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[Cached, Cached]:
        if self.offset is not self._positions or keys.shape[2] != 1:
            raise TypeError("the model caches a token more than once in a layer")
        self.offset = self.offset + 1
        return self._store(keys, values)

    def keys_and_values(self) -> tuple[Cached, Cached]:
        return self._cached

    def attend(self, queries: mx.array, keys: mx.array, values: mx.array, reach: Reach) -> mx.array:
        """For networks of our own. The keys and values replace any that an earlier call left at these positions."""
        cached = self._store(keys, values)
        return self.backend.attend(Attention(queries, *cached, queries.shape[-1] ** -0.5, reach, None, None))

    def _store(self, keys: mx.array, values: mx.array) -> tuple[Cached, Cached]:
        self.backend.store(self._index, keys, values)
        keys_in, values_in = (
            Cached(self._index, i, side.shape[-1], side.dtype) for i, side in enumerate((keys, values))
        )
        self._cached = (keys_in, values_in)
        return self._cached


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Replaces an attribute for a while. This is process-wide: the caller holds the device lock."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextlib.contextmanager
def attention_sent_to(backend: Backend, layers: tuple[Any, ...]) -> Iterator[None]:
    def matmul(left: mx.array, right: Any) -> Any:
        return ExtraScores(left, right.cached) if isinstance(right, _Transposed) else mx.matmul(left, right)

    def attention(
        queries: mx.array, keys: Any, values: Any, *, scale: float, mask: Any = None, sinks: mx.array | None = None
    ) -> mx.array:
        if not isinstance(keys, Cached) or not isinstance(values, Cached) or keys.layer != values.layer:
            raise TypeError("the model attends to something other than one layer's cache")
        if not isinstance(mask, Reach | ExtraScores | None):
            raise TypeError("the model builds its own attention mask")
        layer: AttentionLayer = layers[keys.layer]
        reach = mask if isinstance(mask, Reach) else Reach()
        window = narrowest(reach.window, layer.window)
        extra = mask if isinstance(mask, ExtraScores) else None
        return backend.attend(Attention(queries, keys, values, scale, Reach(window, reach.causal), extra, sinks))

    with replaced(mx.fast, "scaled_dot_product_attention", attention), replaced(mx.array, "__matmul__", matmul):
        yield
