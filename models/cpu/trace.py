"""Records what a model does to one token, through MLX's graph export.

The heavy operations are replaced, while tracing, by placeholders that survive export as single nodes.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlxrunner.cache.layout import Layer, RecurrentLayer
from mlxrunner.models.architectures import Module, mlx_lm
from mlxrunner.models.cpu.graph import Unsupported
from mlxrunner.models.layers import recurrent_view
from mlxrunner.models.tokenwise import Attention, TokenwiseLayer, attention_sent_to, replaced

FIRST_TAG = 1 << 22  # a placeholder's value is this plus its index
_switch, _mla = mlx_lm("models.switch_layers"), mlx_lm("models.mla")
_LINEAR = (nn.Linear, nn.QuantizedLinear)
_EMBEDDING = (nn.Embedding, nn.QuantizedEmbedding)
_EXPERTS = (_switch.SwitchLinear, _switch.QuantizedSwitchLinear)
_PER_HEAD = (_mla.MultiLinear, _mla.QuantizedMultiLinear)


class Placeholder(NamedTuple):
    kind: str  # names a method of Lowering
    details: tuple[Any, ...]


@dataclass
class Trace:
    """Inputs are the caller's and then the recurrent states; outputs the caller's, the new states and the stores."""

    states: list[tuple[int, int]]  # layer and slot
    placeholders: list[Placeholder] = field(default_factory=list)
    records: list[dict[str, Any]] = field(default_factory=list)
    result_count: int = 0

    def listed(self, kind: str) -> Any:
        return next(record[kind] for record in self.records if record["type"] == kind)


class _Recorder:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self.stores: dict[int, mx.array] = {}

    def _placeholder(self, kind: str, details: tuple[Any, ...], shape: Sequence[int], *inputs: mx.array) -> mx.array:
        tag = mx.array(float(FIRST_TAG + len(self._trace.placeholders)))
        self._trace.placeholders.append(Placeholder(kind, details))
        result: mx.array = mx.depends(mx.broadcast_to(tag, shape), list(inputs))
        return result

    def store(self, layer: int, keys: mx.array, values: mx.array) -> None:
        self.stores[layer] = self._placeholder("store", (layer,), (1,), keys, values)

    def attend(self, call: Attention) -> mx.array:
        queries, sides = call.queries * call.scale, [call.keys.side]
        if call.extra:
            queries, sides = mx.concatenate([queries, call.extra.queries], axis=-1), [*sides, call.extra.keys.side]
        layer, heads = call.keys.layer, queries.shape[1]
        sinks = mx.full((heads,), -mx.inf) if call.sinks is None else call.sinks
        details = (layer, sides, call.values.side, call.reach)
        shape = (1, heads, 1, call.values.width)
        return self._placeholder("attend", details, shape, queries, self.stores[layer], sinks)

    def earlier(self, x: mx.array, distance: int) -> mx.array:
        return self._placeholder("earlier", (distance,), x.shape, x)

    def _product(self, module: Module, x: mx.array, choices: mx.array) -> mx.array:
        """x is [..., 1 or choices, inputs]"""
        shape = (*choices.shape, module["weight"].shape[-2])
        return self._placeholder("product", (module,), shape, x, choices)

    def linear(self, module: Module, x: mx.array) -> mx.array:
        y = self._product(module, x, mx.zeros(x.shape[:-1], mx.int32))
        return y + module["bias"] if "bias" in module else y

    def lookup(self, module: Module, ids: mx.array) -> mx.array:
        width = module["scales"].shape[-1] * module.group_size if "scales" in module else module["weight"].shape[-1]
        return self._placeholder("lookup", (module,), (*ids.shape, width), ids)

    def experts(self, module: Module, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> mx.array:
        if module.get("global_scale") is not None:
            raise Unsupported("experts with a global scale")
        y = self._product(module, x, indices)
        return mx.expand_dims(y + module["bias"][indices] if "bias" in module else y, -2)

    def per_head(self, module: Module, x: mx.array, transpose: bool = True) -> mx.array:
        if not transpose:
            raise Unsupported("a per-head product by an untransposed weight")
        return self._product(module, x, mx.arange(module["weight"].shape[0]).reshape(1, -1, 1))

    def _linear_attention(self, delta: bool, state: mx.array, *inputs: mx.array) -> tuple[mx.array, mx.array]:
        result = self._placeholder("linear_attention", (delta,), inputs[2].shape, state, *inputs)
        return result, self._placeholder("updated_state", (), state.shape, state, result)

    def gated_delta(self, *args: Any) -> tuple[mx.array, mx.array]:
        queries, keys, values, decays, strengths, state, _mask = args
        return self._linear_attention(True, state, queries, keys, values, decays, strengths)

    def state_space(
        self, x: mx.array, log_rate: mx.array, keys: mx.array, queries: mx.array, skip: mx.array, *args: Any, **_: Any
    ) -> tuple[mx.array, mx.array]:
        """Mamba-2, with the arguments of mlx-lm's `ssm_attn`."""
        raw_steps, step_bias, state, limits = args[:4]
        steps = mlx_lm("models.ssm").compute_dt(raw_steps, step_bias, limits)
        y, state = self._linear_attention(False, state, queries, keys, x, mx.exp(steps * -mx.exp(log_rate)), steps)
        return y + x * skip.reshape(1, 1, -1, 1), state

    @contextlib.contextmanager
    def installed(self, layers: tuple[Layer, ...]) -> Iterator[None]:
        def unbound(method: Callable[..., mx.array]) -> Callable[..., mx.array]:
            return lambda *args, **options: method(*args, **options)

        calls: dict[Any, Any] = {
            _LINEAR: self.linear,
            _EMBEDDING: self.lookup,
            _EXPERTS: self.experts,
            _PER_HEAD: self.per_head,
        }
        changes = [(kind, "__call__", unbound(method)) for kinds, method in calls.items() for kind in kinds]
        changes += [(kind, "as_linear", unbound(self.linear)) for kind in _EMBEDDING]
        with contextlib.ExitStack() as stack:
            for change in changes:
                stack.enter_context(replaced(*change))
            stack.enter_context(replaced(mlx_lm("models.gated_delta"), "gated_delta_ops", self.gated_delta))
            stack.enter_context(replaced(mlx_lm("models.ssm"), "ssm_attn", self.state_space))
            stack.enter_context(replaced(mx, "contiguous", lambda array, *_, **__: array))  # cannot be exported
            stack.enter_context(attention_sent_to(self, layers))
            yield


def _evaluate_small_arrays(model: Module) -> None:
    """Export needs its constants evaluated. The weights that the kernels will pack stay lazy."""
    small = []
    for module in model.modules():
        packed = (
            ("weight", "scales", "biases") if isinstance(module, _LINEAR + _EMBEDDING + _EXPERTS + _PER_HEAD) else ()
        )
        small += [value for name, value in module.items() if isinstance(value, mx.array) and name not in packed]
        attributes: Any = tree_flatten(vars(module))
        small += [value for _, value in attributes if isinstance(value, mx.array)]
    mx.eval(small)


def trace_token(
    model: Module, layers: tuple[Layer, ...], forward: Callable[..., list[mx.array]], inputs: list[mx.array]
) -> Trace:
    """`forward(caches, *inputs)` is traced; the first input is the token's position."""
    recurrent = {i: layer for i, layer in enumerate(layers) if isinstance(layer, RecurrentLayer)}
    slots = {(i, s): slot for i, layer in recurrent.items() for s, slot in enumerate(layer.slots) if slot}
    trace = Trace(list(slots))
    recorder = _Recorder(trace)

    def function(*arrays: mx.array) -> list[mx.array]:
        states = dict(zip(slots, arrays[len(inputs) :]))
        caches: list[Any] = [
            recurrent_view([states.get((i, s)) for s in range(len(recurrent[i].slots))])
            if i in recurrent
            else TokenwiseLayer(i, recorder, arrays[0])
            for i in range(len(layers))
        ]
        results = forward(caches, *arrays[: len(inputs)])
        trace.result_count = len(results)
        return [*results, *(caches[i][s] for i, s in slots), *recorder.stores.values()]

    _evaluate_small_arrays(model)
    try:
        with recorder.installed(layers):
            mx.export_function(
                trace.records.append, function, *inputs, *(mx.zeros(slot.shape) for slot in slots.values())
            )
    except Exception as error:
        raise Unsupported(str(error).strip().partition("\n")[0] or type(error).__name__) from error
    return trace
