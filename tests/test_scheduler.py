"""The scheduler and the prefix tree under random loads, with no model."""

import random
from types import SimpleNamespace

import pytest

from mlxrunner.cache.storage import Span
from mlxrunner.cache.tree import PrefixTree
from mlxrunner.scheduler import Scheduler
from mlxrunner.sequence import Sequence


class Block(list):
    """Stands in for keys and values: all the tokens of the sequence that wrote it."""


def put(tree, tokens):
    snapshot = SimpleNamespace(length=len(tokens), earliest=len(tokens), tokens=list(tokens))
    tree.insert(tokens, lambda start, stop: [Span(Block(tokens), start, stop)], lambda: snapshot)


@pytest.mark.parametrize("snapshots", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_tree_equals_a_list_of_everything_stored(snapshots, seed):
    rng, tree, stored = random.Random(seed), PrefixTree(snapshots), [[]]
    for _ in range(60):
        base = rng.choice(stored)
        tokens = base[: rng.randint(0, len(base))] + rng.choices([1, 2, 3], k=rng.randint(1, 5))
        match = tree.match(tokens)
        known = max(n for other in stored for n in range(len(tokens) + 1) if tokens[:n] == other[:n])
        whole = max(len(other) for other in stored if tokens[: len(other)] == other)
        assert (match.known, match.length) == (known, whole if snapshots else known)
        assert [token for span in match.spans for token in span.block[span.start : span.stop]] == tokens[: match.length]
        assert all(span.block[: span.stop] == tokens[: span.stop] for span in match.spans)
        assert not match.snapshot or match.snapshot.tokens == tokens[: match.length]
        put(tree, tokens)
        stored.append(tokens)


def test_eviction_takes_the_least_recently_used_leaf_first():
    tree = PrefixTree(False)
    for tokens in ([1, 2, 3], [1, 2, 4], [5]):
        put(tree, tokens)
    tree.match([1, 2, 3])
    next(tree.evictions())
    assert [tree.match(tokens).length for tokens in ([1, 2, 4], [1, 2, 3], [5])] == [2, 3, 1]


class Counting(Sequence):
    def __init__(self, tokens, count):
        self.events, self.count = [], count
        super().__init__(tokens, self.events.append)

    first_read = property(lambda self: self.length - 1)
    read = record = None


class Store:
    def __init__(self, snapshots, room):
        self.needs_snapshots, self.room, self.tree = snapshots, room, PrefixTree(snapshots)
        self.match, self.scheduler = self.tree.match, None

    def open(self, tokens):
        return SimpleNamespace(length=self.match(tokens).length, capacity=0)

    def reserve(self, cache, length):
        others = sum(s.cache.capacity for s in self.scheduler.running if s.cache is not cache)
        if fits := others + length <= self.room:
            cache.capacity = max(cache.capacity, length)
        return fits

    def keep(self, tokens, cache, closing=False):
        if cache.length:
            put(self.tree, tokens[: cache.length])


@pytest.mark.parametrize("seed", range(60))
def test_every_request_ends_within_the_limits(seed):
    rng = random.Random(seed)
    parallel, budget, store = rng.choice([1, 3, 8]), rng.choice([1, 16, 64]), Store(seed % 2, rng.choice([90, 400]))
    scheduler = store.scheduler = Scheduler(store, parallel, budget)
    prefixes = [rng.choices(range(9), k=rng.randint(1, 60)) for _ in range(3)]
    everyone = [
        Counting(rng.choice(prefixes) + rng.choices(range(9), k=rng.randint(0, 40)), rng.randint(1, 20))
        for _ in range(25)
    ]
    arriving = list(everyone)
    for _ in range(20_000):
        if arriving and rng.random() < 0.4:
            scheduler.waiting.append(arriving.pop())
        if scheduler.running and rng.random() < 0.02:
            rng.choice(scheduler.running).cancelled = True
        scheduler.retire()
        if not (arriving or scheduler.waiting or scheduler.running):
            break
        feeds = scheduler.plan()
        assert len(scheduler.running) <= parallel
        assert sum(s.cache.capacity for s in scheduler.running) <= store.room
        assert sum(size for s, size in feeds if not scheduler.is_decoding(s)) <= budget
        assert all(s in [f.sequence for f in feeds] for s in scheduler.running if scheduler.is_decoding(s))
        for sequence, size in feeds:
            sequence.cache.length += size
            assert size > 0
            assert sequence.cache.length <= min(sequence.cache.capacity, sequence.length)
            if not sequence.pending:
                sequence.tokens.append(rng.randrange(9))
                if sequence.length - sequence.prompt_length == sequence.count:
                    sequence.finish("done")
    for sequence in everyone:
        fits = sequence.prompt_length + sequence.count - 1 <= store.room
        assert sequence.cancelled or (sequence.events == ["done"] if fits else sequence.events[0].status == 507)
