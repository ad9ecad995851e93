"""Reads models from Ollama's manifest and blob store."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mlxrunner.models.checkpoint import Checkpoint, LoadError, Weights, read_json, read_tensors, tensor_metadata

GGUF_REMEDY = "use its safetensors release, or run it with Ollama's own engine"
_MEDIA = "application/vnd.ollama.image."
_DIGEST = re.compile(r"sha256[:-]([0-9a-f]{64})")
_DEFAULT_HOSTS = ("ollama.com", "registry.ollama.ai")
_SERVICE_STORES = ("/usr/share/ollama/.ollama/models", "/var/lib/ollama/.ollama/models", "/var/lib/ollama")
_QUANT_ALIASES = {"q4": "int4", "fp4": "int4", "q8": "int8", "fp8": "int8"}
_QUANT_TYPES = {  # bits, default group, mode
    "int4": (4, 64, "affine"),
    "int8": (8, 64, "affine"),
    "nvfp4": (4, 16, "nvfp4"),
    "mxfp4": (4, 32, "mxfp4"),
    "mxfp8": (8, 32, "mxfp8"),
}
_RENAMES = [
    (re.compile(r"\.weight(\.scale|_scale)$"), ".scales"),
    (re.compile(r"\.weight(\.bias|_qbias)$"), ".biases"),
    (re.compile(r"\.weight\.global_scale$"), ".output_scale"),
    (re.compile(r"\.experts\.(?=(gate|up|down)_proj\.(weight|scales|biases|output_scale)$)"), ".switch_mlp."),
]


class _Blob(NamedTuple):
    name: str
    path: Path


def roots() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS", "").strip("\"' "):
        return [Path(chosen).expanduser()]
    return [Path.home() / ".ollama" / "models", *(Path(path) for path in _SERVICE_STORES if os.path.isdir(path))]


def find(name: str) -> Checkpoint | None:
    for root in roots():
        if manifest := _manifest_path(root, name):
            return _Manifest(root, name, manifest).checkpoint()
    return None


def _manifest_path(root: Path, name: str) -> Path | None:
    if digest := _DIGEST.fullmatch(name):
        return _descend(root, ["blobs", f"sha256-{digest[1]}"])
    *owners, last = name.split("/")
    if len(owners) > 2:
        return None
    model, _, tag = last.partition(":")
    hosts = owners[:1] if len(owners) == 2 and owners[0].lower() not in _DEFAULT_HOSTS else _DEFAULT_HOSTS
    rest = [owners[-1] if owners else "library", model, tag or "latest"]
    candidates = [["manifests-v2", host.replace(":", "%3A"), *rest] for host in hosts]
    candidates += [["manifests", host, *rest] for host in hosts]
    return next(filter(None, (_descend(root, parts) for parts in candidates)), None)


def _descend(path: Path, parts: Sequence[str]) -> Path | None:
    """Follows directory entries by name, ignoring case. No entry is called "..", so this cannot leave `path`."""
    for part in parts:
        try:
            entries = [entry for entry in os.listdir(path) if entry.lower() == part.lower()]
        except (FileNotFoundError, NotADirectoryError):
            return None
        except PermissionError as error:
            raise LoadError(f"no permission to read {path}; join the group that owns it") from error
        if not entries:
            return None
        path = path / (part if part in entries else entries[0])
    return path if path.is_file() else None


class _Manifest:
    def __init__(self, root: Path, name: str, path: Path) -> None:
        self._root, self._name, self._path = root, name, path
        self._remedy = f"pull or create {name} again"

    def checkpoint(self) -> Checkpoint:
        try:
            return self._read()
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            raise LoadError(f"the manifest of {self._name} is malformed ({error!r}); {self._remedy}") from error

    def _json(self, path: Path) -> dict[str, Any]:
        return read_json(path, f"the manifest of {self._name}", self._remedy)

    def _read(self) -> Checkpoint:
        manifest = self._json(self._path)
        if "manifests" in manifest:
            children = [
                m for m in manifest["manifests"] if m.get("runner") == "mlx" or m.get("format") == "safetensors"
            ]
            manifest = (
                self._json(self._blob(children[0])) if children else {"layers": [{"mediaType": _MEDIA + "model"}]}
            )
        layers = manifest["layers"]
        kinds = [layer["mediaType"].removeprefix(_MEDIA) for layer in layers]
        if "tensor" not in kinds:
            if "model" in kinds:
                raise LoadError(f"{self._name} is a GGUF model; {GGUF_REMEDY}")
            raise LoadError(f"the manifest of {self._name} lists no tensors; {self._remedy}")
        files = {layer["name"]: self._blob(layer) for layer, kind in zip(layers, kinds) if kind == "json"}
        blobs = [_Blob(layer["name"], self._blob(layer)) for layer, kind in zip(layers, kinds) if kind == "tensor"]

        settings = self._json(self._blob(manifest["config"])).get("draft") or {}
        prefix = settings.get("tensor_prefix") or "draft."
        draft = None
        if draft_config := files.get(settings.get("config") or "draft/config.json"):
            draft_blobs = [blob for blob in blobs if blob.name.startswith(prefix)]
            draft = self._part(f"the draft of {self._name}", {"config.json": draft_config}, draft_blobs, prefix, None)
        return self._part(self._name, files, [blob for blob in blobs if not blob.name.startswith(prefix)], "", draft)

    def _blob(self, layer: dict[str, Any]) -> Path:
        digest = _DIGEST.fullmatch(layer["digest"])
        if not digest:
            raise LoadError(f"the manifest of {self._name} has an invalid digest {layer['digest']!r}; {self._remedy}")
        path = self._root / "blobs" / f"sha256-{digest[1]}"
        label = f"blob {path.name} ({layer.get('name', 'configuration')}) of {self._name}"
        if not path.is_file():
            raise LoadError(f"{label} is missing; {self._remedy}")
        if (size := path.stat().st_size) < layer.get("size", 0):
            raise LoadError(f"{label} is cut off at {size} of {layer['size']} bytes; {self._remedy}")
        return path

    def _part(
        self, name: str, files: dict[str, Path], blobs: list[_Blob], prefix: str, draft: Checkpoint | None
    ) -> Checkpoint:
        metadata = [tensor_metadata(blob.path, self._remedy) for blob in blobs]
        quantization = next((_quantization(entry) for entry in metadata if entry.get("quant_type")), {})

        def read_weights() -> Weights:
            return {
                _mlx_name((blob.name if key == "data" else key).removeprefix(prefix)): tensor
                for blob in blobs
                for key, tensor in read_tensors(blob.path).items()
            }

        return Checkpoint(name, files, [blob.path for blob in blobs], read_weights, self._remedy, draft, quantization)


def _quantization(metadata: dict[str, str]) -> dict[str, Any]:
    """The model-wide default. Each tensor's own bits and group follow from its shapes, so overrides need no reading."""
    name = metadata["quant_type"].lower()
    bits, group, mode = _QUANT_TYPES[_QUANT_ALIASES.get(name, name)]
    return {"bits": bits, "group_size": int(metadata.get("group_size") or group), "mode": mode}


def _mlx_name(key: str) -> str:
    for pattern, replacement in _RENAMES:
        key = pattern.sub(replacement, key)
    return key
