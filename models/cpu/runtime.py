"""Runs a program of kernels on a pool of threads, with no Python between the kernels.

Every thread walks the whole program and takes tasks as they come, so one that wakes late or is descheduled between
tasks holds nobody up. Helpers sleep between programs.
"""

import ctypes
import platform
import threading
import weakref
from collections.abc import Callable
from enum import IntEnum
from typing import Any

import numpy as np

from mlxrunner.cache.pages import address, allocate
from mlxrunner.models.cpu import ir
from mlxrunner.models.cpu.abi import Step, claim
from mlxrunner.models.cpu.ir import I32, PTR, Value, Var
from mlxrunner.models.cpu.jit import Compiler

_COUNTER_WORDS = 16  # tasks claimed and tasks finished, a cache line each
_libc = ctypes.CDLL(None)


class Call(IntEnum):
    KERNEL = 0
    ARGUMENTS = 1
    TAIL = 2  # in a row stage: whether only the wanted rows need it
    STAGE_START = 3  # on a stage's last call, the index of its first; otherwise -1


class _Control(IntEnum):
    CALLS = 0
    COUNT = 1
    STEP = 2
    COUNTERS = 3
    STOPPING = 4
    OPEN = 8  # whether helpers may join the program
    HELPING = 16
    SEMAPHORE = 24


def _spin_while(condition: Any) -> None:
    spins = Var(0)
    for _ in ir.repeat(condition):
        spins.value += 1
        if platform.machine() == "x86_64":
            ir.call("llvm.x86.sse2.pause", None)
        with ir.when(spins.value > 2000):  # the thread that we wait for may need this core
            ir.call("sched_yield", I32)


def _walk(control: Value, thread: Value) -> None:
    calls, step, counters = (control.word(i, PTR) for i in (_Control.CALLS, _Control.STEP, _Control.COUNTERS))
    expected = Var(0)
    for index in ir.loop(0, control.word(_Control.COUNT)):
        call, own = calls + index * (len(Call) * 8), counters + index * (_COUNTER_WORDS * 8)
        expected.value += ir.call_pointer(call.word(Call.KERNEL), call.word(Call.ARGUMENTS, PTR), step, own, thread)
        with ir.when(call.word(Call.STAGE_START) >= 0):

            def unfinished(first: Value = call.word(Call.STAGE_START), last: Value = index) -> Value:  # noqa: B008
                finished = Var(0)
                for each in ir.loop(first, last + 1):
                    finished.value += ir.atomic_load(counters + each * (_COUNTER_WORDS * 8) + 64)
                return finished.value < expected.value

            _spin_while(unfinished)
            expected.value = 0


def _lead(control: Value, _step: Value, _counters: Value, helpers: Value) -> None:
    ir.atomic_add(control + _Control.OPEN * 8, 1)
    for _ in ir.loop(0, helpers):
        ir.call("sem_post", I32, control + _Control.SEMAPHORE * 8)
    _walk(control, ir.constant(0, ir.I64))
    ir.atomic_add(control + _Control.OPEN * 8, -1)
    _spin_while(lambda: ir.atomic_load(control + _Control.HELPING * 8) > 0)


def _help(control: Value, _step: Value, _counters: Value, thread: Value) -> None:
    for _ in ir.repeat(lambda: ir.atomic_load(control + _Control.STOPPING * 8).equals(0)):
        ir.call("sem_wait", I32, control + _Control.SEMAPHORE * 8)
        ir.atomic_add(control + _Control.HELPING * 8, 1)
        with ir.when(ir.atomic_load(control + _Control.OPEN * 8) > 0):
            _walk(control, thread)
        ir.atomic_add(control + _Control.HELPING * 8, -1)


def row_stage(arguments: Value, step: Value, counters: Value, thread: Value) -> Value:
    """Takes each row through a list of row kernels, f(arguments, step, &row, thread), while it is in cache."""
    calls, count, all_tail = arguments.word(0, PTR), arguments.word(1), arguments.word(2)
    wanted, slot = step.word(Step.WANTED), ir.stack(8)
    total = ir.select(all_tail > 0, wanted, step.word(Step.ROWS))
    for first, stop in claim(step, counters, thread, total):
        for row in ir.loop(first, stop):
            slot.store(row)
            for index in ir.loop(0, count):
                call = calls + index * (len(Call) * 8)
                with ir.when((row < wanted) | call.word(Call.TAIL).equals(0)):
                    ir.call_pointer(call.word(Call.KERNEL), call.word(Call.ARGUMENTS, PTR), step, slot, thread)
    return total


class Pool:
    def __init__(self, compiler: Compiler, threads: int) -> None:
        self.threads = threads
        self._control = control = allocate(4096).view(np.int64)
        self._lead = compiler.function((_lead,))
        _libc.sem_init(ctypes.c_void_p(address(control[_Control.SEMAPHORE :])), 0, 0)
        helper = compiler.function((_help,))
        for index in range(1, threads):
            # The closure keeps the control block mapped for as long as the thread reads it.
            threading.Thread(target=lambda i=index: helper(address(control), 0, 0, i), daemon=True).start()
        weakref.finalize(self, _dismiss, control, threads)

    def launcher(self, calls: Any, step: Any) -> Callable[[], None]:
        """A function that runs the program. The caller keeps `calls` and `step` alive."""
        counters = allocate(len(calls) * _COUNTER_WORDS * 8)
        program, control = (address(calls), len(calls), address(step), address(counters)), address(self._control)

        def launch() -> None:
            counters.fill(0)
            self._control[: _Control.STOPPING] = program
            self._lead(control, 0, 0, self.threads - 1)

        return launch


def _dismiss(control: Any, threads: int) -> None:
    control[_Control.STOPPING] = 1
    for _ in range(threads):
        _libc.sem_post(ctypes.c_void_p(address(control[_Control.SEMAPHORE :])))
