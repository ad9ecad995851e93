"""Vector operations that kernels are written over. Only this file knows instruction sets."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from mlxrunner.models.cpu import ir
from mlxrunner.models.cpu.ir import F16, F32, I8, I16, I32, Value, constant, maximum, minimum, select, vector

ELEMENT_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}


def fma(a: Any, b: Any, c: Any) -> Value:
    return ir.float_intrinsic("fma" if ir.target().dot != "portable" else "fmuladd", a, b, c)


def floats(address: Value, width: int | None = None, dtype: str = "float32") -> Value:
    """A vector of float32 from memory that holds `dtype`."""
    if dtype == "bfloat16":
        return (address.load(vector(I16, width)).to(I32, signed=False) << 16).view(F32)
    return address.load(vector(F16 if dtype == "float16" else F32, width)).to(F32)


def narrowed(values: Value, dtype: str) -> Value:
    """Float32 rounded to the nearest `dtype`, ready to be stored."""
    if dtype == "bfloat16":
        bits = values.view(I32)
        return select(values.differs(values), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(I16)
    return maximum(-65504.0, minimum(65504.0, values)).to(F16) if dtype == "float16" else values


def store_floats(address: Value, values: Value, dtype: str) -> None:
    address.store(narrowed(values, dtype))


def zeros(element: ir.Type = F32) -> Value:
    return constant(0, vector(element))


def lane_numbers(width: int | None = None) -> Value:
    return constant(list(range(width or ir.target().lanes)), vector(I32, width))


def widen(values: Value, fill: float) -> Value:
    """Pads a narrow vector to the full width."""
    width, lanes = values.width or 0, ir.target().lanes
    return values if width == lanes else values.pick([min(i, width) for i in range(lanes)], constant(fill, values.type))


def fold(values: Value, combine: Callable[[Value, Value], Value] = operator.add, keep: int = 1) -> Value:
    """Combines halves until `keep` lanes are left; one lane is returned as a scalar."""
    while (width := values.width or 0) > keep:
        values = combine(values.pick(range(width // 2)), values.pick(range(width // 2, width)))
    return values.lane(0) if keep == 1 else values


def nearest(values: Value) -> Value:
    """Rounds to the nearest integer, as a float."""
    return ir.float_intrinsic("nearbyint", values)


def absolute(values: Value) -> Value:
    return ir.float_intrinsic("fabs", values) if values.is_float else maximum(values, -values)


def exp(x: Value, floor: float = -87.0) -> Value:
    """Zero below `floor`. Exact at 0, and within 2e-7 relative elsewhere."""
    bounded = maximum(floor, minimum(88.3, x))
    power = nearest(bounded * math.log2(math.e))
    rest = fma(power, 2.12194440e-4, fma(power, -0.693359375, bounded))
    series = constant(1 / 720, x.type)
    for n in range(5, -1, -1):
        series = fma(series, rest, 1 / math.factorial(n))
    return select(x < floor, 0.0, series * ((power.to(I32) + 127) << 23).view(F32))


def sigmoid(x: Value) -> Value:
    return 1.0 / (1.0 + exp(minimum(80.0, -x)))


def tanh(x: Value) -> Value:
    square = x * x
    near_zero = x * fma(square, fma(square, fma(square, -17 / 315, 2 / 15), -1 / 3), 1.0)
    return select(square < 0.02, near_zero, 1.0 - 2.0 / (exp(minimum(80.0, x * 2.0)) + 1.0))


def erf(x: Value) -> Value:
    """Abramowitz and Stegun 7.1.26: within 1.5e-7."""
    t = 1.0 / fma(absolute(x), 0.3275911, 1.0)
    series = constant(1.061405429, x.type)
    for coefficient in (-1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = fma(series, t, coefficient)
    return ir.float_intrinsic("copysign", 1.0 - series * t * exp(-(x * x)), x)


def per_lane(name: str) -> Callable[..., Value]:
    """A C library function, for what is never hot."""

    def apply(*args: Value) -> Value:
        result = args[0]
        for lane in range(args[0].width or 0):
            result = result.with_lane(lane, ir.call(name, F32, *(arg.lane(lane) for arg in args)))
        return result

    return apply


def transpose(rows: Sequence[Value]) -> list[Value]:
    """A square of full vectors: single elements move inside 128-bit groups first, then whole groups move."""
    lanes = len(rows)
    inner = [[g + lane + side for side in (0, lanes) for lane in (0, 2)] for g in range(0, lanes, 4)]
    within = [lane for group in inner for lane in group]
    across = [lane for group in range(0, 2 * lanes, 8) for lane in range(group, group + 4)]

    def unzip(vectors: Sequence[Value], even: list[int], step: int) -> list[Value]:
        pairs = list(zip(vectors[::2], vectors[1::2]))
        return [a.pick([lane + shift for lane in even], b) for shift in (0, step) for a, b in pairs]

    quads = [unzip(unzip(rows[first : first + 4], within, 1), within, 1) for first in range(0, lanes, 4)]
    columns = [[quad[c] for quad in quads] for c in range(4)]
    for _ in range((lanes // 4).bit_length() - 1):
        columns = [unzip(column, across, 4) for column in columns]
    return [columns[c % 4][c // 4] for c in range(lanes)]


def _pair_sums(products: Value) -> Value:
    width = products.width or 0
    return products.pick(range(0, width, 2)) + products.pick(range(1, width, 2))


def dot_shorts(total: Value, a: Value, b: Value) -> Value:
    """Adds to each 32-bit lane the two products of its signed 16-bit halves."""
    lanes, kind = ir.target().lanes, ir.target().dot
    a, b = a.view(I16), b.view(I16)
    if kind == "vnni":
        return ir.call(f"llvm.x86.avx512.vpdpwssd.{lanes * 32}", total.type, total, a, b)
    if kind == "madd":
        name = "llvm.x86.avx512.pmaddw.d.512" if lanes == 16 else "llvm.x86.avx2.pmadd.wd"
        return total + ir.call(name, total.type, a, b)
    return total + _pair_sums(a.to(I32) * b.to(I32))


def dot_bytes(total: Value, unsigned: Value, signed: Value) -> Value:
    """Adds to each 32-bit lane the four products of its bytes; `byte_total` reads the result.

    Without VNNI the lane holds two 16-bit sums that wrap around, so only their final values need to fit.
    """
    lanes, kind = ir.target().lanes, ir.target().dot
    unsigned, signed = unsigned.view(I8), signed.view(I8)
    if kind == "vnni":
        return ir.call(f"llvm.x86.avx512.vpdpbusd.{lanes * 32}", total.type, total, unsigned, signed)
    if kind == "madd":
        name = "llvm.x86.avx512.pmaddubs.w.512" if lanes == 16 else "llvm.x86.avx2.pmadd.ub.sw"
        return total + ir.call(name, total.type, unsigned, signed)
    return total + _pair_sums(unsigned.to(I16, signed=False) * signed.to(I16))


def byte_start(word: Value) -> Value:
    """The accumulator for `dot_bytes`, starting from a word made by `byte_start_word`."""
    return word.splat() if ir.target().dot == "vnni" else word.splat().view(I16)


def byte_start_word(first_pair: Value, second_pair: Value) -> Value:
    """Encodes what to add to the products of a lane's first two bytes and of its last two."""
    return first_pair + second_pair if ir.target().dot == "vnni" else (first_pair & 0xFFFF) | (second_pair << 16)


def byte_total(total: Value) -> Value:
    return total if ir.target().dot == "vnni" else dot_shorts(zeros(I32), total, constant(1, total.type))
