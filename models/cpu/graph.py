"""One token's computation as operations on strided views. Replay gives every row its own copy of each storage."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mlxrunner.models.cpu import rowwise
from mlxrunner.models.cpu.jit import Kernel
from mlxrunner.models.cpu.rowwise import Shape
from mlxrunner.models.cpu.weights import Matrix


class Unsupported(Exception):
    """The model does something that the kernels cannot replay."""


@dataclass(eq=False)
class Storage:
    size: int  # 4-byte elements
    data: Any = None  # a constant's values, which all rows share


@dataclass(frozen=True)
class Tensor:
    storage: Storage
    shape: Shape
    strides: Shape
    is_float: bool = True
    offset: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_dense(self) -> bool:
        return all(n == 1 or a == b for n, a, b in zip(self.shape, self.strides, dense_strides(self.shape)))

    def view(self, shape: Shape, strides: Shape, moved: int = 0) -> "Tensor":
        return Tensor(self.storage, shape, strides, self.is_float, self.offset + moved)

    def narrow(self, axis: int, start: int, count: int, step: int = 1) -> "Tensor":
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = count, strides[axis] * step
        return self.view(tuple(shape), tuple(strides), start * self.strides[axis])

    def permute(self, axes: list[int]) -> "Tensor":
        return self.view(tuple(self.shape[a] for a in axes), tuple(self.strides[a] for a in axes))

    def broadcast(self, shape: Shape) -> "Tensor":
        own = tuple(0 if n == 1 else stride for n, stride in zip(self.shape, self.strides))
        return self.view(shape, (0,) * (len(shape) - len(own)) + own)

    def values(self) -> Any:
        """A constant's values."""
        strides = [stride * 4 for stride in self.strides]
        return np.lib.stride_tricks.as_strided(self.storage.data[self.offset :], self.shape, strides)


@dataclass(frozen=True)
class Scratch:
    nbytes: int  # per thread
    row_bytes: int = 0  # more for each row of the program


class Tail:
    """An operand that is 1 when only the rows whose logits are wanted need the operation."""


@dataclass(eq=False)
class Op:
    kernel: Kernel  # a Matrix in it stands for its format, which is known once it is packed
    operands: list[Tensor | Matrix | Scratch | Tail | int]  # the first is written; other tensors are read
    wide: bool = False  # sees all rows at once and shares out its own work
    stateful: bool = False  # touches a cache, so every row needs it

    @property
    def result(self) -> Storage:
        assert isinstance(self.operands[0], Tensor)
        return self.operands[0].storage

    @property
    def reads(self) -> list[Storage]:
        return [operand.storage for operand in self.operands[1:] if isinstance(operand, Tensor)]


def dense_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def new_tensor(shape: Shape, is_float: bool = True) -> Tensor:
    return Tensor(Storage(math.prod(shape)), shape, dense_strides(shape), is_float)


def constant(values: Any) -> Tensor:
    values = np.asarray(values)
    is_float = values.dtype.kind == "f"
    data = values.astype(np.float32 if is_float else np.int32).reshape(-1)
    return Tensor(Storage(data.size, data), values.shape, dense_strides(values.shape), is_float)


def merged(shape: Shape, strides: list[Shape]) -> tuple[Shape, tuple[Shape, ...]]:
    """The same traversal in as few axes as possible, and at least one."""
    axes: list[tuple[int, Shape]] = []
    for count, own in zip(shape, zip(*strides)):
        if count == 1:
            continue
        if axes and all(outer == inner * count for outer, inner in zip(axes[-1][1], own)):
            count *= axes.pop()[0]
        axes.append((count, own))
    counts, columns = zip(*axes or [(1, (1,) * len(strides))])
    return counts, tuple(zip(*columns))


@dataclass
class Graph:
    ops: list[Op] = field(default_factory=list)
    _known: dict[Any, Tensor] = field(default_factory=dict)

    def once(self, kernel: Kernel, shape: Shape, is_float: bool, *inputs: Any) -> Tensor:
        """A row operation's result, shared with any identical one: each layer asks for the same rotary angles."""
        key = (kernel, shape, *inputs)
        if key not in self._known:
            self._known[key] = new_tensor(shape, is_float)
            if math.prod(shape):
                self.ops.append(Op(kernel, [self._known[key], *inputs]))
        return self._known[key]

    def constant_once(self, values: Any) -> Tensor:
        return self._known.setdefault((values.dtype, values.tobytes()), constant(values))

    def apply(self, name: str, *inputs: Tensor, is_float: bool | None = None) -> Tensor:
        shape = inputs[0].shape
        if any(tensor.shape != shape for tensor in inputs):
            shape = tuple(np.broadcast_shapes(*(tensor.shape for tensor in inputs)))
            inputs = tuple(tensor.broadcast(shape) for tensor in inputs)
        kernel = _elementwise(name, shape, dense_strides(shape), inputs)
        return self.once(kernel, shape, inputs[-1].is_float if is_float is None else is_float, *inputs)

    def write(self, into: Tensor, name: str, *inputs: Tensor) -> None:
        if into.size:
            self.ops.append(Op(_elementwise(name, into.shape, into.strides, inputs), [into, *inputs]))

    def copy(self, tensor: Tensor) -> Tensor:
        """A copy that may be written to."""
        result = new_tensor(tensor.shape, tensor.is_float)
        self.write(result, "Copy", tensor)
        return result

    def dense(self, tensor: Tensor) -> Tensor:
        if tensor.is_dense:
            return tensor
        return constant(tensor.values()) if tensor.storage.data is not None else self.apply("Copy", tensor)

    def reshape(self, tensor: Tensor, shape: Shape) -> Tensor:
        if [n for n in shape if n != 1] == [n for n in tensor.shape if n != 1]:
            strides = (stride for n, stride in zip(tensor.shape, tensor.strides) if n != 1)
            return tensor.view(shape, tuple(0 if n == 1 else next(strides) for n in shape))
        return self.dense(tensor).view(shape, dense_strides(shape))

    def reduce(self, name: str, tensor: Tensor, axis: int) -> Tensor:
        shape = tensor.narrow(axis, 0, 1).shape
        counts, strides = merged(shape, [dense_strides(shape), tensor.strides])
        kernel = (rowwise.reduce, name, counts, strides, tensor.shape[axis], tensor.strides[axis], tensor.is_float)
        return self.once(kernel, shape, tensor.is_float, tensor)

    def concatenate(self, tensors: list[Tensor], axis: int) -> Tensor:
        result = new_tensor(tensors[0].narrow(axis, 0, sum(t.shape[axis] for t in tensors)).shape, tensors[0].is_float)
        start = 0
        for tensor in tensors:
            self.write(result.narrow(axis, start, tensor.shape[axis]), "Copy", tensor)
            start += tensor.shape[axis]
        return result

    def take(self, source: Tensor, indices: Tensor, axis: int) -> Tensor:
        """NumPy's take_along_axis."""
        result = new_tensor(indices.shape, source.is_float)
        self.ops.append(Op(_indexed(False, result, source, indices, axis), [result, source, indices]))
        return result

    def put(self, target: Tensor, indices: Tensor, values: Tensor, axis: int) -> Tensor:
        result = self.copy(target)
        self.ops.append(Op(_indexed(True, result, values, indices, axis), [result, values, indices]))
        return result

    def argsort(self, tensor: Tensor, axis: int) -> Tensor:
        axes = list(range(len(tensor.shape)))
        axes[axis], axes[-1] = axes[-1], axes[axis]
        lists = self.dense(tensor.permute(axes))
        kernel = (rowwise.argsort, math.prod(lists.shape[:-1]), lists.shape[-1], tensor.is_float)
        return self.once(kernel, lists.shape, False, lists).permute(axes)


def _elementwise(name: str, shape: Shape, strides: Shape, inputs: tuple[Tensor, ...]) -> Kernel:
    counts, all_strides = merged(shape, [strides, *(tensor.strides for tensor in inputs)])
    return (rowwise.elementwise, name, counts, all_strides, tuple(tensor.is_float for tensor in inputs))


def _indexed(scatter: bool, result: Tensor, source: Tensor, indices: Tensor, axis: int) -> Kernel:
    moving = result if scatter else source
    pinned = replace(moving, strides=moving.narrow(axis, 0, 1, 0).strides)
    operands = (pinned, source, indices) if scatter else (result, pinned, indices)
    counts, strides = merged(indices.shape, [tensor.strides for tensor in operands])
    return (rowwise.indexed, scatter, counts, strides, moving.shape[axis], moving.strides[axis])
