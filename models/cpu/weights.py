"""Repacks weights into the panels that product.py reads. Every value is kept exactly."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import mlx.core as mx
import numpy as np

from mlxrunner.cache.pages import address
from mlxrunner.cache.storage import dtype_name, raw
from mlxrunner.models.architectures import Module
from mlxrunner.models.cpu import packing
from mlxrunner.models.cpu.jit import Compiler, Kernel
from mlxrunner.models.cpu.product import PANEL_VECTORS, Format

_E2M1_HALVES = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12])
_PIECE_BYTES = 4 << 20


class Matrix:
    """`count` matrices of [outputs, inputs], from a module with a `weight` and, if quantized, `scales` and `biases`."""

    def __init__(self, module: Module, lanes: int) -> None:
        self._module = module
        self._columns = lanes * PANEL_VECTORS
        *leading, self.outputs, self.inputs = module["weight"].shape
        self.count = math.prod(leading)
        self.form = Format(dtype_name(module["weight"].dtype))
        if "scales" in module:
            self.inputs = module["scales"].shape[-1] * module.group_size
            if module.mode == "affine":
                bits = 4 if module.bits <= 4 else 8
                self.form = Format(dtype_name(module["scales"].dtype), bits, min(module.group_size, 64))
            else:
                self.form = Format("bfloat16", 8, module.group_size) if module.bits == 4 else Format("bfloat16")
        elif self.inputs % self.form.step_inputs:
            self.form = Format("float32")
        self.panels = -(-self.outputs // self._columns)
        self.padded_outputs = self.panels * self._columns
        self.nbytes = self.count * self.padded_outputs * (self.inputs // self.form.step_inputs) * self.form.step_bytes

    def _fields(self) -> list[Any]:
        """The arrays that make up a panel, each [count, outputs, elements]. Empties the module."""
        module, form = self._module, self.form
        arrays = {name: module.pop(name) for name in ("weight", "scales", "biases") if module.get(name) is not None}
        if "scales" not in arrays:
            fields = [raw(arrays["weight"].astype(getattr(mx, form.dtype)))]
        elif module.mode == "affine":
            codes = raw(arrays["weight"])
            if module.bits != form.bits:
                codes = _repacked(codes, module.bits, form.bits, lambda values: values)
            repeats = module.group_size // form.group
            fields = [codes, *(np.repeat(raw(arrays[name]), repeats, axis=-1) for name in ("scales", "biases"))]
        elif form.bits:  # 4-bit floats are small integers times half the scale
            ones = mx.full((*arrays["scales"].shape[:-1], self.inputs // 8), 0x11111111, mx.uint32)
            halves = mx.dequantize(ones, arrays["scales"], mode=module.mode)[..., :: form.group].astype(mx.bfloat16)
            codes = _repacked(raw(arrays["weight"]), 4, 8, lambda values: _E2M1_HALVES[values] + 16)
            fields = [codes, raw(halves), raw(halves * -16)]
        else:
            fields = [raw(mx.dequantize(arrays["weight"], arrays["scales"], mode=module.mode).astype(mx.bfloat16))]
        return [field.reshape(self.count, self.outputs, -1) for field in fields]

    def pack(self, memory: Any, workers: ThreadPoolExecutor, compiler: Compiler) -> list[Any]:
        """Starts filling `memory`, and returns the futures to wait for."""
        source = getattr(self._module, "__dict__", {}).pop("unquantized", None)
        if source and (self._module.mode, self._module.bits, self._module.group_size) == ("affine", *self.form[1:]):
            for name in ("weight", "scales", "biases"):
                del self._module[name]
            kernel: Kernel = (packing.quantize, self.form, dtype_name(source.weight.dtype))
            fields = [raw(source.weight).reshape(self.count, self.outputs, -1)]
        else:
            kernel, fields = (packing.interleave, self.form), self._fields()
        function, fields = compiler.function(kernel), [np.ascontiguousarray(field) for field in fields]
        panels = memory.reshape(self.count, self.panels, -1)
        stride = max(1, _PIECE_BYTES // panels[0, 0].nbytes) * self._columns

        def fill(matrix: int, first: int) -> None:
            sizes = [min(stride, self.outputs - first), self.inputs // self.form.step_inputs]
            places = [panels[matrix, first // self._columns], *(field[matrix, first] for field in fields)]
            arguments = np.array([*sizes, *map(address, places)], np.int64)
            function(address(arguments), 0, 0, 0)

        return [workers.submit(fill, m, first) for m in range(self.count) for first in range(0, self.outputs, stride)]


def _repacked(words: Any, bits: int, new_bits: int, convert: Callable[[Any], Any]) -> Any:
    """Codes of one width, packed from the lowest bit up, as converted codes of another."""
    lines, pieces = words.reshape(-1, words.shape[-1]), []
    shifts = np.arange(8, dtype=np.uint64) * np.uint64(bits)
    for piece in np.array_split(lines, max(1, lines.nbytes // _PIECE_BYTES)):
        eights = np.ascontiguousarray(piece).view(np.uint8).reshape(-1, bits)  # eight codes take `bits` bytes
        wide = np.pad(eights, ((0, 0), (0, 8 - bits))).view(np.uint64)
        codes = convert((wide >> shifts).astype(np.uint8) & (2**bits - 1)).astype(np.uint8)
        pieces.append(codes if new_bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4)
    return np.concatenate(pieces).reshape(*words.shape[:-1], -1).view(np.uint32)
