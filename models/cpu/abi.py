"""The tables through which Python and the kernels talk. Every entry is a 64-bit integer or pointer.

A kernel is f(arguments, step, counters, thread). Its arguments are operands of three words each: an address, the
bytes from one row to the next, and the bytes from one thread's copy to the next.
"""

from collections.abc import Iterator
from enum import IntEnum

from mlxrunner.models.cpu import ir
from mlxrunner.models.cpu.ir import PTR, Value, Var

OPERAND_WORDS = 3
_MOST_SHARES = 8  # their counters fill one cache line; the count of finished tasks starts the next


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

    def at(self, index: int, row: Value | int = 0) -> Value:
        first = index * OPERAND_WORDS
        address = self._arguments.word(first, PTR) + self._arguments.word(first + 2) * self._thread
        return address + self.stride(index) * row


def runs(step: Value) -> Iterator[Value]:
    for index in ir.loop(0, step.word(Step.RUN_COUNT)):
        yield step.word(Step.RUNS, PTR) + index * (len(Run) * 8)


def layer_table(run: Value, layer: Value) -> Value:
    return run.word(Run.LAYERS, PTR).word(layer, PTR)


def claim(
    step: Value, counters: Value, thread: Value, total: Value, most: int = 1 << 30
) -> Iterator[tuple[Value, Value]]:
    """Ranges of the tasks below `total` for this thread: its own share in order, which memory streams best, then what
    is left of the others'.

    A thread that arrives late finds nothing left, so a kernel must not read its inputs outside this loop, and `total`,
    which the kernel returns, must not depend on them.
    """
    threads, done = step.word(Step.THREADS), Var(0)
    shares = ir.minimum(threads, _MOST_SHARES)
    for turn in ir.loop(0, shares):
        share = (thread + turn) % shares
        claimed, start, end = counters + share * 8, total * share // shares, total * (share + 1) // shares
        left = Var(end - start - ir.atomic_load(claimed))
        for _ in ir.repeat(lambda left=left: left.value > 0):  # type: ignore[misc]
            size = ir.minimum(ir.maximum(left.value * shares // (shares + threads * 2), 1), most)
            first = ir.minimum(start + ir.atomic_add(claimed, size), end)
            stop = ir.minimum(first + size, end)
            with ir.when(first < stop):
                yield first, stop
            done.value += stop - first
            left.value = end - stop
    with ir.when(done.value > 0):
        ir.atomic_add(counters + _MOST_SHARES * 8, done.value)
