"""Everything that one sequence has cached."""

import copy
import itertools
from typing import Any

import mlx.core as mx

from mlxrunner.cache.layout import Layout
from mlxrunner.cache.ledger import Lease, Ledger
from mlxrunner.cache.storage import Block, Buffer, Snapshot, Span, clip

REWIND = 64  # sliding windows keep this many tokens more than they need, so that they can be rewound
_GROWTH = 256  # room added when a buffer has to be copied to grow
_PAGE = 64  # paged storage ends at multiples of this, as the blocks of keys that attention takes do
_LARGEST_SHARED = 512  # a few shared tokens keep their whole block alive, so shared blocks stay small


class SequenceCache:
    """Positions below `length` are filled. A step calls `prepare`, writes the next positions and adds to `length`."""

    def __init__(self, layout: Layout, ledger: Ledger, step_tokens: int) -> None:
        self.layout = layout
        self.length = 0
        self.capacity = 0
        self._attended = 0  # after a rewind to a checkpoint, attention layers are still right up to here
        self.spans: list[Span] = []  # the history layers, from position 0 to `capacity`
        self.windows: dict[int, Buffer] = {}
        self.recurrent: dict[int, list[mx.array | None]] = {
            i: [None] * len(layer.slots) for i, layer in layout.recurrent.items()
        }
        self.foreign: dict[int, Any] = {i: layer.make() for i, layer in layout.foreign.items()}
        self.recurrent_shared = False  # a snapshot holds the same arrays: copy them before writing in place
        self.version = 0  # changes whenever storage is replaced
        self._ledger = ledger
        self._window_spare = REWIND + step_tokens + _GROWTH
        self._state_lease = Lease(ledger, 0)
        self._checkpoint: tuple[int, dict[int, list[mx.array | None]], dict[int, Any]] | None = None

    def resume(self, length: int, spans: list[Span], snapshot: Snapshot | None) -> None:
        """Forks from stored state. Nothing is copied until the first step needs it."""
        self.length = self.capacity = length
        self.spans = clip(spans, 0, length)
        if snapshot:
            self.windows = {i: Buffer(b.start, b.read(b.start, length)) for i, b in snapshot.windows.items()}
            self.recurrent, self.foreign = _copied(snapshot.recurrent, snapshot.foreign)
            self.recurrent_shared = True

    @property
    def attended(self) -> int:
        """How many positions the attention layers hold."""
        return max(self.length, self._attended)

    def _capacity_for(self, length: int) -> int:
        unit = _PAGE if self.layout.paged else _GROWTH
        return -(-length // unit) * unit

    def cost(self, length: int) -> int:
        """The bytes that `reserve(length)` would add to the ledger."""
        if length <= self.capacity:
            return 0
        capacity = self._capacity_for(length)
        replaces_own = self.version > 0  # otherwise the spans are borrowed, and their owner keeps them
        kept = self.capacity if self.layout.paged or replaces_own else 0
        state = self.layout.state_bytes(capacity, self._window_spare) - self._state_lease.nbytes
        return (capacity - kept) * self.layout.token_bytes + state

    def reserve(self, length: int) -> None:
        """Makes room for positions up to `length`."""
        if length <= self.capacity:
            return
        capacity = self._capacity_for(length)
        if self.layout.paged:
            cuts = range(self.capacity - self.capacity % _PAGE + _LARGEST_SHARED, capacity, _LARGEST_SHARED)
            for start, stop in itertools.pairwise([self.capacity, *cuts, capacity]):
                self.spans.append(Span(Block.carved(self.layout.history, start, stop, self._ledger), start, stop))
        else:
            self.spans = [self._grown(capacity)]
        self.capacity = capacity
        self._state_lease.resize(self.layout.state_bytes(capacity, self._window_spare))
        self.version += 1

    def _grown(self, capacity: int) -> Span:
        """One new block that holds this sequence's whole history."""
        spans, spare = clip(self.spans, 0, self.attended), capacity - self.attended
        buffers = {
            i: Buffer.join(layer, 0, [s.block.buffers[i].read(s.start, s.stop) for s in spans], spare)
            for i, layer in self.layout.history.items()
        }
        return Span(Block(buffers, self._ledger), 0, capacity)

    def prepare(self, count: int) -> None:
        """Makes every layer ready to take `count` more tokens."""
        self.reserve(self.length + count)
        for i, layer in self.layout.windows.items():
            old = self.windows.get(i)
            if old is None or old.stop < self.length + count:
                start = self._window_start(i) if old else 0
                kept = [old.read(start, self.attended)] if old else []
                spare = min(self.length + count + _GROWTH, self.capacity) - self.attended
                self.windows[i] = Buffer.join(layer, start, kept, spare)
                self.version += 1

    def _window_start(self, layer: int) -> int:
        return max(self.windows[layer].start, self.length - (self.layout.windows[layer].window or 0) - REWIND)

    def buffer(self, layer: int) -> Buffer:
        """All that an attention layer can see, when the layout is not paged."""
        return self.windows[layer] if layer in self.windows else self.spans[0].block.buffers[layer]

    def checkpoint(self) -> None:
        """Call before feeding tokens that may be taken back."""
        if not self.layout.rewinds:
            self._checkpoint = (self.length, *_copied(self.recurrent, self.foreign))
            self.recurrent_shared = True

    def rewind(self, length: int) -> None:
        """Takes back at most REWIND tokens. Layers that cannot do so take the sequence back to its checkpoint."""
        if length < self.length and not self.layout.rewinds:
            assert self._checkpoint and self._checkpoint[0] <= length
            self._attended = length
            length, self.recurrent, self.foreign = self._checkpoint
            self.recurrent_shared = True
        self._checkpoint = None
        self.length = min(self.length, length)

    def share(self, start: int, stop: int) -> list[Span]:
        """History for others to keep. The sequence must not be rewound below `stop` afterwards."""
        if self.layout.paged:
            return clip(self.spans, start, stop)
        spans = []
        for first in range(start, stop, _LARGEST_SHARED):
            last = min(first + _LARGEST_SHARED, stop)
            block = Block({i: self.buffer(i).cut(first, last) for i in self.layout.history}, self._ledger)
            mx.async_eval(block.arrays())  # until then the cut would keep the whole buffer alive
            spans.append(Span(block, first, last))
        return spans

    def share_cost(self, start: int, stop: int) -> int:
        """The bytes that `share` and `snapshot` would add to the ledger."""
        history = 0 if self.layout.paged else (stop - start) * self.layout.token_bytes
        return history + self.layout.state_bytes(self.length, REWIND)

    def snapshot(self) -> Snapshot:
        windows = {i: buffer.cut(self._window_start(i), self.length) for i, buffer in self.windows.items()}
        lease = Lease(self._ledger, self.layout.state_bytes(self.length, REWIND))
        recurrent, foreign = _copied(self.recurrent, self.foreign)
        snapshot = Snapshot(
            self.length, earliest_resume(self.layout, self.length, windows), windows, recurrent, foreign, lease
        )
        self.recurrent_shared = True
        mx.async_eval(snapshot.arrays())
        return snapshot

    def arrays(self) -> list[Any]:
        """What to evaluate so that a step's writes have happened."""
        held = [self.spans[-1].block.arrays() if self.spans else [], self.recurrent]
        return [*held, [b.parts for b in self.windows.values()], [_foreign_arrays(c) for c in self.foreign.values()]]


def earliest_resume(layout: Layout, length: int, windows: dict[int, Buffer]) -> int:
    """The first position whose whole window is still held."""
    if not layout.rewinds:
        return length
    return max((b.start and b.start + (layout.windows[i].window or 0) - 1 for i, b in windows.items()), default=0)


def _copied(
    recurrent: dict[int, list[mx.array | None]], foreign: dict[int, Any]
) -> tuple[dict[int, list[mx.array | None]], dict[int, Any]]:
    # Copying an MLX array makes a new handle to the same memory, which later updates through MLX leave alone.
    return copy.deepcopy((recurrent, foreign))


def _foreign_arrays(cache: Any) -> list[mx.array]:
    return [value for value in vars(cache).values() if isinstance(value, mx.array)]
