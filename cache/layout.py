"""What each layer of a model keeps between steps."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import mlx.core as mx


class Part(NamedTuple):
    """An array of shape [1, heads, tokens, width]."""

    heads: int
    width: int
    dtype: mx.Dtype


@dataclass(frozen=True)
class AttentionLayer:
    sides: tuple[Part, ...]  # keys and values; empty for a layer that only reads another's
    window: int | None = None
    quantized: bool = False

    def group(self, side: int) -> int | None:
        """How many values share a scale when this side is kept in 8 bits; None when it is kept as it is."""
        width = self.sides[side].width
        return next((size for size in (64, 32) if self.quantized and width and width % size == 0), None)

    def side_parts(self, side: int) -> list[Part]:
        """The side itself, or its codes, scales and biases."""
        heads, width, dtype = self.sides[side]
        if group := self.group(side):
            return [Part(heads, width // 4, mx.uint32), *[Part(heads, width // group, dtype)] * 2]
        return [self.sides[side]]

    @cached_property
    def parts(self) -> list[Part]:
        return [part for side in range(len(self.sides)) for part in self.side_parts(side)]

    @cached_property
    def token_bytes(self) -> int:
        return sum(heads * width * dtype.size for heads, width, dtype in self.parts)

    def encode(self, keys: mx.array, values: mx.array) -> list[mx.array]:
        parts: list[mx.array] = []
        for side, array in enumerate((keys, values)):
            group = self.group(side) if self.quantized else None
            parts += mx.quantize(array, group, 8) if group else [array]
        return parts

    def decode(self, parts: Sequence[mx.array]) -> tuple[mx.array, mx.array]:
        if not self.quantized:
            return parts[0], parts[1]
        split = len(self.side_parts(0))
        keys, values = (
            mx.dequantize(side[0], side[1], side[2], self.group(i), 8) if len(side) == 3 else side[0]
            for i, side in enumerate((parts[:split], parts[split:]))
        )
        return keys, values


class Slot(NamedTuple):
    shape: tuple[int, ...]
    dtype: mx.Dtype


@dataclass(frozen=True)
class RecurrentLayer:
    """A few arrays of fixed size that each token overwrites."""

    slots: tuple[Slot | None, ...]

    @property
    def nbytes(self) -> int:
        return sum(math.prod(slot.shape) * slot.dtype.size for slot in self.slots if slot)


@dataclass(frozen=True)
class ForeignLayer:
    """A cache of the model's own making. It can be copied whole, and nothing more."""

    make: Callable[[], Any]
    token_bytes: int


Layer = AttentionLayer | RecurrentLayer | ForeignLayer


@dataclass(frozen=True)
class Layout:
    layers: tuple[Layer, ...]
    paged: bool  # whether attention can read a sequence's history from several blocks, so that none is copied

    @cached_property
    def history(self) -> dict[int, AttentionLayer]:
        """Layers that keep every token. Any prefix of theirs can be reused."""
        return {i: layer for i, layer in self._attention.items() if layer.window is None}

    @cached_property
    def windows(self) -> dict[int, AttentionLayer]:
        return {i: layer for i, layer in self._attention.items() if layer.window is not None}

    @cached_property
    def recurrent(self) -> dict[int, RecurrentLayer]:
        return {i: layer for i, layer in enumerate(self.layers) if isinstance(layer, RecurrentLayer)}

    @cached_property
    def foreign(self) -> dict[int, ForeignLayer]:
        return {i: layer for i, layer in enumerate(self.layers) if isinstance(layer, ForeignLayer)}

    @cached_property
    def _attention(self) -> dict[int, AttentionLayer]:
        return {i: layer for i, layer in enumerate(self.layers) if isinstance(layer, AttentionLayer) and layer.sides}

    @cached_property
    def needs_snapshots(self) -> bool:
        """Whether some layer forgets, so that a prefix can be resumed only where a snapshot was taken."""
        return bool(self.windows or self.recurrent or self.foreign)

    @cached_property
    def rewinds(self) -> bool:
        """Whether the last few tokens can be taken back without a checkpoint."""
        return not (self.recurrent or self.foreign)

    @cached_property
    def token_bytes(self) -> int:
        return sum(layer.token_bytes for layer in self.history.values())

    def state_bytes(self, length: int, spare: int) -> int:
        """The size of the layers that need snapshots, if each window holds `spare` tokens more than it must."""
        return (
            sum(layer.token_bytes * min(length, (layer.window or 0) + spare) for layer in self.windows.values())
            + sum(layer.nbytes for layer in self.recurrent.values())
            + sum(layer.token_bytes * length for layer in self.foreign.values())
        )
