"""Kernels that fill the panels which product.py reads.

Their arguments are plain words: the number of outputs, the steps in each, the first panel, then the source arrays.
"""

from collections.abc import Iterator

from mlxrunner.models.cpu import bfloat12, ir, simd
from mlxrunner.models.cpu.ir import I8, I16, I32, PTR, Value, select
from mlxrunner.models.cpu.product import PANEL_VECTORS, Format


def _cells(form: Format, arguments: Value) -> Iterator[tuple[Value, Value, Value]]:
    """For each step of each output: where its panel's step starts, its column there, and its index in a source."""
    outputs, steps, columns = arguments.word(0), arguments.word(1), ir.target().lanes * PANEL_VECTORS
    tile = max(1, 128 // form.step_bytes)  # steps; few enough that the lines being written stay in cache
    for first in ir.loop(0, outputs, columns):
        for start in ir.loop(0, steps, tile):
            for column in ir.loop(0, ir.minimum(outputs - first, columns)):
                for step in ir.loop(start, ir.minimum(start + tile, steps)):
                    place = arguments.word(2, PTR) + (first * steps + step * columns) * form.step_bytes
                    yield place, column, (first + column) * steps + step


def _put(form: Format, place: Value, column: Value, elements: list[Value]) -> None:
    for element, size in zip(elements, form.elements):
        (place + column * size).store(element)
        place += size * ir.target().lanes * PANEL_VECTORS


def interleave(form: Format, arguments: Value, *_: Value) -> None:
    """Sources: the weights or codes, and with codes the scales and the biases."""
    sizes, sources = form.elements, [arguments.word(3 + i, PTR) for i in range(3 if form.bits else 1)]
    for place, column, index in _cells(form, arguments):
        words = len(sizes) - len(sources) + 1
        addresses = [sources[0] + (index * words + word) * sizes[0] for word in range(words)]
        addresses += [source + index * sizes[-1] for source in sources[1:]]
        _put(form, place, column, [at.load(I32 if size == 4 else I16) for at, size in zip(addresses, sizes)])


def narrow(form: Format, arguments: Value, *_: Value) -> None:
    """Source: bfloat16 weights. After it: their window of exponents, and a flag to fill for each step."""
    source, window, flags = arguments.word(3, PTR), arguments.word(4), arguments.word(5, PTR)
    for place, column, index in _cells(form, arguments):
        words, clipped = bfloat12.encode(source + index * (form.step_inputs * 2), window)
        _put(form, place, column, words)
        (flags + index).store(clipped.to(I8, signed=False))


def quantize(form: Format, dtype: str, arguments: Value, *_: Value) -> None:
    """MLX's affine quantization: the edge of larger magnitude, and zero, are represented exactly. Source: weights."""
    source, top = arguments.word(3, PTR), float(2**form.bits - 1)
    for place, column, index in _cells(form, arguments):
        values = simd.floats(source + index * (form.group * simd.ELEMENT_BYTES[dtype]), form.group, dtype)
        low, high = simd.fold(values, ir.minimum), simd.fold(values, ir.maximum)
        from_low, spacing = simd.absolute(low) > simd.absolute(high), ir.maximum((high - low) / top, 1e-7)
        edge, scale = select(from_low, low, high), select(from_low, spacing, -spacing)
        zero = simd.nearest(edge / scale)
        scale, bias = select(zero.differs(0), edge / zero, scale), select(zero.differs(0), edge, 0)
        codes = ir.maximum(0.0, ir.minimum(top, simd.nearest((values - bias) / scale))).to(I32).to(I8)
        if form.bits == 4:
            codes = (codes.view(I16) | codes.view(I16) >> 4).to(I8)
        words = codes.view(I32)
        factors = [simd.narrowed(factor, form.dtype) for factor in (scale, bias)]
        _put(form, place, column, [*(words.lane(i) for i in range(words.width or 0)), *factors])
