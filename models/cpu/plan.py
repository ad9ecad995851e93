"""Orders a graph's operations into stages, gives them memory, and writes the tables that runtime.py walks.

Stages alternate: row operations, which one thread takes a row through, then wide operations, which see all rows.
"""

from collections import defaultdict
from typing import Any

import numpy as np

from mlxrunner.cache.pages import address, allocate
from mlxrunner.models.cpu.graph import Op, Scratch, Storage, Tail, Tensor
from mlxrunner.models.cpu.jit import Compiler
from mlxrunner.models.cpu.runtime import row_stage
from mlxrunner.models.cpu.weights import Matrix

Place = tuple[int, int, int]  # an operand: address, bytes between rows, bytes between threads


def _row_bytes(storage: Storage) -> int:
    """An odd number of cache lines, so that the same element of several rows falls in different cache sets."""
    return (-(-storage.size * 4 // 64) | 1) * 64


def _needed(ops: list[Op], storages: set[Storage], *, stateful: bool) -> set[Op]:
    needed, storages = set(), set(storages)
    for op in reversed(ops):
        if op.result in storages or (stateful and op.stateful):
            needed.add(op)
            storages.update(op.reads)
    return needed


class Program:
    def __init__(
        self,
        ops: list[Op],
        inputs: list[Tensor],
        results: list[Tensor],
        compiler: Compiler,
        rows: int,
        threads: int,
    ) -> None:
        """`results` are computed for the wanted rows. `setup` must run once, on one row, before `calls` do."""
        self._compiler, self._rows, self._threads = compiler, rows, threads
        self._held: list[Any] = []
        self._places: dict[Storage, Place] = {}
        self._memory: dict[Storage, Any] = {}
        self.nbytes = 0
        self._body = _needed(ops, set(), stateful=True)
        live = _needed(ops, {tensor.storage for tensor in results}, stateful=True)
        ops = [op for op in ops if op in live]
        needs = [o.nbytes + rows * o.row_bytes for op in ops for o in op.operands if isinstance(o, Scratch)]
        scratch = -(-max(needs, default=0) // 4096) * 4096
        self._scratch = (address(self._allocate(scratch * threads)), 0, scratch)

        varying = {tensor.storage for tensor in inputs}
        for _ in range(2):  # twice, since an early write to a storage may be constant and a later one not
            for op in ops:
                if op.wide or not varying.isdisjoint(op.reads):
                    varying.add(op.result)
        fixed = [op for op in ops if op.result not in varying]
        for op in fixed:
            op.result.data = np.zeros(op.result.size, np.float32) if op.result.data is None else op.result.data
        stages = _stages([op for op in ops if op.result in varying])
        self._place(stages, {tensor.storage for tensor in (*inputs, *results)})
        self.setup, self.calls = self._link([fixed]), self._link(stages)

    def _allocate(self, nbytes: int) -> Any:
        self._held.append(allocate(nbytes))
        return self._held[-1]

    def rows_of(self, tensor: Tensor) -> Any:
        """An input or result as [rows, elements]."""
        memory = self._memory[tensor.storage].view(np.float32 if tensor.is_float else np.int32)
        return memory.reshape(self._rows, -1)[:, tensor.offset : tensor.offset + tensor.size]

    def _place(self, stages: list[list[Op]], exposed: set[Storage]) -> None:
        """What lives within one row stage is per thread; the rest is per row, and reused after its last stage."""
        for storage in exposed:
            self._memory[storage] = self._allocate(_row_bytes(storage) * self._rows)
            self._places[storage] = (address(self._memory[storage]), _row_bytes(storage), 0)
        first: dict[Storage, int] = {}
        last: dict[Storage, int] = {}
        for index, stage in enumerate(stages):
            for op in stage:
                for storage in (op.result, *op.reads):
                    if storage.data is None and storage not in exposed:
                        first.setdefault(storage, index)
                        last[storage] = index
        free: dict[tuple[int, bool], list[Place]] = defaultdict(list)
        for index, stage in enumerate(stages):
            last_use = {storage: op for op in stage for storage in (op.result, *op.reads) if last.get(storage) == index}
            local = {storage for storage in last_use if first[storage] == index and not stage[0].wide}
            for op in stage:
                if op.result not in self._places:
                    size, own = _row_bytes(op.result), op.result in local
                    self._places[op.result] = free[size, own].pop() if free[size, own] else self._new_place(size, own)
                for storage in {op.result, *op.reads} & local:
                    if last_use[storage] is op:
                        free[_row_bytes(storage), True].append(self._places[storage])
            for storage in last_use.keys() - local:
                free[_row_bytes(storage), False].append(self._places[storage])

    def _new_place(self, size: int, per_thread: bool) -> Place:
        nbytes = size * (self._threads if per_thread else self._rows)
        self.nbytes += nbytes
        start = address(self._allocate(nbytes))
        return (start, 0, size) if per_thread else (start, size, 0)

    def _operand(self, op: Op, operand: Any) -> Place:
        if isinstance(operand, Tensor):
            storage = operand.storage
            if storage not in self._places:
                self._held.append(storage.data)
                self._places[storage] = (address(storage.data), 0, 0)
            start, row, thread = self._places[storage]
            return start + operand.offset * 4, row, thread
        if isinstance(operand, Scratch):
            return self._scratch
        number = operand.address if isinstance(operand, Matrix) else operand
        return (op not in self._body if isinstance(operand, Tail) else number), 0, 0

    def _table(self, entries: list[Any]) -> Any:
        self._held.append(np.array(entries, np.int64))
        return self._held[-1]

    def _link(self, stages: list[list[Op]]) -> Any:
        calls: list[list[int]] = []
        for stage in filter(None, stages):
            operands = self._table([self._operand(op, operand) for op in stage for operand in op.operands])
            own, start = [], address(operands)
            for op in stage:
                kernel = tuple(part.form if isinstance(part, Matrix) else part for part in op.kernel)
                own.append([self._compiler.address(kernel), start, op not in self._body, -1])
                start += len(op.operands) * operands.strides[0]
            if not stage[0].wide:
                arguments = self._table([address(self._table(own)), len(own), self._body.isdisjoint(stage)])
                own = [[self._compiler.address((row_stage,)), address(arguments), 0, -1]]
            own[-1][-1] = len(calls)
            calls += own
        return self._table(calls)


def _stages(ops: list[Op]) -> list[list[Op]]:
    """Each operation as early as it can run, which brings a layer's query, key and value products together."""
    ready: dict[Storage, int] = {}  # the stage of the last write
    stages: dict[int, list[Op]] = defaultdict(list)
    for op in ops:
        after = max(ready.get(storage, 0) for storage in (op.result, *op.reads))
        stage = after + 1 + after % 2 if op.wide else after + after % 2
        ready[op.result] = stage
        stages[stage].append(op)
    return [stages[index] for index in sorted(stages)]
