"""The tables through which Python and the kernels talk. Every entry is a 64-bit integer or pointer.

A kernel is f(arguments, step, counters, thread). Its arguments are operands of three words each: an address, the
bytes from one row to the next, and the bytes from one thread's copy to the next.
"""

from collections.abc import Iterator
from enum import IntEnum
from typing import Any

from mlxrunner.models.cpu import ir
from mlxrunner.models.cpu.ir import PTR, Value, Var

OPERAND_WORDS = 3


class Step(IntEnum):
    ROWS = 0  # tokens in this pass
    WANTED = 1  # rows whose logits are wanted; they come first
    RUN_COUNT = 2
    RUNS = 3  # -> Run records
    THREADS = 4
    FAULT = 5  # set by a kernel that met an index out of range


class Run(IntEnum):
    """Consecutive tokens of one sequence."""

    COUNT = 0
    POSITION = 1  # of the first token
    ROWS = 2  # -> the row of each token
    LAYERS = 3  # -> for each layer, a pointer to its Span records in order, or to the addresses of its states


class Span(IntEnum):
    """Consecutive positions of one attention layer."""

    STOP = 0  # the position after its last; it starts where the span before it stops
    FIRST = 1  # the position that its arrays start with
    CAPACITY = 2  # positions per head
    PARTS = 3  # the addresses of up to six arrays


SPAN_WORDS = Span.PARTS + 6


class Operands:
    """A kernel's view of its arguments."""

    def __init__(self, arguments: Value, thread: Value) -> None:
        self._arguments, self._thread = arguments, thread

    def number(self, index: int) -> Value:
        return self._arguments.word(index * OPERAND_WORDS)

    def stride(self, index: int) -> Value:
        return self._arguments.word(index * OPERAND_WORDS + 1)

    def at(self, index: int, row: Any = 0) -> Value:
        first = index * OPERAND_WORDS
        address = self._arguments.word(first, PTR) + self._arguments.word(first + 2) * self._thread
        return address + self.stride(index) * row


def runs(step: Value) -> Iterator[Value]:
    for index in ir.loop(0, step.word(Step.RUN_COUNT)):
        yield step.word(Step.RUNS, PTR) + index * (len(Run) * 8)


def layer_table(run: Value, layer: Value) -> Value:
    return run.word(Run.LAYERS, PTR).word(layer, PTR)


def claim(step: Value, counters: Value, total: Value, most: int = 1 << 30) -> Iterator[tuple[Value, Value]]:
    """Ranges of the tasks below `total` for this thread, large at first and small at the end.

    A thread that arrives late finds nothing left, so a kernel must not read its inputs outside this loop, and `total`,
    which the kernel returns, must not depend on them.
    """
    claimed, finished = counters, counters + 64
    first, size, done = Var(0), Var(1), Var(0)

    def take() -> Value:
        left = ir.maximum(total - ir.atomic_load(claimed), 0)
        size.value = ir.minimum(ir.maximum(left // (step.word(Step.THREADS) * 2), 1), most)
        first.value = ir.atomic_add(claimed, size.value)
        return first.value < total

    for _ in ir.repeat(take):
        stop = ir.minimum(first.value + size.value, total)
        yield first.value, stop
        done.value += stop - first.value
    with ir.when(done.value > 0):
        ir.atomic_add(finished, done.value)
