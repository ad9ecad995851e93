"""Kernels that act on one row: elementwise operations, reductions, indexing and sorting.

They are specialised on shapes and strides, which count 4-byte elements. Booleans are integers, 0 or 1.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mlxrunner.models.cpu import ir, simd
from mlxrunner.models.cpu.abi import Operands, Step
from mlxrunner.models.cpu.ir import F32, I32, I64, Value, Var, constant, select, vector

Shape = tuple[int, ...]


def _truth(condition: Value) -> Value:
    return condition.to(I32, signed=False)


def _keeping_nan(choose: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda a, b: select(a.differs(a), a, choose(a, b))


def _floor_remainder(a: Value, b: Value) -> Value:
    if a.is_float:
        return a - ir.float_intrinsic("floor", a / b) * b
    rest = a - _integer_quotient(a, b) * b
    return select(rest.differs(0) & ((rest ^ b) < 0), rest + b, rest)


def _integer_quotient(a: Value, b: Value) -> Value:
    return a.signed_quotient(select(b.equals(0), 1, b))


def _log_add_exp(a: Value, b: Value) -> Value:
    return ir.maximum(a, b) + simd.per_lane("log1pf")(simd.exp(-simd.absolute(a - b)))


ELEMENTWISE: dict[str, Callable[..., Value]] = {
    "Copy": lambda x: x,
    "ToFloat": lambda x: x.to(F32),
    "ToInteger": lambda x: x.to(I32),
    "ToBoolean": lambda x: _truth(x.differs(0)),
    "Add": operator.add,
    "Subtract": operator.sub,
    "Multiply": operator.mul,
    "Divide": lambda a, b: a / b if a.is_float else _integer_quotient(a, b),
    "Remainder": _floor_remainder,
    "Negative": operator.neg,
    "Square": lambda x: x * x,
    "Abs": simd.absolute,
    "Sign": lambda x: select(x > 0, constant(1, x.type), select(x < 0, -1, x)),
    "Maximum": _keeping_nan(ir.maximum),
    "Minimum": _keeping_nan(ir.minimum),
    "Sqrt": lambda x: ir.float_intrinsic("sqrt", x),
    "Rsqrt": lambda x: 1.0 / ir.float_intrinsic("sqrt", x),
    "Floor": lambda x: ir.float_intrinsic("floor", x) if x.is_float else x,
    "Ceil": lambda x: ir.float_intrinsic("ceil", x) if x.is_float else x,
    "Round": lambda x: simd.nearest(x) if x.is_float else x,
    "Exp": simd.exp,
    "Sigmoid": simd.sigmoid,
    "Tanh": simd.tanh,
    "Erf": simd.erf,
    "LogAddExp": _log_add_exp,
    **{name: simd.per_lane(f"{name.lower()}f") for name in ("Log", "Log2", "Log10", "Log1p", "Expm1", "Sin", "Cos")},
    "Power": simd.per_lane("powf"),
    "Equal": lambda a, b: _truth(a.equals(b)),
    "NotEqual": lambda a, b: _truth(a.differs(b)),
    "Greater": lambda a, b: _truth(a > b),
    "GreaterEqual": lambda a, b: _truth(a >= b),
    "Less": lambda a, b: _truth(a < b),
    "LessEqual": lambda a, b: _truth(a <= b),
    "LogicalAnd": operator.and_,
    "LogicalOr": operator.or_,
    "LogicalNot": lambda x: x ^ 1,
    "Select": lambda condition, yes, no: select(condition.differs(0), yes, no),
}
REDUCTIONS: dict[str, tuple[Callable[[Value, Value], Value], float]] = {
    "Sum": (operator.add, 0),
    "Product": (operator.mul, 1),
    "Minimum": (ELEMENTWISE["Minimum"], math.inf),
    "Maximum": (ELEMENTWISE["Maximum"], -math.inf),
}


def addresses(arguments: Value, row: Value, thread: Value, count: int) -> list[Value]:
    operands = Operands(arguments, thread)
    return [operands.at(i, row.load(I64)) for i in range(count)]


def _nest(shape: Shape, pointers: list[Value], strides: Sequence[Shape]) -> Iterator[list[Value]]:
    """Loops over `shape`, giving each operand's address."""
    if not shape:
        yield pointers
        return
    for index in ir.loop(0, shape[0]):
        moved = [pointer + index * (own[0] * 4) for pointer, own in zip(pointers, strides)]
        yield from _nest(shape[1:], moved, [own[1:] for own in strides])


def _read(pointer: Value, index: Value | int, stride: int, width: int, is_float: bool) -> Value:
    element = F32 if is_float else I32
    pointer += index * (stride * 4)
    return pointer.load(element).splat(width) if stride == 0 else pointer.load(vector(element, width))


def elementwise(
    name: str, shape: Shape, strides: tuple[Shape, ...], are_floats: tuple[bool, ...], *frame: Value
) -> None:
    """Operands: the result, then the inputs."""
    arguments, _, row, thread = frame
    dense = strides[0][-1] == 1 and all(own[-1] in (0, 1) for own in strides)
    for out, *inputs in _nest(shape[:-1], addresses(arguments, row, thread, len(strides)), strides):
        for index, width in ir.chunks(shape[-1], None if dense else 1):
            values = [_read(p, index, own[-1], width, f) for p, own, f in zip(inputs, strides[1:], are_floats)]
            (out + index * (strides[0][-1] * 4)).store(ELEMENTWISE[name](*values))


def reduce(
    name: str, shape: Shape, strides: tuple[Shape, Shape], count: int, stride: int, is_float: bool, *frame: Value
) -> None:
    """Combines `count` inputs, `stride` apart, for each element of `shape`. Operands: the result, the input."""
    arguments, _, row, thread = frame
    combine, identity = REDUCTIONS[name]
    identity = identity if is_float else max(-(2**31), min(2**31 - 1, identity))
    element = F32 if is_float else I32
    pointers = addresses(arguments, row, thread, 2)
    if stride == 1:
        for out, source in _nest(shape, pointers, strides):
            partial = Var(identity, vector(element))
            for index, width in ir.chunks(count):
                partial.value = combine(partial.value, simd.widen(_read(source, index, 1, width, is_float), identity))
            out.store(simd.fold(partial.value, combine))
        return
    dense = strides[0][-1] == strides[1][-1] == 1
    for out, source in _nest(shape[:-1], pointers, strides):
        for index, width in ir.chunks(shape[-1], None if dense else 1):
            total = Var(identity, vector(element, width))
            for each in ir.loop(0, count):
                values = _read(source + each * (stride * 4), index, strides[1][-1], width, is_float)
                total.value = combine(total.value, values)
            (out + index * (strides[0][-1] * 4)).store(total.value)


def checked_index(pointer: Value, limit: Any, step: Value) -> Value:
    """Negative indices count from the end. One out of range fails the step, and reads element 0 meanwhile."""
    index = pointer.load(I32).to(I64)
    index = select(index < 0, index + limit, index)
    valid = (index >= 0) & (index < limit)
    with ir.when(valid ^ 1):
        (step + Step.FAULT * 8).store(constant(1, I64))
    return select(valid, index, 0)


def indexed(scatter: bool, shape: Shape, strides: tuple[Shape, ...], limit: int, stride: int, *frame: Value) -> None:
    """Operands: result, source, indices. An index moves `stride` in the source, or with `scatter` in the result."""
    arguments, step, row, thread = frame
    run = shape[-1] if strides[0][-1] == strides[1][-1] == 1 and strides[2][-1] == 0 else 1
    for out, source, where in _nest(shape[: -1 if run > 1 else None], addresses(arguments, row, thread, 3), strides):
        moved = checked_index(where, limit, step) * (stride * 4)
        out, source = (out + moved, source) if scatter else (out, source + moved)
        for index, width in ir.chunks(run):
            (out + index * 4).store(_read(source, index, 1, width, is_float=False))


def argsort(lists: int, count: int, is_float: bool, *frame: Value) -> None:
    """A stable sort of short contiguous lists, by counting what precedes each element. Operands: result, input."""
    arguments, _, row, thread = frame
    for out, source in _nest((lists,), addresses(arguments, row, thread, 2), [(count,), (count,)]):

        def keys(index: Any, width: int, source: Value = source) -> Value:
            # Floats compare as integers do after this, NaN too, so the result is always a permutation.
            bits = _read(source, index, 1, width, is_float=False)
            return select(bits < 0, constant(-(2**31), bits.type) - bits, bits) if is_float else bits

        for each in ir.loop(0, count):
            own, rank = keys(each, 1).lane(0), Var(simd.zeros(I32))
            for index, width in ir.chunks(count):
                others, earlier = keys(index, width), simd.lane_numbers(width) < (each - index).to(I32)
                rank.value += simd.widen(_truth((others < own) | (others.equals(own) & earlier)), 0)
            (out + simd.fold(rank.value).to(I64) * 4).store(each.to(I32))
