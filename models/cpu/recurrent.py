"""Kernels that carry a state from token to token of a sequence, updating it in place."""

from collections.abc import Iterator

from mlxrunner.models.cpu import ir, simd
from mlxrunner.models.cpu.abi import Operands, Run, Step, claim, layer_table
from mlxrunner.models.cpu.ir import F32, PTR, Value, Var

_CHANNELS = 512  # per task


def _tasks(step: Value, counters: Value, thread: Value, per_run: int) -> Iterator[tuple[Value, Value]]:
    for first, stop in claim(step, counters, thread, step.word(Step.RUN_COUNT) * per_run):
        for task in ir.loop(first, stop):
            yield step.word(Step.RUNS, PTR) + task // per_run * (len(Run) * 8), task % per_run


def _rows(run: Value) -> Iterator[Value]:
    for token in ir.loop(0, run.word(Run.COUNT)):
        yield run.word(Run.ROWS, PTR).word(token)


def slide(depth: int, channels: int, arguments: Value, step: Value, counters: Value, thread: Value) -> Value:
    """Gives each row the `depth` inputs before it and then its own, as a short convolution needs them.

    Operands: the results [depth + 1, channels], the inputs, the layer, the slot of its state [depth, channels].
    """
    operands = Operands(arguments, thread)
    size = next(size for size in range(min(_CHANNELS, channels), 0, -1) if channels % size == 0)
    for run, part in _tasks(step, counters, thread, channels // size):
        state = layer_table(run, operands.number(2)).word(operands.number(3), PTR)
        for row in _rows(run):
            out, source = operands.at(0, row), operands.at(1, row)
            for index, width in ir.chunks(size):
                at = (part * size + index) * 4
                window = [simd.floats(state + at + d * channels * 4, width) for d in range(depth)]
                window.append(simd.floats(source + at, width))
                for d, values in enumerate(window):
                    (out + at + d * channels * 4).store(values)
                    if d:
                        (state + at + (d - 1) * channels * 4).store(values)
    return step.word(Step.RUN_COUNT) * (channels // size)


def earlier(distance: int, count: int, arguments: Value, step: Value, counters: Value, thread: Value) -> Value:
    """Gives each row the input of the token `distance` before it in its run, or zeros. Operands: results, inputs."""
    operands = Operands(arguments, thread)
    for run, _ in _tasks(step, counters, thread, 1):
        rows = run.word(Run.ROWS, PTR)
        for token in ir.loop(0, run.word(Run.COUNT)):
            out, source = operands.at(0, rows.word(token)), operands.at(1, rows.word(ir.maximum(token - distance, 0)))
            for index, width in ir.chunks(count):
                (out + index * 4).store(ir.select(token >= distance, simd.floats(source + index * 4, width), 0.0))
    return step.word(Step.RUN_COUNT)


def linear_attention(
    key_heads: int, heads: int, key_width: int, value_width: int, wide_decay: bool, delta: bool, *frame: Value
) -> Value:
    """state = decay * state + strength * (value - state @ key) key^T, and the result is state @ query.

    Without `delta` the subtraction is left out, which is Mamba-2's recurrence. The state is [heads, value, key].
    Operands: results, queries, keys, values, decays (per head, or per key element), strengths, layer, slot.
    """
    arguments, step, counters, thread = frame
    operands = Operands(arguments, thread)
    for run, head in _tasks(step, counters, thread, heads):
        states = layer_table(run, operands.number(6)).word(operands.number(7), PTR)
        shared = head // (heads // key_heads) * (key_width * 4)
        for row in _rows(run):
            query, key = operands.at(1, row) + shared, operands.at(2, row) + shared
            decays = operands.at(4, row) + head * (key_width * 4 if wide_decay else 4)
            strength = (operands.at(5, row) + head * 4).load(F32)
            for line in ir.loop(head * value_width, (head + 1) * value_width):
                state = states + line * (key_width * 4)
                recalled, result = Var(simd.zeros()), Var(simd.zeros())
                for index, width in ir.chunks(key_width):
                    decay = simd.floats(decays + index * 4, width) if wide_decay else decays.load(F32)
                    decayed = simd.floats(state + index * 4, width) * decay
                    (state + index * 4).store(decayed)
                    recalled.value += simd.widen(decayed * simd.floats(key + index * 4, width), 0)
                value = (operands.at(3, row) + line * 4).load(F32)
                change = (value - simd.fold(recalled.value) if delta else value) * strength
                for index, width in ir.chunks(key_width):
                    updated = simd.fma(
                        simd.floats(key + index * 4, width), change, simd.floats(state + index * 4, width)
                    )
                    (state + index * 4).store(updated)
                    result.value += simd.widen(updated * simd.floats(query + index * 4, width), 0)
                (operands.at(0, row) + line * 4).store(simd.fold(result.value))
    return step.word(Step.RUN_COUNT) * heads
