"""Matrix products on packed weights: plain, per-expert and per-head alike.

A matrix is packed in panels of two vectors' worth of outputs. A panel is a sequence of 32-bit words per output, taken
along the inputs, so that one load feeds a whole vector of outputs and no sum ever crosses lanes. A quantized panel
has each group's scales and biases after the group's words. An output is summed in the same order whatever the number
of rows, so a row's result does not depend on its batch.
"""

from collections.abc import Sequence
from typing import NamedTuple

from mlxrunner.models.cpu import bfloat12, integers, ir, simd
from mlxrunner.models.cpu.abi import Operands, Step, claim
from mlxrunner.models.cpu.ir import F32, I32, I64, PTR, Value, Var, vector
from mlxrunner.models.cpu.rowwise import addresses, checked_index

PANEL_VECTORS = 2
ITEM_BYTES = 16  # a pair of pointers: activations and results
_VECTORS = range(PANEL_VECTORS)
_AHEAD = 8192  # bytes by which weights are prefetched


class Format(NamedTuple):
    dtype: str  # of the weights, or of the scales and biases when there are `bits`
    bits: int = 0  # 4 or 8 for affine codes
    group: int = 0  # at most 64

    @property
    def step_inputs(self) -> int:
        """Inputs per repetition of a panel's pattern."""
        return self.group or {"bfloat16": 2, bfloat12.NAME: bfloat12.STEP_INPUTS}.get(self.dtype, 1)

    @property
    def elements(self) -> list[int]:
        """The sizes of what an output has in one repetition. A panel holds each for all its outputs, then the next."""
        if self.dtype == bfloat12.NAME:
            return [4] * bfloat12.STEP_WORDS
        size = simd.ELEMENT_BYTES[self.dtype]
        return [4] * (self.group * self.bits // 32) + [size] * 2 if self.bits else [self.step_inputs * size]

    @property
    def step_bytes(self) -> int:
        return sum(self.elements)

    def activation_bytes(self, inputs: int) -> int:
        return inputs // self.group * integers.record_bytes(self.bits, self.group) if self.bits else inputs * 4


WIDE, NARROW = Format("bfloat16"), Format(bfloat12.NAME)


def _pairs(form: Format, weights: Value, width: int | None = None) -> list[Value]:
    """One step's words of two bfloat16."""
    stride = 4 * ir.target().lanes * PANEL_VECTORS
    words = [(weights + i * stride).load(vector(I32, width)) for i in range(len(form.elements))]
    return bfloat12.decode(words) if form == NARROW else words


def _dense_words(form: Format, weights: Value, width: int | None = None) -> list[Value]:
    """The weights of one step for a vector of outputs, one vector per input."""
    if form not in (NARROW, WIDE):
        return [simd.floats(weights, width, form.dtype)]
    return [half.view(F32) for word in _pairs(form, weights, width) for half in (word << 16, word & -65536)]


def _widen(steps: Value, panel: Value, copy: Value) -> None:
    size = 4 * ir.target().lanes
    for step in ir.loop(0, steps):
        source = panel + step * (bfloat12.STEP_WORDS * PANEL_VECTORS * size)
        _prefetch(source + _AHEAD, bfloat12.STEP_WORDS * PANEL_VECTORS * size)
        for v in _VECTORS:
            for i, word in enumerate(pairs := _pairs(NARROW, source + v * size)):
                (copy + ((step * len(pairs) + i) * PANEL_VECTORS + v) * size).store(word)


def _prefetch(address: Value, nbytes: int) -> None:
    for line in range(0, nbytes, 64):
        ir.prefetch(address + line)


def _dense_tile(form: Format, steps: Value, rows: Sequence[Value], panel: Value, ahead: Value) -> list[list[Var]]:
    size, stride = form.step_bytes * ir.target().lanes, form.elements[0] * ir.target().lanes
    totals = [[Var(simd.zeros()) for _ in _VECTORS] for _ in rows]
    for step in ir.loop(0, steps):
        at = step * (size * PANEL_VECTORS)
        for part in range(form.step_inputs):
            if part % 2 == 0 and part // 2 < len(form.elements):  # spread out, since a burst would be dropped
                _prefetch(ahead + at + part // 2 * stride * PANEL_VECTORS, stride * PANEL_VECTORS)
            weights = [_dense_words(form, panel + v * stride + at)[part] for v in _VECTORS]
            for row, own in zip(rows, totals):
                x = (row + step * (form.step_inputs * 4) + part * 4).load(F32).splat()
                for total, weight in zip(own, weights):
                    total.value = simd.fma(x, weight, total.value)
    return totals


def _quantized_tile(form: Format, steps: Value, rows: Sequence[Value], panel: Value, ahead: Value) -> list[list[Var]]:
    lanes, bits, group = ir.target().lanes, form.bits, form.group
    word_bytes, size = 4 * lanes * PANEL_VECTORS, simd.ELEMENT_BYTES[form.dtype] * lanes
    totals = [[Var(simd.zeros()) for _ in _VECTORS] for _ in rows]
    for step in ir.loop(0, steps):
        start = step * (form.step_bytes * lanes * PANEL_VECTORS)

        def words(index: Value, start: Value = start) -> list[Value]:
            _prefetch(ahead + (at := start + index * word_bytes), word_bytes)
            return [(panel + v * 4 * lanes + at).load(vector(I32)) for v in _VECTORS]

        records = [row + step * integers.record_bytes(bits, group) for row in rows]
        sums = integers.group_sums(bits, group, records, PANEL_VECTORS, words)
        factors = start + group * bits // 32 * word_bytes
        _prefetch(ahead + factors, 2 * size * PANEL_VECTORS)
        for v in _VECTORS:
            scale = simd.floats(panel + v * size + factors, dtype=form.dtype)
            bias = simd.floats(panel + v * size + factors + PANEL_VECTORS * size, dtype=form.dtype)
            bias = simd.fma(scale, integers.CENTRE[bits], bias) if integers.CENTRE[bits] else bias
            for record, own, exact in zip(records, totals, sums):
                trailer = record + integers.code_bytes(bits, group)
                shifted = simd.fma(bias, (trailer + integers.SUM).load(F32), own[v].value)
                own[v].value = simd.fma(exact[v].to(F32), scale * (trailer + integers.SCALE).load(F32), shifted)
    return totals


class _Panel:
    def __init__(self, form: Format, steps: Value, weights: Value, number: Value, column: Value) -> None:
        """`column` is the byte at which its outputs start in a result."""
        self.form, self.steps, self.column = form, steps, column
        self.nbytes = steps * (form.step_bytes * ir.target().lanes * PANEL_VECTORS)
        self.start = weights + number * self.nbytes
        self.outliers = bfloat12.Outliers(weights, number) if form == NARROW else None

    def multiply(self, items: Value, count: Value, scratch: Value) -> None:
        if self.form != NARROW:
            return self._tiles(self.form, self.steps, self.start, items, count)
        few = count <= _tile_rows(self.form) * (2 if ir.target().registers == 32 else 1)
        with ir.when(few):
            self._tiles(NARROW, self.steps, self.start, items, count)
        with ir.when(few.equals(0)):  # decoding once is cheaper than in every tile, and gives the same sums
            _widen(self.steps, self.start, scratch)
            self._tiles(WIDE, self.steps * (NARROW.step_inputs // WIDE.step_inputs), scratch, items, count)

    def _tiles(self, form: Format, steps: Value, panel: Value, items: Value, count: Value) -> None:
        lanes, most, tile = ir.target().lanes, _tile_rows(form), _quantized_tile if form.bits else _dense_tile
        tiles = (count + (most - 1)) // most
        for index in ir.loop(0, tiles):
            # Tiles differ by one row at most. The first waits for memory; the others fetch the next panel.
            first, stop = count * index // tiles, count * (index + 1) // tiles
            ahead = self.start + ir.select(index.equals(0), _AHEAD, self.nbytes)
            for height in range(1, most + 1):
                with ir.when((stop - first).equals(height)):
                    own = [items + (first + r) * ITEM_BYTES for r in range(height)]
                    rows = [item.word(0, PTR) for item in own]
                    places = [item.word(1, PTR) + self.column for item in own]
                    for place in places:
                        _prefetch(place, lanes * 4 * PANEL_VECTORS)
                    totals = tile(form, steps, rows, panel, ahead)
                    if self.outliers:
                        self.outliers.mend(rows, totals)
                    for place, results in zip(places, totals):
                        for v, total in enumerate(results):
                            (place + v * (lanes * 4)).store(total.value)


def _tile_rows(form: Format) -> int:
    roomy = ir.target().registers == 32
    return (8 if roomy else 5) if form.bits else (12 if roomy else 6)


def _widened_bytes_per_input(lanes: int) -> int:
    """Every product has room for a widened panel, since packing settles on NARROW after the memory is planned."""
    return WIDE.step_bytes // WIDE.step_inputs * lanes * PANEL_VECTORS


def scratch_bytes(matrices: int, inputs: int, lanes: int) -> int:
    """Without the items."""
    return inputs * _widened_bytes_per_input(lanes) + (2 * matrices + 2) * 8


def product(form: Format, arguments: Value, step: Value, counters: Value, thread: Value) -> Value:
    """Each row has `slots` results; result s is matrix `choices[s]` times the row's input number s // sharing.

    Operands: results, inputs, choices, weights, scratch; then the numbers below.
    """
    operands = Operands(arguments, thread)
    inputs, panels, matrices, slots, sharing, input_bytes, tail = (operands.number(5 + i) for i in range(7))
    rows = ir.select(tail > 0, step.word(Step.WANTED), step.word(Step.ROWS))
    columns = ir.target().lanes * PANEL_VECTORS
    steps = inputs // form.step_inputs
    # Scratch: a widened panel, where each matrix's items end, the matrices in use, and the items sorted by matrix.
    ends = operands.at(4) + inputs * _widened_bytes_per_input(ir.target().lanes)
    used = ends + (matrices + 1) * 8
    items = used + (matrices + 1) * 8
    used_count = Var(-1)

    def sort_items() -> None:
        for matrix in ir.loop(0, matrices + 1):
            (ends + matrix * 8).store(ir.constant(0, I64))
        for placing in (False, True):
            for row in ir.loop(0, rows):
                for slot in ir.loop(0, slots):
                    entry = ends + checked_index(operands.at(2, row) + slot * 4, matrices, step) * 8 + 8
                    if placing:
                        item = items + entry.load(I64) * ITEM_BYTES
                        item.store(operands.at(1, row) + slot // sharing * input_bytes)
                        (item + 8).store(operands.at(0, row) + slot * panels * (columns * 4))
                    entry.store(entry.load(I64) + 1)
            if not placing:  # counts become starts; placing then turns starts into ends
                used_count.value, start = 0, Var(0)
                for matrix in ir.loop(0, matrices):
                    count = ends.word(matrix + 1)
                    (ends + matrix * 8 + 8).store(start.value)
                    (used + used_count.value * 8).store(matrix)
                    start.value += count
                    used_count.value += (count > 0).to(I64, signed=False)

    total = ir.minimum(matrices, rows * slots) * panels
    for first, stop in claim(step, counters, thread, total):
        with ir.when(used_count.value < 0):
            sort_items()
        for task in ir.loop(first, ir.minimum(stop, used_count.value * panels)):
            matrix, panel = used.word(task // panels), task % panels
            start = ends.word(matrix)
            own = _Panel(form, steps, operands.at(3), matrix * panels + panel, panel * (columns * 4))
            own.multiply(items + start * ITEM_BYTES, ends.word(matrix + 1) - start, operands.at(4))
    return total


def lookup(form: Format, outputs: int, inputs: int, *frame: Value) -> None:
    """A row kernel: one row of a packed matrix, as an embedding. Operands: the result, the index, the weights."""
    arguments, step, row, thread = frame
    out, where, weights = addresses(arguments, row, thread, 3)
    columns, size = ir.target().lanes * PANEL_VECTORS, form.elements[-1]
    index, steps = checked_index(where, outputs, step), inputs // form.step_inputs
    outliers = bfloat12.Outliers(weights, index // columns) if form == NARROW else None
    for each in ir.loop(0, steps):
        start, column = weights + (index // columns * steps + each) * (form.step_bytes * columns), index % columns
        result = out + each * (form.step_inputs * 4)
        if not form.bits:
            for i, weight in enumerate(_dense_words(form, start + column * size, 1)):
                (result + i * 4).store(weight * outliers.scale if outliers else weight)
            continue
        per_word, words = 32 // form.bits, form.group * form.bits // 32
        factors = start + words * 4 * columns + column * size
        scale, bias = (simd.floats(factors + i * columns * size, 1, form.dtype).lane(0) for i in (0, 1))
        for word in ir.loop(0, words):
            packed = (start + (word * columns + column) * 4).load(I32).splat(per_word)
            codes = (packed >> simd.lane_numbers(per_word) * form.bits) & (2**form.bits - 1)
            (result + word * (per_word * 4)).store(simd.fma(codes.to(F32), scale, bias))
    for output, position, weight, _ in outliers or ():
        with ir.when(output.to(I64).equals(index)):
            (out + position * 4).store(weight)
