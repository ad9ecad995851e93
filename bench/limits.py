"""What this processor can do at best: read bandwidth and multiply rates, on the threads that the runner uses."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from mlxrunner.cache.pages import address, allocate
from mlxrunner.models.cpu import ir, simd
from mlxrunner.models.cpu.jit import compiler
from mlxrunner.models.cpu.target import chosen_target

BYTES_PER_THREAD = 512 << 20
ROUNDS = 20_000_000
CHAINS = 12
MULTIPLIES_PER_LANE = {"float": 1, "4-bit": 4, "8-bit": 2}


def _read(streams, memory, _step, _counters, nbytes):
    total, part = ir.Var(simd.zeros(ir.I32)), nbytes // streams
    for offset in ir.loop(0, part, 64):
        for stream in range(streams):
            ir.prefetch(memory + part * stream + offset + 2048)
            total.value ^= (memory + part * stream + offset).load(total.value.type)
    return simd.fold(total.value).to(ir.I64)


def _multiply(kind, memory, _step, _counters, rounds):
    words = simd.floats(memory) if kind == "float" else memory.load(ir.vector(ir.I32))
    start = simd.byte_start(memory.load(ir.I32)) if kind == "4-bit" else words
    totals = [ir.Var(start + chain) for chain in range(CHAINS)]
    for _ in ir.loop(0, rounds):
        for total in totals:
            old = total.value
            dot = simd.dot_bytes if kind == "4-bit" else simd.dot_shorts
            total.value = simd.fma(old, words, old) if kind == "float" else dot(old, old, words)
    for chain, total in enumerate(totals):
        (memory + 64 + chain * 64).store(total.value)


def _seconds(kernel, buffers, count):
    function = compiler(chosen_target()).function(kernel)
    times = []
    with ThreadPoolExecutor(len(buffers)) as pool:
        for _ in range(3):
            start = time.perf_counter()
            list(pool.map(lambda buffer: function(address(buffer), 0, 0, count), buffers))
            times.append(time.perf_counter() - start)
    return statistics.median(times)


@cache
def _buffer(thread):
    buffer = allocate(BYTES_PER_THREAD)
    buffer[4096:] = 1
    return buffer


def measure(threads):
    """Bytes read per second, and multiply-adds per second for each kind of weight."""
    buffers = list(map(_buffer, range(threads)))
    seconds = min(_seconds((_read, streams), buffers, BYTES_PER_THREAD) for streams in (1, 2, 4))
    limits = {"bandwidth": threads * BYTES_PER_THREAD / seconds}
    for kind, each in MULTIPLIES_PER_LANE.items():
        work = threads * ROUNDS * CHAINS * chosen_target().lanes * each
        limits[kind] = work / _seconds((_multiply, kind), buffers, ROUNDS)
    return limits
