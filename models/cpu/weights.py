"""Repacks weights into the panels that product.py reads. Every value is kept exactly."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import mlx.core as mx
import numpy as np

from mlxrunner.cache.pages import LINE, address
from mlxrunner.cache.storage import dtype_name, raw
from mlxrunner.models.architectures import Module
from mlxrunner.models.cpu import bfloat12, packing
from mlxrunner.models.cpu.jit import Compiler, Kernel
from mlxrunner.models.cpu.product import NARROW, PANEL_VECTORS, WIDE, Format

_E2M1_HALVES = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12])
_PIECE_BYTES = 4 << 20


class Matrix:
    """`count` matrices of [outputs, inputs], from a module with a `weight` and, if quantized, `scales` and `biases`.

    Packing may settle on a smaller `form` that takes the same activations.
    """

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
                self.form = Format("bfloat16", 8, module.group_size) if module.bits == 4 else WIDE
        elif self.inputs % self.form.step_inputs:
            self.form = Format("float32")
        self.panels = -(-self.outputs // self._columns)
        self.padded_outputs = self.panels * self._columns
        self.address = 0  # of the first panel
        self.outliers = np.zeros(0, np.int32)

    @property
    def nbytes(self) -> int:
        """Whole cache lines, the first of which points to the outliers."""
        steps: int = self.count * self.padded_outputs * (self.inputs // self.form.step_inputs)
        return LINE + -(-steps * self.form.step_bytes // LINE) * LINE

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

    def _packer(self) -> tuple[Kernel, list[Any], int | None]:
        """The kernel that packs this matrix, its source arrays, and the window if it is narrowed."""
        source = getattr(self._module, "__dict__", {}).pop("unquantized", None)
        if source and (self._module.mode, self._module.bits, self._module.group_size) == ("affine", *self.form[1:]):
            for name in ("weight", "scales", "biases"):
                del self._module[name]
            weights = raw(source.weight).reshape(self.count, self.outputs, -1)
            return (packing.quantize, self.form, dtype_name(source.weight.dtype)), [weights], None
        fields = self._fields()
        if self.form == WIDE and (window := bfloat12.choose_window(fields[0])):
            self.form = NARROW
            return (packing.narrow, self.form), fields, window
        return (packing.interleave, self.form), fields, None

    def pack(self, memory: Any, workers: ThreadPoolExecutor, compiler: Compiler) -> Callable[[], None]:
        """Starts filling the first `nbytes` of `memory`, and returns a function that waits for the end."""
        kernel, fields, window = self._packer()
        function, fields = compiler.function(kernel), [np.ascontiguousarray(field) for field in fields]
        self.address, steps = address(memory) + LINE, self.inputs // self.form.step_inputs
        output_bytes = steps * self.form.step_bytes
        stride = max(1, _PIECE_BYTES // (output_bytes * self._columns)) * self._columns

        def fill(matrix: int, first: int) -> Any:
            sources, output = [field[matrix, first : first + stride] for field in fields], matrix * self.padded_outputs
            place = self.address + (output + first) * output_bytes
            words = [len(sources[0]), steps, place, *map(address, sources)]
            if window:
                clipped = np.empty(len(sources[0]) * steps, bool)
                words += window, address(clipped)
            arguments = np.array(words, np.int64)
            function(address(arguments), 0, 0, 0)
            return window and bfloat12.find_outliers(sources[0], clipped, window, output + first)

        def finish() -> None:
            pieces = [future.result() for future in futures]
            if window:
                self.outliers = bfloat12.outlier_table(window, pieces, self.count * self.panels, self._columns)
                memory[:LINE].view(np.int64)[-1] = address(self.outliers)

        futures = [workers.submit(fill, m, at) for m in range(self.count) for at in range(0, self.outputs, stride)]
        return finish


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
