"""Turns a trace into kernel calls. Floats of every width become float32, and integers int32."""

import math
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlxrunner.cache.layout import AttentionLayer, Layer
from mlxrunner.cache.storage import dtype_name
from mlxrunner.models.architectures import Module
from mlxrunner.models.cpu import attention, integers, product, recurrent, rowwise
from mlxrunner.models.cpu.graph import Graph, Op, Scratch, Tail, Tensor, Unsupported, constant, new_tensor
from mlxrunner.models.cpu.rowwise import Shape
from mlxrunner.models.cpu.trace import FIRST_TAG, Trace
from mlxrunner.models.cpu.weights import Matrix
from mlxrunner.models.tokenwise import Reach

_RESHAPES = {"Reshape", "Flatten", "Unflatten", "Squeeze", "ExpandDims"}
_IDENTITIES = {"Full", "Copy", "StopGradient", "Contiguous"}
_REDUCTIONS = ["Minimum", "Maximum", "Sum", "Product", "Minimum", "Maximum"]  # MLX's And and Or come first
_LARGEST_CONSTANT = 1 << 26  # elements; a larger one is a weight that the model uses in some way of its own


class _State(NamedTuple):
    """A recurrent state. It has no tensor: only the kernels in recurrent.py can read it."""

    layer: int
    slot: int
    updated: bool = False


class Lowering:
    def __init__(self, trace: Trace, layers: tuple[Layer, ...], lanes: int, matrices: dict[int, Matrix]) -> None:
        """`matrices` is by the id of the module, and is shared between the programs of one model."""
        self.graph, self._trace, self._layers = Graph(), trace, layers
        self._lanes, self._matrices = lanes, matrices
        self._slides: dict[_State, Tensor] = {}
        values: dict[str, Any] = {name: _from_mlx(array) for name, array in trace.listed("constants")}
        declared = trace.listed("inputs")
        own = len(declared) - len(trace.states)
        self.inputs = [new_tensor(tuple(shape), _is_float(dtype)) for _, shape, dtype in declared[:own]]
        values.update(zip((name for name, *_ in declared), [*self.inputs, *(_State(*s) for s in trace.states)]))
        for node in trace.records:
            if node["type"] == "primitive":
                results = self._node(node, [values[name] for name, *_ in node["inputs"]])
                values.update(
                    zip((name for name, *_ in node["outputs"]), results if isinstance(results, list) else [results])
                )
        outputs = [values[name] for name, *_ in trace.listed("outputs")]
        self.results = [self.graph.dense(tensor) for tensor in outputs[: trace.result_count]]
        for place, new in zip(trace.states, outputs[trace.result_count :]):
            self._check_state(_State(*place), new)

    def _check_state(self, state: _State, new: Any) -> None:
        """The kernels update states themselves; the model must have meant the same."""
        if window := self._slides.get(state):
            same = isinstance(new, Tensor) and new.storage is window.storage and new.is_dense
            if same and new.offset == window.offset and new.size == window.size:
                return
        elif new in (state, state._replace(updated=True)):
            return
        raise Unsupported("a recurrence that has no kernel")

    def _node(self, node: dict[str, Any], inputs: list[Any]) -> Any:
        name, arguments = node["name"], node["arguments"]
        _, shape, dtype = node["outputs"][0]
        shape, graph = tuple(shape), self.graph
        if name == "Depends":
            return self._placeholder(shape, *inputs)
        if name == "Concatenate" and isinstance(inputs[0], _State) and len(inputs) == 2:
            return self._slide(shape, arguments[0], *inputs)
        if name in ("AsType", "Copy") and isinstance(inputs[0], _State) and _is_float(dtype):
            return inputs[0]
        if any(isinstance(value, _State) for value in inputs):
            raise Unsupported("a recurrence that has no kernel")
        if dtype.size > 4:
            raise Unsupported(f"{dtype_name(dtype)} arithmetic")
        if name in _RESHAPES:
            return graph.reshape(inputs[0], shape)
        if name in _IDENTITIES:
            return inputs[0]
        if name == "Sqrt" and arguments[0]:
            name = "Rsqrt"
        elif name == "Log":
            name = ("Log2", "Log10", "Log")[arguments[0]]
        if name in rowwise.ELEMENTWISE and (name != "Power" or _is_float(dtype)):
            return graph.apply(name, *inputs, is_float=_is_float(dtype))
        if method := getattr(self, f"_on_{name}", None):
            return method(shape, dtype, arguments, *inputs)
        raise Unsupported(f"MLX's {name} operation")

    # MLX primitives. `arguments` are the unnamed settings that export reports.

    def _on_Broadcast(self, shape: Shape, dtype: mx.Dtype, arguments: Any, x: Tensor) -> Tensor:
        return x.broadcast(shape)

    def _on_Transpose(self, shape: Shape, dtype: mx.Dtype, arguments: Any, x: Tensor) -> Tensor:
        return x.permute(arguments[0])

    def _on_AsType(self, shape: Shape, dtype: mx.Dtype, arguments: Any, x: Tensor) -> Tensor:
        if dtype == mx.bool_:
            return self.graph.apply("ToBoolean", x, is_float=False)
        if x.is_float == _is_float(dtype):
            return x
        return self.graph.apply("ToInteger" if x.is_float else "ToFloat", x, is_float=not x.is_float)

    def _on_Arange(self, shape: Shape, dtype: mx.Dtype, arguments: Any) -> Tensor:
        values = arguments[0] + np.arange(shape[0]) * arguments[2]
        return self.graph.constant_once(values.astype(np.float32 if _is_float(dtype) else np.int32))

    def _on_Slice(self, shape: Shape, dtype: mx.Dtype, arguments: Any, x: Tensor) -> Tensor:
        for axis, (count, start, step) in enumerate(zip(shape, arguments[0], arguments[2])):
            x = x.narrow(axis, start, count, step)
        return x

    def _on_Split(self, shape: Shape, dtype: mx.Dtype, arguments: Any, x: Tensor) -> list[Tensor]:
        cuts, axis = arguments
        return [x.narrow(axis, start, stop - start) for start, stop in zip((0, *cuts), (*cuts, x.shape[axis]))]

    def _on_Concatenate(self, shape: Shape, dtype: mx.Dtype, arguments: Any, *parts: Tensor) -> Tensor:
        return self.graph.concatenate(list(parts), arguments[0])

    def _on_SliceUpdate(self, shape: Shape, dtype: mx.Dtype, arguments: Any, x: Tensor, update: Tensor) -> Tensor:
        result = self.graph.copy(x)
        old, new = (self._on_Slice(update.shape, dtype, arguments[1:], tensor) for tensor in (x, result))
        name = ("Maximum", "Minimum", "Add", "Multiply", "Copy")[arguments[0]]
        self.graph.write(new, name, *([update] if name == "Copy" else [old, update]))
        return result

    def _on_Reduce(self, shape: Shape, dtype: mx.Dtype, arguments: Any, x: Tensor) -> Tensor:
        if arguments[0] < 2:
            x = self.graph.apply("ToBoolean", x, is_float=False)
        for axis in arguments[1]:
            x = self.graph.reduce(_REDUCTIONS[arguments[0]], x, axis)
        return x

    def _on_Softmax(self, shape: Shape, dtype: mx.Dtype, arguments: Any, x: Tensor) -> Tensor:
        graph = self.graph
        weights = graph.apply("Exp", graph.apply("Subtract", x, graph.reduce("Maximum", x, -1)))
        return graph.apply("Divide", weights, graph.reduce("Sum", weights, -1))

    def _on_ArgSort(self, shape: Shape, dtype: mx.Dtype, arguments: Any, x: Tensor) -> Tensor:
        return self.graph.argsort(x, arguments[-1])

    def _on_Sort(self, shape: Shape, dtype: mx.Dtype, arguments: Any, x: Tensor) -> Tensor:
        return self.graph.take(x, self.graph.argsort(x, arguments[-1]), arguments[-1])

    _on_ArgPartition, _on_Partition = _on_ArgSort, _on_Sort

    def _on_ArgReduce(self, shape: Shape, dtype: mx.Dtype, arguments: Any, x: Tensor) -> Tensor:
        largest, axis = arguments
        return self.graph.argsort(self.graph.apply("Negative", x) if largest else x, axis).narrow(axis, 0, 1)

    def _on_GatherAxis(self, shape: Shape, dtype: mx.Dtype, arguments: Any, x: Tensor, indices: Tensor) -> Tensor:
        return self.graph.take(x, indices, arguments[0])

    def _on_ScatterAxis(self, shape: Shape, dtype: mx.Dtype, arguments: Any, *inputs: Tensor) -> Tensor:
        if arguments[0] != 1:
            raise Unsupported("a scatter that adds")
        return self.graph.put(inputs[0], inputs[1], inputs[2], arguments[1])

    def _on_Gather(self, shape: Shape, dtype: mx.Dtype, arguments: Any, x: Tensor, *all_indices: Tensor) -> Tensor:
        if len(all_indices) != 1:
            raise Unsupported("a gather along several axes")
        indices, (axis,), rank = all_indices[0], arguments[0], len(x.shape)
        spread = indices.view(shape, indices.strides + (0,) * rank)
        source = x.view(indices.shape + x.shape, (0,) * len(indices.shape) + x.strides)
        return self.graph.take(source, spread, axis - rank)

    def _on_Convolution(self, shape: Shape, dtype: mx.Dtype, arguments: Any, x: Tensor, weight: Tensor) -> Tensor:
        """Only depthwise over a window that yields one position: x is [1, taps, channels]."""
        channels, taps, inputs = weight.shape if len(weight.shape) == 3 else (0, 0, 0)
        if inputs != 1 or x.shape != (1, taps, channels) or shape != (1, 1, channels) or arguments[-1]:
            raise Unsupported("a convolution that is not depthwise")
        return self.graph.reduce("Sum", self.graph.apply("Multiply", x, self.graph.dense(weight.permute([2, 1, 0]))), 1)

    def _on_Matmul(self, shape: Shape, dtype: mx.Dtype, arguments: Any, left: Tensor, right: Tensor) -> Tensor:
        if right.storage.data is not None and math.prod(right.shape[:-2]) == 1:
            module = {"weight": mx.array(right.values().reshape(right.shape[-2:]).T)}
            return self._for_product(shape, module, left, constant(np.zeros(shape[:-1], np.int32)))
        rows = left.view((*left.shape, 1), (*left.strides, 0))
        columns = right.view((*right.shape[:-2], 1, *right.shape[-2:]), (*right.strides[:-2], 0, *right.strides[-2:]))
        return self.graph.reshape(self.graph.reduce("Sum", self.graph.apply("Multiply", rows, columns), -2), shape)

    # Placeholders from trace.py, and the sliding state of a short convolution.

    def _placeholder(self, shape: Shape, tag: Tensor, *inputs: Any) -> Any:
        index = -1 if tag.storage.data is None else int(tag.storage.data[0]) - FIRST_TAG
        if not 0 <= index < len(self._trace.placeholders):
            raise Unsupported("MLX's Depends operation")
        kind, details = self._trace.placeholders[index]
        return getattr(self, f"_for_{kind}")(shape, *details, *inputs)

    def _matrix(self, module: Module) -> Matrix:
        if id(module) not in self._matrices:
            self._matrices[id(module)] = Matrix(module, self._lanes)
        return self._matrices[id(module)]

    def _for_product(self, shape: Shape, module: Module, x: Tensor, choices: Tensor) -> Tensor:
        matrix, slots, x = self._matrix(module), choices.size, self.graph.dense(x)
        form, vectors = matrix.form, x.size // matrix.inputs
        if vectors not in (1, slots) or x.shape[-1] != matrix.inputs:
            raise Unsupported("a product whose inputs are broadcast in part")
        input_bytes = form.activation_bytes(matrix.inputs)
        if form.bits:
            kernel = (integers.quantize_activations, form.bits, form.group, x.size)
            x = self.graph.once(kernel, (vectors * input_bytes // 4,), False, x)
        result = new_tensor((*shape[:-1], matrix.padded_outputs))
        scratch = Scratch(product.scratch_bytes(matrix.count, matrix.inputs, self._lanes), slots * product.ITEM_BYTES)
        numbers = (matrix.inputs, matrix.panels, matrix.count, slots, slots // vectors, input_bytes)
        operands = [result, x, self.graph.dense(choices), matrix, scratch, *numbers, Tail()]
        self.graph.ops.append(Op((product.product, matrix), operands, wide=True))
        return result.narrow(-1, 0, matrix.outputs)

    def _for_lookup(self, shape: Shape, module: Module, ids: Tensor) -> Tensor:
        if ids.size != 1:
            raise Unsupported("several embeddings per token")
        matrix = self._matrix(module)
        return self.graph.once((product.lookup, matrix, matrix.outputs, matrix.inputs), shape, True, ids, matrix)

    def _sides(self, index: int) -> tuple[int, tuple[attention.Side, ...]]:
        layer = self._layers[index]
        assert isinstance(layer, AttentionLayer)
        if layer.sides[0].heads != layer.sides[1].heads:
            raise Unsupported("keys and values with different numbers of heads")
        parts = (0, len(layer.side_parts(0)))
        sides = [
            attention.Side(s.width, dtype_name(s.dtype), layer.group(i) or 0, parts[i])
            for i, s in enumerate(layer.sides)
        ]
        return layer.sides[0].heads, tuple(sides)

    def _stateful(self, kernel: Any, shape: Shape, *operands: Any) -> Tensor:
        result = new_tensor(shape)
        dense = [self.graph.dense(operand) if isinstance(operand, Tensor) else operand for operand in operands]
        self.graph.ops.append(Op(kernel, [result, *dense], wide=True, stateful=True))
        return result

    def _for_store(self, shape: Shape, layer: int, keys: Tensor, values: Tensor) -> Tensor:
        return self._stateful((attention.store, *self._sides(layer)), shape, keys, values, layer)

    def _for_attend(
        self, shape: Shape, layer: int, keys: list[int], values: int, reach: Reach, *inputs: Tensor
    ) -> Tensor:
        stored, sides = self._sides(layer)
        heads = attention.Heads(
            shape[1], stored, tuple(sides[i] for i in keys), sides[values], reach.window or 0, reach.causal
        )
        scratch = Scratch(attention.scratch_bytes(heads, self._lanes))
        return self._stateful((attention.attend, heads), shape, *inputs, scratch, layer)

    def _for_earlier(self, shape: Shape, distance: int, x: Tensor) -> Tensor:
        return self._stateful((recurrent.earlier, distance, x.size), shape, x)

    def _slide(self, shape: Shape, axis: int, state: _State, x: Tensor) -> Tensor:
        if (
            state in self._slides
            or state.updated
            or x.shape[axis] != 1
            or math.prod(shape[:axis]) != 1
            or not x.is_float
        ):
            raise Unsupported("a recurrence that has no kernel")
        depth = shape[axis] - 1
        result = self._stateful((recurrent.slide, depth, x.size), shape, x, state.layer, state.slot)
        self._slides[state] = result.narrow(axis, 1, depth)
        return result

    def _for_linear_attention(self, shape: Shape, delta: bool, state: Any, *inputs: Tensor) -> Tensor:
        if not isinstance(state, _State) or state.updated:
            raise Unsupported("a recurrence that has no kernel")
        (key_heads, key_width), (heads, value_width) = inputs[1].shape[-2:], shape[-2:]
        kernel = (recurrent.linear_attention, key_heads, heads, key_width, value_width, inputs[3].size > heads, delta)
        return self._stateful(kernel, shape, *inputs, state.layer, state.slot)

    def _for_updated_state(self, shape: Shape, state: _State, result: Tensor) -> _State:
        return state._replace(updated=True)


def _is_float(dtype: mx.Dtype) -> bool:
    return bool(mx.issubdtype(dtype, mx.floating))


def _from_mlx(array: Any) -> Tensor:
    if array.size > _LARGEST_CONSTANT:
        raise Unsupported("a large weight outside a linear, expert or embedding layer")
    if array.dtype == mx.bfloat16:  # widened by NumPy, which saves a wait for MLX on each of hundreds of constants
        bits = np.frombuffer(memoryview(array).tobytes(), np.uint16).reshape(array.shape)
        return constant((bits.astype(np.uint32) << 16).view(np.float32))
    return constant(np.asarray(array))
