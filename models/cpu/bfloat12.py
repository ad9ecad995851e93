"""bfloat16 weights in 12 bits, without loss. Decoding is bound by the bytes that it reads.

Nearly all of a matrix's exponents lie in a window of 16, so a weight is its sign, 4 bits of exponent and its mantissa.
The few outliers are stored as the window's nearest edge, and a table makes up the difference.

Eight weights take six 16-bit halves. Each half is one of the first six, less its top four exponent bits; those places
hold the last two.
"""

import itertools
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from mlxrunner.models.cpu import ir, simd
from mlxrunner.models.cpu.ir import F32, I16, I32, PTR, Value, Var, constant, vector

NAME, STEP_INPUTS, STEP_WORDS = "bfloat12", 8, 3
_WINDOW, _LARGEST_CODE = 16, 0x7FF
_DECODED_WINDOW = 112  # the first exponent that `decode` gives; the table's scale moves sums to the matrix's own
_SAMPLE = 16384
_MOST_OUTLIERS = 0.002  # one costs as much as an input of a whole panel
_ENTRY = np.dtype([("output", "i4"), ("input", "i4"), ("weight", "f4"), ("difference", "f4")])


def choose_window(weights: Any) -> int | None:
    """The first exponent of the window that suits a sample, if it pays. Any window gives exact results."""
    if weights.shape[-1] % STEP_INPUTS:
        return None
    sample = weights.reshape(-1)[:: weights.size // _SAMPLE | 1]
    normal = np.bincount(sample >> 7 & 0xFF, minlength=256)[1:255]
    inside = np.convolve(normal, np.ones(_WINDOW), "valid")
    return 1 + int(inside.argmax()) if inside.max() >= (1 - _MOST_OUTLIERS) * len(sample) else None


def find_outliers(weights: Any, clipped: Any, window: int, first_output: int) -> Any:
    """Table entries for consecutive outputs' weights, [outputs, inputs] of uint16, given `encode`'s flag per step."""
    suspects = (np.flatnonzero(clipped)[:, None] * STEP_INPUTS + np.arange(STEP_INPUTS)).reshape(-1)
    codes = (weights.reshape(-1)[suspects] & 0x7FFF) - (window << 7)  # those below the window wrap around
    outputs, inputs = np.divmod(suspects[codes > _LARGEST_CODE], weights.shape[1])
    bits = weights[outputs, inputs].astype(np.uint32)
    stored = bits & 0x8000 | (bits & 0x7FFF).clip(window << 7, (window << 7) + _LARGEST_CODE)
    exact, edge = ((each << 16).view(np.float32) for each in (bits, stored))
    return np.rec.fromarrays([first_output + outputs, inputs, exact, exact - edge], dtype=_ENTRY)


def outlier_table(window: int, pieces: list[Any], panels: int, columns: int) -> Any:
    """32-bit words: the scale, the byte at which each panel's entries start and the last one's end, the entries."""
    entries = np.concatenate(pieces)
    starts = np.searchsorted(entries["output"], np.arange(panels + 1) * columns) * _ENTRY.itemsize + (panels + 2) * 4
    scale = np.array([2.0 ** (window - _DECODED_WINDOW)], np.float32)
    return np.concatenate([scale.view(np.int32), starts.astype(np.int32), entries.view(np.int32, np.ndarray)])


class Outliers:
    """A kernel's view of one panel's entries. The table's address stands just before the matrix."""

    def __init__(self, matrix: Value, panel: Value) -> None:
        self._table = matrix.word(-1, PTR)
        self.scale = self._table.load(F32)
        self._bounds = [(self._table + (panel + i) * 4).load(I32).to(ir.I64) for i in (1, 2)]
        ir.prefetch(self._table + self._bounds[0])

    def __iter__(self) -> Iterator[tuple[Value, Value, Value, Value]]:
        """Each one's output, input, weight, and what the stored weight lacks."""
        for offset in ir.loop(self._bounds[0], self._bounds[1], _ENTRY.itemsize):
            entry = self._table + offset
            yield entry.load(I32), (entry + 4).load(I32), (entry + 8).load(F32), (entry + 12).load(F32)

    def mend(self, rows: list[Value], totals: list[list[Var]]) -> None:
        """Turns each row's sums over the decoded weights, a vector at a time, into sums over the true ones."""
        lanes, vectors = ir.target().lanes, len(totals[0])
        for total in itertools.chain(*totals):
            total.value *= self.scale
        for output, position, _, difference in self:
            column = output % (lanes * vectors)
            weights = [
                ir.select((simd.lane_numbers() + v * lanes).equals(column), difference, 0) for v in range(vectors)
            ]
            for row, own in zip(rows, totals):
                x = (row + position * 4).load(F32).splat()
                for total, weight in zip(own, weights):
                    total.value = simd.fma(x, weight, total.value)


def encode(source: Value, window: Value) -> tuple[list[Value], Value]:
    """The words for one output's next eight weights, and whether any of them is an outlier."""
    bits = source.load(vector(I16, STEP_INPUTS))
    exact, signs = (bits & 0x7FFF) - (window.to(I16) << 7), bits & -0x8000
    codes = ir.minimum(ir.maximum(exact, 0), _LARGEST_CODE)
    last = (codes | signs >> 4).pick([6, 7] * 4) >> constant([0, 0, 4, 4, 8, 8, 0, 0], bits.type)
    words = (signs | (last & 0xF) << 11 | codes).view(I32)
    return [words.lane(i) for i in range(STEP_WORDS)], simd.fold((exact ^ codes).view(ir.I64), operator.or_).differs(0)


def decode(words: list[Value]) -> list[Value]:
    """Four words of two bfloat16 each, still to be scaled. The words may be vectors."""
    a, b, c = words
    last = a >> 11 & 0x000F000F | b >> 7 & 0x00F000F0 | c >> 3 & 0x07000700 | c << 1 & 0x80008000
    return [word | (_DECODED_WINDOW << 7) * 0x10001 for word in (*(own & 0x87FF87FF for own in words), last)]
