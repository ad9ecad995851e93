"""Compiles functions of one token, and runs them over many tokens of many sequences."""

import itertools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlxrunner.cache.layout import Layer
from mlxrunner.cache.pages import address, allocate
from mlxrunner.models.architectures import Module
from mlxrunner.models.cpu.abi import Run, Step
from mlxrunner.models.cpu.jit import compiler
from mlxrunner.models.cpu.lower import Lowering
from mlxrunner.models.cpu.plan import Program
from mlxrunner.models.cpu.runtime import Pool
from mlxrunner.models.cpu.tables import Tables
from mlxrunner.models.cpu.target import chosen_target
from mlxrunner.models.cpu.trace import trace_token
from mlxrunner.models.cpu.weights import Matrix
from mlxrunner.models.step import TokenFunction, Tokens

_REUSED_BYTES = 256 << 20  # reading weights into buffers that MLX keeps is five times as fast as into new ones


def usable_cores() -> int:
    """The cores that this process may use: its affinity, capped by a container's quota."""
    cores = len(os.sched_getaffinity(0))
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, min(cores, int(quota) // int(period)))
    except (OSError, ValueError):
        return cores


class Machine:
    """One model's threads and packed weights."""

    def __init__(self, threads: int | None) -> None:
        self.compiler = compiler(chosen_target())
        self.pool = Pool(self.compiler, threads or usable_cores())
        self.tables = Tables()
        self.nbytes = 0
        self.description = f"CPU kernels, {self.pool.threads} threads of {self.compiler.target.lanes * 32}-bit vectors"
        self._matrices: dict[int, Matrix] = {}
        self._memory: list[Any] = []

    def compile(self, model: Module, layers: tuple[Layer, ...], functions: Sequence[TokenFunction]) -> "list[Replay]":
        """Packs the weights that the functions use, emptying their modules unless it raises Unsupported."""
        lowered = []
        for forward, widths, *_ in functions:
            inputs = [mx.array([0]), *(mx.zeros((1, 1, width)) if width else mx.array([[0]]) for width in widths)]
            trace = trace_token(model, layers, forward, inputs)
            lowered.append(Lowering(trace, layers, self.compiler.target.lanes, self._matrices))
        self._pack()
        experts = any(matrix.count > 1 for matrix in self._matrices.values())
        sizes = [max(each.most_tokens, each.most_with_experts * experts) for each in functions]
        replays = [Replay(self, each, rows) for each, rows in zip(lowered, sizes)]
        self.nbytes += sum(replay.nbytes for replay in replays)
        return replays

    def _pack(self) -> None:
        waiting = [matrix for matrix in self._matrices.values() if not matrix.address]
        self._memory.append(free := allocate(sum(matrix.nbytes for matrix in waiting)))
        cache_limit = mx.set_cache_limit(_REUSED_BYTES)
        with ThreadPoolExecutor(self.pool.threads) as workers:
            running: list[Callable[[], None]] = []
            for matrix in waiting:  # the next matrix is read while this one is packed
                running.append(matrix.pack(free, workers, self.compiler))
                free = free[matrix.nbytes :]
                if len(running) > 1:
                    running.pop(0)()
            for finish in running:
                finish()
        self.nbytes += sum(matrix.nbytes + matrix.outliers.nbytes for matrix in waiting)
        mx.set_cache_limit(cache_limit)
        mx.clear_cache()


class Replay:
    def __init__(self, machine: Machine, lowered: Lowering, rows: int) -> None:
        self._machine, self.rows = machine, rows
        self._program = program = Program(
            lowered.graph.ops,
            lowered.inputs,
            lowered.results,
            machine.compiler,
            self.rows,
            machine.pool.threads,
        )
        self.nbytes = program.nbytes
        self._inputs = [program.rows_of(t) if t.is_float else program.rows_of(t)[:, 0] for t in lowered.inputs]
        self._results = list(map(program.rows_of, lowered.results))
        self._step = np.zeros(len(Step), np.int64)
        self._order, self._runs = np.zeros(self.rows, np.int64), np.zeros(self.rows * len(Run), np.int64)
        self._order_at, self._runs_at = address(self._order), address(self._runs)
        self._step[[Step.ROWS, Step.WANTED, Step.THREADS]] = 1
        machine.pool.launcher(program.setup, self._step)()
        self._launch = machine.pool.launcher(program.calls, self._step)

    def __call__(self, runs: Sequence[Tokens]) -> list[Any]:
        """At most `rows` tokens in all. Returns each result as [wanted tokens, elements], valid until the next call."""
        assert sum(run.size for run in runs) <= self.rows
        assert all(run.position + run.size <= run.cache.capacity for run in runs)
        wanted = sum(len(run.wanted) for run in runs)
        records: list[int] = []
        taken, early, late = 0, itertools.count(), itertools.count(wanted)
        for run in runs:  # the wanted tokens of all runs take the first rows
            own = dict(zip(run.wanted, early))
            rows = [own[token] if token in own else next(late) for token in range(run.size)]
            self._order[taken : taken + run.size] = rows
            for memory, values in zip(self._inputs, (range(run.position, run.position + run.size), *run.inputs)):
                if values is not None:
                    memory[rows if run.size > 1 else rows[0]] = values if run.size > 1 else values[0]
            records += run.size, run.position, self._order_at + 8 * taken, self._machine.tables.layers(run.cache)
            taken += run.size
        self._runs[: len(records)] = records
        self._step[:] = taken, wanted, len(runs), self._runs_at, self._machine.pool.threads, 0
        self._launch()
        if self._step[Step.FAULT]:
            raise IndexError("a token id or position is outside the model's tables")
        return [result[:wanted] for result in self._results]
