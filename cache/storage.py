"""The arrays behind a cache: buffers of keys and values, shareable blocks of them, and snapshots."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlxrunner.cache.layout import AttentionLayer
from mlxrunner.cache.ledger import Lease, Ledger
from mlxrunner.cache.pages import carve


def dtype_name(dtype: mx.Dtype) -> str:
    return str(dtype).rpartition(".")[2]


def raw(array: mx.array) -> Any:
    """The array's memory, seen by NumPy, which has no bfloat16."""
    return np.asarray(array.view(mx.uint16) if array.dtype == mx.bfloat16 else array)


@dataclass
class Buffer:
    """One attention layer's parts, each [1, heads, stop - start, width], for positions start to stop."""

    start: int
    parts: list[mx.array]

    @property
    def stop(self) -> int:
        return self.start + self.parts[0].shape[2]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def read(self, start: int, stop: int) -> list[mx.array]:
        return [part[:, :, start - self.start : stop - self.start] for part in self.parts]

    def write(self, position: int, parts: Sequence[mx.array]) -> None:
        at = position - self.start
        for stored, new in zip(self.parts, parts):
            stored[:, :, at : at + new.shape[2]] = new

    def cut(self, start: int, stop: int) -> "Buffer":
        """These positions alone, in memory of their own once evaluated."""
        return Buffer(start, [mx.contiguous(mx.asarray(part)) for part in self.read(start, stop)])

    @staticmethod
    def join(layer: AttentionLayer, start: int, pieces: list[list[mx.array]], spare: int) -> "Buffer":
        """A buffer that holds `pieces` one after another, then room for `spare` tokens."""
        if spare:
            pieces = [*pieces, [mx.zeros((1, heads, spare, width), dtype) for heads, width, dtype in layer.parts]]
        return Buffer(start, [mx.concatenate(list(column), axis=2) for column in zip(*pieces)])


class Block:
    """A run of positions in every history layer. One sequence appends to it; what is written may be shared."""

    def __init__(self, buffers: dict[int, Buffer], ledger: Ledger) -> None:
        self.buffers = buffers
        self._lease = Lease(ledger, sum(buffer.nbytes for buffer in buffers.values()))

    @staticmethod
    def carved(layers: dict[int, AttentionLayer], start: int, stop: int, ledger: Ledger) -> "Block":
        """Empty buffers for the CPU kernels to fill in place. Their parts are NumPy arrays."""
        parts = [part for layer in layers.values() for part in layer.parts]
        pieces = carve([heads * (stop - start) * width * dtype.size for heads, width, dtype in parts])
        arrays = (
            p.view(dtype_name(t)).reshape(1, heads, stop - start, width) for p, (heads, width, t) in zip(pieces, parts)
        )
        return Block({i: Buffer(start, [next(arrays) for _ in layer.parts]) for i, layer in layers.items()}, ledger)

    def arrays(self) -> list[mx.array]:
        return [part for buffer in self.buffers.values() for part in buffer.parts]


class Span(NamedTuple):
    block: Block
    start: int
    stop: int


def clip(spans: Sequence[Span], start: int, stop: int) -> list[Span]:
    return [
        Span(s.block, max(s.start, start), min(s.stop, stop)) for s in spans if max(s.start, start) < min(s.stop, stop)
    ]


@dataclass
class Snapshot:
    """The layers that forget, as they were at `length`. It can resume any position from `earliest` to there."""

    length: int
    earliest: int
    windows: dict[int, Buffer]
    recurrent: dict[int, list[mx.array | None]]
    foreign: dict[int, Any]
    lease: Lease

    def arrays(self) -> list[mx.array]:
        states = [state for states in self.recurrent.values() for state in states if state is not None]
        return states + [part for buffer in self.windows.values() for part in buffer.parts]
