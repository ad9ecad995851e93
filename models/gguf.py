"""Reads a self-contained xDecision GGUF file as if it were the checkpoint folder that it was made from."""

import math
import struct
from pathlib import Path
from typing import Any, BinaryIO

import mlx.core as mx
import numpy as np

from mlxrunner.models.checkpoint import Checkpoint, LoadError, Weights
from mlxrunner.models.store import GGUF_REMEDY

_FILES = {
    "xdecision.agent_config": "rl_agent_config.json",
    "xdecision.encoder_config": "encoder/config.json",
    "xdecision.tokenizer_json": "tokenizer/tokenizer.json",
    "xdecision.tokenizer_config": "tokenizer/tokenizer_config.json",
}
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd"))
_STRING, _ARRAY = 8, 9
_Q8_0 = np.dtype([("scale", "<f2"), ("codes", "i1", 32)])
_TENSOR_TYPES: dict[int, tuple[Any, int]] = {0: ("<f4", 1), 1: ("<f2", 1), 8: (_Q8_0, 32)}  # a block, and its values


class _Header:
    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._size = file, size

    def take(self, count: int) -> bytes:
        if count > self._size - self._file.tell():
            raise ValueError("it ends inside its header")
        return self._file.read(count)

    def number(self, code: str) -> Any:
        return struct.unpack("<" + code, self.take(struct.calcsize("<" + code)))[0]

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.take(self.number("Q"))
        if kind == _ARRAY:
            kind = self.number("I")
            return [self.value(kind) for _ in range(self.number("Q"))]
        return self.number(_SCALARS[kind])


def decision_checkpoint(path: Path, name: str) -> Checkpoint:
    remedy, size = "download the file again", path.stat().st_size
    try:
        with path.open("rb") as file:
            header = _Header(file, size)
            if header.take(4) != b"GGUF" or header.number("I") not in (2, 3):
                raise ValueError("it is not GGUF version 2 or 3")
            tensor_count, fields = header.number("Q"), {}
            for _ in range(header.number("Q")):
                key = header.value(_STRING).decode()
                fields[key] = header.value(header.number("I"))
                if key == "general.architecture" and fields[key] != b"xdecision":
                    raise LoadError(f"{name} is a GGUF language model; {GGUF_REMEDY}")
            tensors = {}
            for _ in range(tensor_count):
                key = header.value(_STRING).decode()
                shape = [header.number("Q") for _ in range(header.number("I"))][::-1]
                tensors[key] = (shape, *_TENSOR_TYPES[header.number("I")], header.number("Q"))
            start = file.tell() + -file.tell() % fields.get("general.alignment", 32)
        files = {file_name: fields[key] for key, file_name in _FILES.items()}
        for shape, block, values, offset in tensors.values():
            if start + offset + math.prod(shape) // values * np.dtype(block).itemsize > size:
                raise ValueError("it ends inside its tensors")
    except (ValueError, KeyError, TypeError, ZeroDivisionError, RecursionError) as error:
        raise LoadError(f"{name} is not a whole xDecision GGUF file ({error}); {remedy}") from error

    def read_weights() -> Weights:
        weights = {}
        for key, (shape, block, values, offset) in tensors.items():
            data = np.fromfile(path, block, math.prod(shape) // values, offset=start + offset)
            if block is _Q8_0:  # xDecision's own runtime decodes to float16 too
                data = data["codes"] * data["scale"][:, None].astype(np.float32)
            weights[key] = mx.array(data.astype(np.float16).reshape(shape))
        return weights

    return Checkpoint(name, files, [path], read_weights, remedy)
