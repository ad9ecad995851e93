"""The prefix cache: hands out sequence caches that start from stored prefixes, within one memory budget."""

import bisect
import weakref

from mlxrunner.cache.layout import Layout
from mlxrunner.cache.ledger import Ledger
from mlxrunner.cache.sequence import SequenceCache
from mlxrunner.cache.tree import Match, PrefixTree


class PrefixCache:
    def __init__(self, layout: Layout, limit: int, step_tokens: int) -> None:
        self.layout = layout
        self.ledger = Ledger(limit)
        self.tree = PrefixTree(layout.needs_snapshots)
        self.needs_snapshots = layout.needs_snapshots
        self._step_tokens = step_tokens
        self._keepable: weakref.WeakSet[SequenceCache] = weakref.WeakSet()
        self.longest_sequence = self._longest_sequence()  # in tokens, with the budget to itself

    def _empty(self) -> SequenceCache:
        return SequenceCache(self.layout, self.ledger, self._step_tokens)

    def _longest_sequence(self) -> int:
        cache = self._empty()
        return bisect.bisect(range(1 << 32), self.ledger.limit, key=cache.cost) - 1

    def match(self, tokens: list[int]) -> Match:
        return self.tree.match(tokens)

    def open(self, tokens: list[int]) -> SequenceCache:
        """A cache that holds as long a prefix of `tokens` as the tree can give."""
        match = self.tree.match(tokens)
        cache = self._empty()
        cache.resume(match.length, match.spans, match.snapshot)
        self._keepable.add(cache)
        return cache

    def make_room(self, nbytes: int) -> bool:
        """Evicts from the tree until `nbytes` more fit."""
        return self.ledger.fits(nbytes) or any(self.ledger.fits(nbytes) for _ in self.tree.evictions())

    def reserve(self, cache: SequenceCache, length: int) -> bool:
        """Makes room in `cache` for `length` tokens, if the budget allows."""
        if length <= cache.capacity:
            return True
        if not self.make_room(cache.cost(length)):
            return False
        cache.reserve(length)
        return True

    def keep(self, tokens: list[int], cache: SequenceCache, *, closing: bool = False) -> bool:
        """Stores the tokens that `cache` holds. A `closing` cache is about to be dropped, which pays for the copy."""
        if cache not in self._keepable or not cache.length:
            return False
        tokens = tokens[: cache.length]
        match = self.tree.match(tokens)
        if match.length == cache.length:
            return True
        if not closing and not self.make_room(cache.share_cost(match.known, cache.length)):
            return False
        self.tree.insert(tokens, cache.share, cache.snapshot)
        return True

    def reset(self) -> None:
        """Forgets everything, and what running sequences hold will not be stored either."""
        self.tree.clear()
        self._keepable.clear()
