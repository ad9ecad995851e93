"""Saves one prompt's cache as a safetensors file, and puts it back in the tree. docs/caching.md has the format."""

import json
import os
import re
import shutil
import zlib
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
import psutil
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from mlxrunner.cache.ledger import Lease
from mlxrunner.cache.prefix import PrefixCache
from mlxrunner.cache.sequence import REWIND, SequenceCache, earliest_resume
from mlxrunner.cache.storage import Block, Buffer, Snapshot, Span, clip, raw

FORMAT, VERSION = "mlxrunner-cache", 1
_NAME = re.compile(r"\w[\w .-]*")
_LONGEST_NAME = 128


class SavedCacheError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status  # the HTTP status that fits


def _checksum(tensors: dict[str, Any], contents: str) -> str:
    total = zlib.crc32(contents.encode())
    for key in sorted(tensors):
        total = zlib.crc32(f"{key}{tensors[key].shape}{tensors[key].dtype}".encode(), total)
        total = zlib.crc32(tensors[key].reshape(-1).view(np.uint8), total)
    return f"{total:08x}"


class SavedCache:
    def __init__(self, folder: Path, name: str) -> None:
        if not _NAME.fullmatch(name) or len(name.encode()) > _LONGEST_NAME:
            rule = f"a letter or digit, then those, spaces, '_', '-' and '.', up to {_LONGEST_NAME} bytes"
            raise SavedCacheError(400, f"name must be a name, not a path: {rule}")
        self.name, self.path = name, folder / f"{name}.safetensors"

    def save(self, identity: str, tokens: list[int], cache: SequenceCache, prefix: PrefixCache) -> int:
        """Writes `cache`, which holds exactly `tokens`. Returns the file's size."""
        if cache.layout.foreign:
            raise SavedCacheError(501, "this architecture has a kind of cache of its own, which cannot be saved")
        arrays: dict[str, mx.array] = {"tokens": mx.array(tokens, mx.uint32)}

        def put(label: str, buffers: dict[int, Buffer]) -> None:
            arrays.update({f"{label}.{i}.{p}": part for i, b in buffers.items() for p, part in enumerate(b.parts)})

        spans = cache.share(0, len(tokens))
        for n, span in enumerate(spans):
            put(f"history.{n}", {i: buffer.cut(span.start, span.stop) for i, buffer in span.block.buffers.items()})
        # The snapshot before the end is what lets this very prompt, or one that differs in its last tokens, resume.
        snapshots = [*prefix.tree.snapshots(tokens[:-1])[-1:], cache.snapshot()] if prefix.needs_snapshots else []
        for n, snapshot in enumerate(snapshots):
            put(f"window.{n}", snapshot.windows)
            for i, states in snapshot.recurrent.items():
                arrays.update({f"state.{n}.{i}.{s}": state for s, state in enumerate(states) if state is not None})
        contents = json.dumps(
            {
                "spans": [[span.start, span.stop] for span in spans],
                "snapshots": [snapshot.length for snapshot in snapshots],
                "bfloat16": [key for key, array in arrays.items() if array.dtype == mx.bfloat16],
            }
        )
        tensors = {key: np.ascontiguousarray(raw(array)) for key, array in arrays.items()}
        metadata = {"format": FORMAT, "version": str(VERSION), "model": identity, "contents": contents}
        try:
            self._write(tensors, metadata | {"crc32": _checksum(tensors, contents)})
        except (OSError, SafetensorError) as error:
            raise SavedCacheError(
                507, f"could not write saved cache {self.name!r} in {self.path.parent}: {error}"
            ) from error
        return self.path.stat().st_size

    def _write(self, tensors: dict[str, Any], metadata: dict[str, str]) -> None:
        """The file appears whole or not at all. It is written in a private folder, named so that a later save can
        tell that its writer was killed."""
        folder = self.path.parent
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        for stale in folder.glob(".saving-*"):
            pid = stale.name.removeprefix(".saving-")
            if pid.isdecimal() and (int(pid) == os.getpid() or not psutil.pid_exists(int(pid))):
                shutil.rmtree(stale, ignore_errors=True)
        private = folder / f".saving-{os.getpid()}"
        private.mkdir(mode=0o700)
        try:
            save_file(tensors, private / "cache", metadata)
            (private / "cache").chmod(0o600)
            with (private / "cache").open("rb") as file:
                os.fsync(file.fileno())
            (private / "cache").replace(self.path)
        finally:
            shutil.rmtree(private, ignore_errors=True)

    def load(self, identity: str, prefix: PrefixCache) -> int:
        """Returns how many tokens the file holds."""
        if not self.path.is_file():
            raise SavedCacheError(404, f"there is no saved cache named {self.name!r}")
        try:
            with safe_open(self.path, "numpy") as file:
                metadata = file.metadata() or {}
                if metadata["format"] != FORMAT or int(metadata["version"]) < 1:
                    raise ValueError("not a saved cache")
                if int(metadata["version"]) > VERSION:
                    raise SavedCacheError(409, f"saved cache {self.name!r} was written by a newer mlxrunner; upgrade")
                if metadata["model"] != identity:
                    raise SavedCacheError(
                        409, f"saved cache {self.name!r} is from another model, quantization or --kv-bits"
                    )
                if not prefix.make_room(self.path.stat().st_size):
                    raise SavedCacheError(
                        507, f"saved cache {self.name!r} does not fit in the memory budget (--memory)"
                    )
                tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            if _checksum(tensors, metadata["contents"]) != metadata["crc32"]:
                raise ValueError("its checksum does not match")
            return _restore(tensors, json.loads(metadata["contents"]), prefix)
        except (SafetensorError, OSError, ValueError, KeyError, TypeError) as error:
            raise SavedCacheError(422, f"saved cache {self.name!r} is damaged ({error}); save it again") from error


def _restore(tensors: dict[str, Any], contents: dict[str, Any], prefix: PrefixCache) -> int:
    """Kernels read these arrays by address, so every shape is checked against the model's own."""
    layout, tokens, bfloat16 = prefix.layout, tensors["tokens"].tolist(), set(contents["bfloat16"])

    def array(key: str, shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
        stored = mx.array(tensors.pop(key))
        if stored.shape != shape:
            raise ValueError(f"{key} has shape {stored.shape}")
        result = (stored.view(mx.bfloat16) if key in bfloat16 else stored).astype(dtype)
        mx.eval(result)
        return result

    def buffer(label: str, layer: int, start: int, stop: int) -> Buffer:
        parts = (layout.history | layout.windows)[layer].parts
        return Buffer(
            start, [array(f"{label}.{layer}.{p}", (1, h, stop - start, w), t) for p, (h, w, t) in enumerate(parts)]
        )

    bounds = contents["spans"]
    if [0, *(stop for _, stop in bounds)] != [*(start for start, _ in bounds), len(tokens)]:
        raise ValueError("its spans do not cover its tokens")
    spans = [
        Span(Block({i: buffer(f"history.{n}", i, start, stop) for i in layout.history}, prefix.ledger), start, stop)
        for n, (start, stop) in enumerate(bounds)
    ]
    snapshots: dict[int, Snapshot | None] = {} if prefix.needs_snapshots else {len(tokens): None}
    for n, length in enumerate(contents["snapshots"]):
        windows = {
            i: buffer(f"window.{n}", i, length - tensors[f"window.{n}.{i}.0"].shape[2], length) for i in layout.windows
        }
        recurrent = {
            i: [slot and array(f"state.{n}.{i}.{s}", *slot) for s, slot in enumerate(layer.slots)]
            for i, layer in layout.recurrent.items()
        }
        earliest = earliest_resume(layout, length, windows)
        if not 0 <= earliest <= length <= len(tokens) or any(window.start < 0 for window in windows.values()):
            raise ValueError("a snapshot does not fit its tokens")
        lease = Lease(prefix.ledger, layout.state_bytes(length, REWIND))
        snapshots[length] = Snapshot(length, earliest, windows, recurrent, {}, lease)
    for length in snapshots:
        prefix.tree.insert(tokens[:length], partial(clip, spans), partial(snapshots.get, length))
    return len(tokens)
