"""A radix tree over token sequences, whose nodes own the cache for their tokens."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mlxrunner.cache.storage import Snapshot, Span, clip


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    """The length of the common prefix of two lists, found by comparing slices rather than items."""
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        if a[low:middle] == b[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


@dataclass(eq=False)
class _Node:
    start: int
    tokens: list[int]
    spans: list[Span]
    snapshot: Snapshot | None = None  # taken at `stop`
    children: dict[int, "_Node"] = field(default_factory=dict)  # by first token
    used: int = 0

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)

    def split(self, position: int) -> None:
        """Ends this node at `position`; the rest becomes its only child."""
        cut = position - self.start
        rest = _Node(position, self.tokens[cut:], clip(self.spans, position, self.stop), self.snapshot, self.children)
        rest.used = self.used
        self.tokens, self.spans, self.snapshot = self.tokens[:cut], clip(self.spans, self.start, position), None
        self.children = {rest.tokens[0]: rest}


class Match(NamedTuple):
    known: int  # how many tokens the tree has seen
    length: int  # how many of them can be resumed exactly
    spans: list[Span]
    snapshot: Snapshot | None


class PrefixTree:
    def __init__(self, needs_snapshots: bool) -> None:
        self._needs_snapshots = needs_snapshots
        self._root = _Node(0, [], [])
        self._clock = itertools.count(1)

    def _walk(self, tokens: list[int]) -> tuple[list[_Node], int]:
        """The nodes along `tokens`, the last perhaps matched in part, and the number of tokens matched."""
        path, known = [self._root], 0
        while known == path[-1].stop and known < len(tokens) and (node := path[-1].children.get(tokens[known])):
            path.append(node)
            known += common_length(node.tokens, tokens[known : node.stop])
        return path, known

    def match(self, tokens: list[int]) -> Match:
        path, known = self._walk(tokens)
        length, snapshot = known, None
        if self._needs_snapshots:
            usable = [node.snapshot for node in path if node.snapshot and node.snapshot.earliest <= known]
            snapshot = usable[-1] if usable else None
            length = min(known, snapshot.length) if snapshot else 0
        self._touch(path)
        return Match(known, length, clip([span for node in path for span in node.spans], 0, length), snapshot)

    def snapshots(self, tokens: list[int]) -> list[Snapshot]:
        """All that were taken along `tokens`, in order."""
        path, known = self._walk(tokens)
        return [node.snapshot for node in path if node.snapshot and node.stop <= known]

    def insert(
        self, tokens: list[int], spans: Callable[[int, int], list[Span]], snapshot: Callable[[], Snapshot | None]
    ) -> None:
        """Asks `spans(start, stop)` only for the positions that the tree lacks."""
        path, known = self._walk(tokens)
        if known < path[-1].stop and (known < len(tokens) or self._needs_snapshots):
            path[-1].split(known)
        if known < len(tokens):
            leaf = _Node(known, tokens[known:], spans(known, len(tokens)))
            path[-1].children[tokens[known]] = leaf
            path.append(leaf)
        if self._needs_snapshots and path[-1].snapshot is None:
            path[-1].snapshot = snapshot()
        self._touch(path)

    def _touch(self, path: list[_Node]) -> None:
        now = next(self._clock)
        for node in path:
            node.used = now

    def evictions(self) -> Iterator[None]:
        """Each step drops the least recently used leaf. The tree must not be used in between."""
        edges, pending = [], [self._root]
        while pending:
            parent = pending.pop()
            pending += parent.children.values()
            edges += [(parent, child) for child in parent.children.values()]
        # A parent is touched whenever its child is, so this order reaches a node only after all that is below it.
        edges.sort(key=lambda edge: (edge[1].used, -edge[1].start))
        for parent, child in edges:
            del parent.children[child.tokens[0]]
            child.spans, child.snapshot = [], None
            yield

    def clear(self) -> None:
        for _ in self.evictions():
            pass
