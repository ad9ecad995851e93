"""A model's files, wherever they came from."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import mlx.core as mx
from safetensors import SafetensorError, safe_open

Weights = dict[str, mx.array]


class LoadError(Exception):
    """The model cannot be loaded. The message is one line that gives the cause and the remedy."""


@dataclass(frozen=True)
class Checkpoint:
    name: str
    files: Mapping[str, Path | bytes]  # configuration and tokenizer files, by their name in a model folder
    tensor_files: Sequence[Path]
    read_weights: Callable[[], Weights]  # lazy arrays under the names that mlx-lm expects
    remedy: str  # what to do about a damaged file
    draft: "Checkpoint | None" = None
    quantization: Mapping[str, Any] = field(default_factory=dict)  # where the source records it outside config.json

    def __post_init__(self) -> None:
        _ = self._stamps

    def text(self, name: str) -> str | None:
        source = self.files.get(name)
        return read_text(source) if isinstance(source, Path) else None if source is None else source.decode()

    def json(self, name: str) -> dict[str, Any]:
        """A JSON file's object; empty when the model has no such file."""
        return read_json(self.files[name], f"{name} of {self.name}", self.remedy) if name in self.files else {}

    @cached_property
    def config(self) -> dict[str, Any]:
        if "config.json" not in self.files:
            raise LoadError(f"{self.name} has no config.json; {self.remedy}")
        return self.json("config.json")

    def setting(self, *keys: str) -> Any:
        """The first of these keys that the config, or its text config, sets."""
        configs = (self.config.get("text_config") or {}, self.config)
        return next((config[key] for config in configs for key in keys if config.get(key) is not None), None)

    @cached_property
    def _stamps(self) -> list[tuple[int, int]]:
        return _stamps(self.tensor_files)

    @property
    def modified(self) -> float:
        return max(time for _, time in self._stamps) / 1e9

    def check_unchanged(self) -> None:
        if self._stamps != _stamps(self.tensor_files):
            raise LoadError(f"the files of {self.name} changed on disk since the runner started; restart it")

    @cached_property
    def digest(self) -> str:
        """Identifies the weights and their configuration. Reads every file that is not named by its hash."""
        self.check_unchanged()
        hashes = sorted(map(_file_hash, self.tensor_files))
        return hashlib.sha256(json.dumps([hashes, self.config], sort_keys=True).encode()).hexdigest()


def _stamps(paths: Sequence[Path]) -> list[tuple[int, int]]:
    return [(stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, paths)]


def _file_hash(path: Path) -> str:
    path = path.resolve()
    if path.parent.name == "blobs" and (match := re.fullmatch(r"(?:sha256-)?([0-9a-f]{64})", path.name)):
        return match[1]
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise LoadError(f"{path} is not UTF-8 text; save it as UTF-8") from error


def _untag_float(value: dict[str, Any]) -> Any:
    # transformers writes infinity as {"__float__": "Infinity"}.
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def read_json(source: Path | bytes, label: str, remedy: str) -> dict[str, Any]:
    try:
        value = json.loads(source if isinstance(source, bytes) else source.read_bytes(), object_hook=_untag_float)
    except (ValueError, TypeError, RecursionError) as error:
        raise LoadError(f"{label} is not valid JSON ({error}); {remedy}") from error
    if not isinstance(value, dict):
        raise LoadError(f"{label} is not a JSON object; {remedy}")
    return value


def tensor_metadata(path: Path, remedy: str) -> dict[str, str]:
    """A safetensors file's metadata. Also proves that the file is as long as its header says."""
    try:
        with safe_open(path, "numpy") as file:
            return file.metadata() or {}
    except (SafetensorError, OSError) as error:
        raise LoadError(f"{path} is cut off or damaged ({error}); {remedy}") from error


def read_tensors(path: Path) -> Weights:
    """Lazy arrays: the file stays open until each has been evaluated or dropped."""
    tensors = mx.load(str(path), format="safetensors")
    assert isinstance(tensors, dict)
    return tensors
