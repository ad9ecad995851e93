"""Writes keys and values into the caches and attends to them where they lie.

Keys are taken in blocks aligned to absolute positions, with a running softmax. So a token's result has the same bits
whether it is decoded, verified as a draft or prefilled in a chunk of any size.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from mlxrunner.models.cpu import ir, simd
from mlxrunner.models.cpu.abi import SPAN_WORDS, Operands, Run, Span, Step, claim, layer_table, runs
from mlxrunner.models.cpu.ir import F32, I8, I32, I64, PTR, Value, Var, vector

_KEYS = 64  # per block
_QUERIES = 96  # per task at most
_FEW_KEYS = 4 * _KEYS
_TILE = 6  # queries in the largest register tile
_NOTHING = -1e30


class Side(NamedTuple):
    """How a layer's keys or values are stored."""

    width: int
    dtype: str
    group: int  # values per scale if they are 8-bit codes, else 0
    part: int  # the index of its first array

    def part_bytes(self) -> list[int]:
        size = simd.ELEMENT_BYTES[self.dtype]
        return [self.width, *[self.width // self.group * size] * 2] if self.group else [self.width * size]


class Heads(NamedTuple):
    queries: int
    stored: int
    keys: tuple[Side, ...]  # a query is as wide as these together
    values: Side
    window: int  # 0 for none
    causal: bool


def _entry(side: Side, span: Value, head: Any, position: Any) -> list[Value]:
    index = span.word(Span.CAPACITY) * head + position - span.word(Span.FIRST)
    return [span.word(Span.PARTS + side.part + i, PTR) + index * size for i, size in enumerate(side.part_bytes())]


def _seek(span: Var, position: Value) -> None:
    for _ in ir.repeat(lambda: span.value.word(Span.STOP) <= position):
        span.value += SPAN_WORDS * 8


def store(heads: int, sides: tuple[Side, ...], arguments: Value, step: Value, counters: Value, thread: Value) -> Value:
    """Operands: a token that orders later reads, the keys, the values, the layer's number."""
    operands = Operands(arguments, thread)
    total = step.word(Step.ROWS)
    for first, stop in claim(step, counters, thread, total):
        before = Var(0)
        for run in runs(step):
            span, count = Var(layer_table(run, operands.number(3))), run.word(Run.COUNT)
            for token in ir.loop(ir.maximum(first - before.value, 0), ir.minimum(stop - before.value, count)):
                position, row = run.word(Run.POSITION) + token, run.word(Run.ROWS, PTR).word(token)
                _seek(span, position)
                for head in ir.loop(0, heads):
                    for i, side in enumerate(sides):
                        source = operands.at(1 + i, row) + head * (side.width * 4)
                        _write(side, source, _entry(side, span.value, head, position))
            before.value += count
    return total


def _write(side: Side, source: Value, parts: list[Value]) -> None:
    if not side.group:
        for index, width in ir.chunks(side.width):
            values = simd.floats(source + index * 4, width)
            simd.store_floats(parts[0] + index * simd.ELEMENT_BYTES[side.dtype], values, side.dtype)
        return
    for group in ir.loop(0, side.width // side.group):
        values = simd.floats(source + group * (side.group * 4), side.group)
        low, high = simd.fold(values, ir.minimum), simd.fold(values, ir.maximum)
        scale_at, bias_at = (part + group * simd.ELEMENT_BYTES[side.dtype] for part in parts[1:])
        simd.store_floats(scale_at, ir.maximum(1e-6, (high - low) / 255.0).splat(1), side.dtype)
        simd.store_floats(bias_at, low.splat(1), side.dtype)
        scale, bias = (simd.floats(at, 1, side.dtype).lane(0) for at in (scale_at, bias_at))
        codes = ir.maximum(0.0, ir.minimum(255.0, simd.nearest((values - bias) / scale)))
        (parts[0] + group * side.group).store(codes.to(I32).to(I8))


def _read(side: Side, parts: list[Value], key: Any, index: Any, width: int) -> Value:
    """Elements from `index` on of a block's key number `key`."""
    first, *factors = (part + key * size for part, size in zip(parts, side.part_bytes()))
    size = simd.ELEMENT_BYTES[side.dtype]
    if not side.group:
        return simd.floats(first + index * size, width, side.dtype)
    scale, bias = (simd.floats(at + index // side.group * size, 1, side.dtype).lane(0) for at in factors)
    return simd.fma((first + index).load(vector(I8, width)).to(I32, signed=False).to(F32), scale, bias)


class _Block:
    """One head's positions `low` to `high` of the block at `position`, as arrays that start at that position.

    They are the cache's own where one span holds them, in whole vectors of keys; otherwise a copy in `scratch`.
    """

    def __init__(self, sides: list[Side], span: Var, head: Value, position: Value, seen: list[Value], scratch: Value):
        lanes, (low, high) = ir.target().lanes, seen
        self.position = position
        self.start, self.stop = ir.maximum(low - position, 0), ir.minimum(high - position, _KEYS)
        self.vectors = (self.start - self.start % lanes, self.stop + (lanes - 1) - (self.stop + (lanes - 1)) % lanes)
        _seek(span, position + self.start)
        first = span.value.word(Span.FIRST) - position
        outside = (self.vectors[0] < first) | (self.vectors[1] > first + span.value.word(Span.CAPACITY))
        scattered = outside | (span.value.word(Span.STOP) < position + self.stop)
        self.parts: dict[Side, list[Value]] = {}
        for side in sides:
            self.parts[side] = []
            for own, size in zip(_entry(side, span.value, head, position), side.part_bytes()):
                self.parts[side].append(ir.select(scattered, scratch, own))
                scratch += _KEYS * size
        with ir.when(scattered):
            for key in ir.loop(self.start, self.stop):
                _seek(span, position + key)
                for side, copies in self.parts.items():
                    for own, copy, size in zip(
                        _entry(side, span.value, head, position + key), copies, side.part_bytes()
                    ):
                        (copy + key * size).store(own.load(vector(I8, size)))


def _prefetch(side: Side, block: Value, first: Value, count: int) -> None:
    """Asks for a few elements at a time, between computations: a burst of requests would be dropped."""
    size = side.part_bytes()[0] // side.width
    for line in range(0, count * size, 64):
        ir.prefetch(block + first * size + line, level=2)


def _tiles(count: Value) -> Iterator[tuple[Value, int, int]]:
    """(first query, queries, vectors per query) of register tiles that cover `count` queries."""
    shapes = {1: 8, 2: 4, 3: 4, _TILE: 2} if ir.target().registers == 16 else {1: 8, 2: 8, 3: 4, _TILE: 4}
    first = Var(0)
    for queries in sorted(shapes, reverse=True):
        for _ in ir.repeat(lambda queries=queries: first.value + queries <= count):  # type: ignore[misc]
            yield first.value, queries, shapes[queries]
            first.value += queries


def _accumulate(totals: list[list[Var]], left: Value, stride: int, depth: tuple[Any, Any], right: Any) -> None:
    """totals[r][v] += sum over k of left[r][k] * right(k, v)"""
    for k in ir.loop(*depth):
        columns = [right(k, v) for v in range(len(totals[0]))]
        for r, own in enumerate(totals):
            x = (left + (k + r * stride) * 4).load(F32).splat()
            for total, column in zip(own, columns):
                total.value = simd.fma(x, column, total.value)


class _Scratch:
    """Offsets into one thread's working memory. Rows of values are padded to whole vectors."""

    def __init__(self, heads: Heads, lanes: int) -> None:
        self.key_width = sum(side.width for side in heads.keys)
        self.value_width = -(-heads.values.width // lanes) * lanes
        self.sizes = {
            "queries": _QUERIES * self.key_width * 4,
            "results": _QUERIES * self.value_width * 4,
            "masses": _QUERIES * lanes * 4,
            "peaks": _QUERIES * 4,
            "positions": _QUERIES * 4,
            "keys": self.key_width * _KEYS * 4,
            "values": _KEYS * self.value_width * 4,
            "scores": _TILE * _KEYS * 4,
            "copies": _KEYS * sum(sum(side.part_bytes()) for side in {*heads.keys, heads.values}),
        }

    def carve(self, memory: Value) -> dict[str, Value]:
        places = {}
        for name, size in self.sizes.items():
            places[name], memory = memory, memory + size
        return places


def scratch_bytes(heads: Heads, lanes: int) -> int:
    return sum(_Scratch(heads, lanes).sizes.values())


class _Task:
    """Some queries of one sequence against one stored head."""

    def __init__(self, heads: Heads, operands: Operands, run: Value, head: Value, first: Value, count: Value) -> None:
        self.heads, self.operands, self.run, self.head = heads, operands, run, head
        self.first, self.count = first, count
        self.lanes, self.repeats = ir.target().lanes, heads.queries // heads.stored
        self.shape = _Scratch(heads, self.lanes)
        self.at = self.shape.carve(operands.at(4))
        self.sides = list(dict.fromkeys([*heads.keys, heads.values]))

    def _locate(self, query: Value) -> tuple[Value, Value, Value]:
        """A query's position, row and head."""
        token, head = (self.first + query) // self.repeats, (self.first + query) % self.repeats
        row = self.run.word(Run.ROWS, PTR).word(token)
        return self.run.word(Run.POSITION) + token, row, self.head * self.repeats + head

    def _result(self, query: Value, index: Value | int) -> Value:
        return self.at["results"] + (query * self.shape.value_width + index) * 4

    def emit(self) -> None:
        self._begin()
        window, end = self.heads.window, self.run.word(Run.POSITION) + self.run.word(Run.COUNT)
        earliest, latest = self._locate(ir.constant(0, I64))[0], self._locate(self.count - 1)[0]
        low = ir.maximum(earliest - (window - 1), 0) if window else ir.constant(0, I64)
        high = latest + 1 if self.heads.causal else ir.minimum(latest + window, end) if window else end
        table, start = layer_table(self.run, self.operands.number(5)), low - low % _KEYS
        span, later = Var(table), Var(table)
        for position in ir.loop(start, high, _KEYS):
            block = _Block(self.sides, span, self.head, position, [low, high], self.at["copies"])
            # What to fetch meanwhile: the next block, or after the last the next head's first. A partial block fetches
            # only its own length, so with few blocks each fetches its like in the next head.
            last, few = position + _KEYS >= high, high - low <= _FEW_KEYS
            following = ir.select(few, position + block.start, ir.select(last, low, position + _KEYS))
            later.value = ir.select(last, table, later.value)
            _seek(later, following)
            head = self.head + (last | few).to(I64, signed=False)
            self.ahead = {side: _entry(side, later.value, head, following)[0] for side in self.sides}
            self._unpack(block)
            for first, queries, vectors in _tiles(self.count):
                newest = (self.at["positions"] + (first + (queries - 1)) * 4).load(I32).to(I64)
                with ir.when(position <= (newest if self.heads.causal else high)):
                    self._score(first, queries, vectors)
                    for r in ir.loop(0, queries):
                        self._soften(first + r, self.at["scores"] + r * (_KEYS * 4), position, high)
                    self._mix(block, first, queries, vectors)
        self._finish()

    def _begin(self) -> None:
        width = self.shape.key_width
        for query in ir.loop(0, self.count):
            position, row, head = self._locate(query)
            for index, size in ir.chunks(width):
                values = simd.floats(self.operands.at(1, row) + (head * width + index) * 4, size)
                (self.at["queries"] + (query * width + index) * 4).store(values)
            for index in ir.loop(0, self.shape.value_width, self.lanes):
                self._result(query, index).store(simd.zeros())
            # A sink is a score with no value behind it. Without one it is so low that its mass vanishes.
            (self.at["peaks"] + query * 4).store(ir.maximum(_NOTHING, (self.operands.at(3, row) + head * 4).load(F32)))
            (self.at["masses"] + query * (self.lanes * 4)).store(simd.zeros().with_lane(0, ir.constant(1, F32)))
            (self.at["positions"] + query * 4).store(position.to(I32))

    def _unpack(self, block: _Block) -> None:
        """The keys as float32 [width, keys]; for many queries, the values as float32 too."""
        lanes, above, values = self.lanes, 0, self.heads.values
        for side in self.heads.keys:
            for first in ir.loop(*block.vectors, lanes):
                for index, width in ir.chunks(side.width):
                    _prefetch(side, self.ahead[side], first * side.width + index * lanes, width * lanes)
                    rows = [
                        simd.widen(_read(side, block.parts[side], first + k, index, width), 0) for k in range(lanes)
                    ]
                    for d, column in enumerate(simd.transpose(rows)[:width]):
                        (self.at["keys"] + ((index + above + d) * _KEYS + first) * 4).store(column)
            above += side.width
        with ir.when(self.count >= _TILE):
            for key in ir.loop(block.start, block.stop):
                _prefetch(values, self.ahead[values], key * values.width, values.width)
                for index in range(0, values.width, lanes):
                    place = self.at["values"] + (key * self.shape.value_width + index) * 4
                    place.store(self._values(block, key, index, values.width - index))

    def _values(self, block: _Block, key: Value, index: Any, left: int) -> Value:
        side = self.heads.values
        return simd.widen(_read(side, block.parts[side], key, index, min(self.lanes, left)), 0)

    def _score(self, first: Value, queries: int, vectors: int) -> None:
        lanes, width = self.lanes, self.shape.key_width
        for key, size in ir.chunks(_KEYS, min(_KEYS, vectors * lanes)):
            totals = [[Var(simd.zeros()) for _ in range(size // lanes)] for _ in range(queries)]
            keys = self.at["keys"] + key * 4
            left = self.at["queries"] + first * (width * 4)
            _accumulate(
                totals, left, width, (0, width), lambda d, v, keys=keys: simd.floats(keys + (d * _KEYS + v * lanes) * 4)
            )
            for r, own in enumerate(totals):
                for v, total in enumerate(own):
                    (self.at["scores"] + (key + r * _KEYS + v * lanes) * 4).store(total.value)

    def _soften(self, query: Value, scores: Value, block: Value, high: Value) -> None:
        """Turns a query's scores into weights, and rescales what it has gathered if its peak rose."""
        lanes, window = self.lanes, self.heads.window
        own = (self.at["positions"] + query * 4).load(I32) - block.to(I32)
        end = (high - block).to(I32)
        start = own - (window - 1) if window else ir.constant(0, I32)
        stop = own + 1 if self.heads.causal else ir.minimum(own + window, end) if window else end
        places = [scores + index * 4 for index in range(0, _KEYS, lanes)]
        with ir.when((start > 0) | (stop < _KEYS)):
            for number, place in enumerate(places):
                keys = simd.lane_numbers() + number * lanes
                place.store(ir.select((keys >= start) & (keys < stop), simd.floats(place), float("-inf")))
        highest = simd.floats(places[0])
        for place in places[1:]:
            highest = ir.maximum(highest, simd.floats(place))
        peak_at, mass_at = self.at["peaks"] + query * 4, self.at["masses"] + query * (lanes * 4)
        before = peak_at.load(F32)
        peak = ir.maximum(simd.fold(highest, ir.maximum), before)
        with ir.when(peak > before):
            peak_at.store(peak)
            shrink = simd.exp((before - peak).splat(), -60.0)
            mass_at.store(simd.floats(mass_at) * shrink)
            for index in ir.loop(0, self.shape.value_width, lanes):
                self._result(query, index).store(simd.floats(self._result(query, index)) * shrink)
        mass = simd.floats(mass_at)
        for place in places:
            weights = simd.exp(simd.floats(place) - peak, -60.0)  # smaller weights would only make slow denormals
            place.store(weights)
            mass += weights
        mass_at.store(mass)

    def _mix(self, block: _Block, first: Value, queries: int, vectors: int) -> None:
        lanes, side = self.lanes, self.heads.values

        def values(index: Any, size: int, key: Value, v: int) -> Value:
            if queries == _TILE:
                return simd.floats(self.at["values"] + (key * self.shape.value_width + index + v * lanes) * 4)
            if v == 0:
                _prefetch(side, self.ahead[side], key * side.width + index, size)
            return self._values(block, key, index + v * lanes, size - v * lanes)

        for index, size in ir.chunks(side.width, vectors * lanes):
            places = [[self._result(first + r, index + v) for v in range(0, size, lanes)] for r in range(queries)]
            totals = [[Var(simd.floats(place)) for place in own] for own in places]
            _accumulate(totals, self.at["scores"], _KEYS, (block.start, block.stop), partial(values, index, size))
            for own, results in zip(places, totals):
                for place, total in zip(own, results):
                    place.store(total.value)

    def _finish(self) -> None:
        width = self.heads.values.width
        for query in ir.loop(0, self.count):
            _, row, head = self._locate(query)
            share = 1.0 / simd.fold(simd.floats(self.at["masses"] + query * (self.lanes * 4)))
            for index, size in ir.chunks(width):
                values = simd.floats(self._result(query, index), size) * share
                (self.operands.at(0, row) + (head * width + index) * 4).store(values)


def attend(heads: Heads, arguments: Value, step: Value, counters: Value, thread: Value) -> Value:
    """Operands: the results, the scaled queries, the token from `store`, the sinks, scratch, the layer's number."""
    operands, repeats = Operands(arguments, thread), heads.queries // heads.stored
    # With fewer stored heads than threads, the queries that share a head are split up.
    natural = step.word(Step.RUN_COUNT) * heads.stored
    splits = (step.word(Step.THREADS) + natural - 1) // natural

    def pieces(run: Value) -> Value:
        queries = run.word(Run.COUNT) * repeats
        return ir.maximum((queries + (_QUERIES - 1)) // _QUERIES, ir.minimum(splits, queries))

    total = Var(0)
    for run in runs(step):
        total.value += pieces(run) * heads.stored
    for task in (task for tasks in claim(step, counters, thread, total.value, most=4) for task in ir.loop(*tasks)):
        found, rest = Var(step.word(Step.RUNS, PTR)), Var(task)
        for _ in ir.repeat(lambda found=found, rest=rest: rest.value >= pieces(found.value) * heads.stored):  # type: ignore[misc]
            rest.value -= pieces(found.value) * heads.stored
            found.value += len(Run) * 8
        count, queries = pieces(found.value), found.value.word(Run.COUNT) * repeats
        piece = count - 1 - rest.value % count  # late queries have the most keys, so they start first
        first, stop = queries * piece // count, queries * (piece + 1) // count
        _Task(heads, operands, found.value, rest.value // count, first, stop - first).emit()
    return total.value
