"""Finds a model: a folder, a name in Ollama's store, or a Hugging Face id, in that order."""

import os
import re
from pathlib import Path

from mlxrunner.models import store
from mlxrunner.models.checkpoint import Checkpoint, LoadError, Weights, read_json, read_tensors, tensor_metadata
from mlxrunner.models.gguf import decision_checkpoint

_TEXT_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken")
_SUBFOLDERS = ("encoder", "tokenizer")  # where decision models keep their files


def find_checkpoint(name: str, *, download: bool) -> Checkpoint:
    if not name or "\0" in name:
        raise LoadError(f"{name!r} is not a model's name; give a folder, a name in Ollama's store or a Hugging Face id")
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        return _from_folder(path, name)
    if os.path.isfile(path):
        if path.suffix.lower() == ".gguf":
            return decision_checkpoint(path, name)
        raise LoadError(f"{name} is a file; give the folder that holds config.json and the weights")
    if checkpoint := store.find(name):
        return checkpoint
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and (folder := _from_hub(name, download)):
        return _from_folder(folder, name)
    places = " or ".join(map(str, store.roots()))
    raise LoadError(
        f"model {name!r} is not a folder, a name in Ollama's store ({places}) or a "
        f"{'' if download else 'downloaded '}Hugging Face model; check the name, for example with `ollama list`"
    )


def _from_folder(folder: Path, name: str) -> Checkpoint:
    remedy = "download or export the model again"
    patterns = [f"{sub}{pattern}" for sub in ("", *(f"{s}/" for s in _SUBFOLDERS)) for pattern in _TEXT_FILES]
    files = {path.relative_to(folder).as_posix(): path for pattern in patterns for path in folder.glob(pattern)}
    shards = sorted(folder.glob("model*.safetensors"))
    if index := files.get("model.safetensors.index.json"):
        listed = sorted(set(read_json(index, str(index), remedy).get("weight_map", {}).values()))
        missing = [shard for shard in listed if not (folder / Path(shard).name).is_file()]
        if listed and not missing:
            shards = [folder / Path(shard).name for shard in listed]
        elif len(missing) < len(listed):  # an index that names none of the files was left behind by a converter
            raise LoadError(f"{name} lacks {missing[0]}; {remedy}")
    if not shards:
        if any(folder.glob("*.gguf")):
            raise LoadError(f"{name} holds a GGUF model; {store.GGUF_REMEDY}")
        raise LoadError(f"{name} has no model*.safetensors; give a folder with safetensors weights")
    for shard in shards:
        tensor_metadata(shard, remedy)

    def read_weights() -> Weights:
        return {key: tensor for shard in shards for key, tensor in read_tensors(shard).items()}

    return Checkpoint(name, files, shards, read_weights, remedy)


def _from_hub(repo: str, download: bool) -> Path | None:
    """A model that was downloaded whole is used without asking the network."""
    from huggingface_hub import errors, snapshot_download

    patterns = [*_TEXT_FILES, "model*.safetensors"]
    unused = ["onnx/*", "openvino/*", "original/*", "coreml/*", "runs/*"]
    try:
        folder = Path(snapshot_download(repo, allow_patterns=patterns, ignore_patterns=unused, local_files_only=True))
        _from_folder(folder, repo)
        return folder
    except (OSError, ValueError, LoadError):
        if not download:
            return None
    try:
        return Path(snapshot_download(repo, allow_patterns=patterns, ignore_patterns=unused))
    except errors.GatedRepoError as error:
        raise LoadError(f"{repo} is gated on Hugging Face; accept its terms and run `hf auth login`") from error
    except errors.RepositoryNotFoundError:
        return None
    except Exception as error:
        cause = str(error).strip().splitlines()[0]
        raise LoadError(f"could not download {repo} ({cause}); check the name and the connection") from error
