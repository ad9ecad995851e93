"""Exact sums over one group of quantized weights, and the activation codes that they take.

A word of weights has low halves `l` and high halves `h`, which meet activations `a` and `b`. Where a processor's adders
would idle beside its multipliers, half the rows are paired, by Winograd's identity:

    l*a + h*b = (h + a) * (l + b) - a*b - h*l

That is one product in place of two, since a*b is known for a row and h*l is shared by the rows of a tile. Integers
wrap around, so paired and unpaired rows give the same bits.
"""

from collections.abc import Callable, Sequence

from mlxrunner.models.cpu import ir, simd
from mlxrunner.models.cpu.ir import F32, I8, I16, I32, Value, Var
from mlxrunner.models.cpu.rowwise import addresses

SCALE, SUM, _START, _PAIRED_START, _TRAILER = range(0, 20, 4)  # what follows a group's codes
CENTRE = {4: 8, 8: 0}  # taken from each weight, which keeps a group's sums of bytes within 16 bits
_FEWEST_TO_PAIR = 5  # rows; fewer do not repay the shared product


def code_bytes(bits: int, group: int) -> int:
    """An activation has twice a weight's bits."""
    return group * bits // 4


def record_bytes(bits: int, group: int) -> int:
    return code_bytes(bits, group) + _TRAILER


def _lift(bits: int) -> int:
    """Added to `h`, since one side of a product of bytes is unsigned."""
    return 128 if bits == 4 and ir.target().spare_adders else 0


def quantize_activations(bits: int, group: int, count: int, *frame: Value) -> None:
    """A row kernel. Operands: the records, the floats. Codes are ordered as the weights come out of their words."""
    arguments, _, row, thread = frame
    out, source = addresses(arguments, row, thread, 2)
    per_word, reach = 32 // bits, 2 ** (2 * bits - 1) - 1
    order = [word + i for word in range(0, group, per_word) for odd in (0, 1) for i in range(odd, per_word, 2)]
    for index in ir.loop(0, count // group):
        values = simd.floats(source + index * (group * 4), group)
        # A positive code leaves room to add a weight, so the scale's sign gives the larger edge the negative codes.
        low, high = simd.fold(values, ir.minimum), simd.fold(values, ir.maximum)
        scale = ir.maximum(ir.maximum(high, -low) / reach, ir.minimum(high, -low) / (reach - 2**bits + 1))
        scale = ir.select(high > -low, ir.constant(-1, F32), 1) * ir.maximum(1e-32, scale)
        codes = simd.nearest(values * (1 / scale)).to(I32)
        scale += simd.fold(values * 0.0)  # NaN, if any value is not finite
        record = out + index * record_bytes(bits, group)
        record.store(codes.to(I8 if bits == 4 else I16).pick(order))
        sums = simd.fold(codes, keep=8)
        halves = [simd.fold(sums.pick(range(first, first + 4))) for first in (0, 4)]
        trailer = record + code_bytes(bits, group)
        (trailer + SCALE).store(scale)
        (trailer + SUM).store((halves[0] + halves[1]).to(F32) * scale)
        a, b = (codes.pick(range(odd, group, 2)) for odd in (0, 1))
        start = simd.byte_start_word(*(half * -CENTRE[bits] for half in halves)) - simd.fold(b) * _lift(bits)
        (trailer + _START).store(start)
        if ir.target().spare_adders:
            (trailer + _PAIRED_START).store(start - simd.fold(a * b))


def group_sums(
    bits: int, group: int, records: Sequence[Value], vectors: int, words: Callable[[Value], list[Value]]
) -> list[list[Value]]:
    """For each record and vector of outputs, the sum of its codes times the centred weights.

    `words(i)` loads word i of the group for each vector.
    """
    mask, element, dot = (0x0F0F, I8, simd.dot_bytes) if bits == 4 else (0x00FF, I16, simd.dot_shorts)
    paired = (len(records) + 1) // 2 if ir.target().spare_adders and len(records) >= _FEWEST_TO_PAIR else 0
    sums = []
    for r, record in enumerate(records):
        start = (record + code_bytes(bits, group) + (_PAIRED_START if r < paired else _START)).load(I32)
        sums.append([Var(simd.byte_start(start) if bits == 4 else start.splat()) for _ in range(vectors)])
    shared = [Var(simd.zeros(I32)) for _ in range(vectors if paired else 0)]
    for word in ir.loop(0, group * bits // 32):
        packed = [each.view(I16) for each in words(word)]
        lows = [(each & mask).view(element) for each in packed]
        highs = [(each >> bits & mask).view(element) | -_lift(bits) for each in packed]
        for total, low, high in zip(shared, lows, highs):
            total.value = dot(total.value, high, low)
        for r, (record, own) in enumerate(zip(records, sums)):
            a, b = ((record + word * 8 + at).load(I32).splat().view(element) for at in (0, 4))
            for total, low, high in zip(own, lows, highs):
                for left, right in [(high + a, low + b)] if r < paired else [(low, a), (high, b)]:
                    total.value = dot(total.value, left, right)
    for own in sums[:paired]:
        for total, both in zip(own, shared):
            total.value -= both.value
    return [[simd.byte_total(total.value) if bits == 4 else total.value for total in own] for own in sums]
