"""Ollama's store in each of its layouts, folders, the Hub, and what is said when a model cannot load."""

import hashlib
import json
import random
import re
import shutil
import subprocess
import sys

import gguf
import mlx.core as mx
import numpy as np
import pytest

from mlxrunner.models.checkpoint import LoadError
from mlxrunner.models.sources import find_checkpoint
from tests.conftest import SMOL, edit_json
from tests.harness import Local, Server
from tests.sweep import load
from tests.test_models import TOKENS, all_logits
from tests.tiny import write_model

MEDIA = "application/vnd.ollama.image."
INT4 = {"bits": 4, "group_size": 64}


class Store:
    def __init__(self, root):
        self.root = root
        (root / "blobs").mkdir(parents=True)

    def blob(self, data, **fields):
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        digest = hashlib.sha256(data).hexdigest()
        (self.root / "blobs" / f"sha256-{digest}").write_bytes(data)
        return {"digest": f"sha256:{digest}", "size": len(data), **fields}

    def tensors(self, name, tensors, metadata=None):
        mx.save_safetensors(str(self.root / "t.safetensors"), tensors, metadata)
        return self.blob((self.root / "t.safetensors").read_bytes(), mediaType=MEDIA + "tensor", name=name)

    def layers(self, folder, layout="current", prefix="", edit=lambda weights: weights):
        config = json.loads((folder / "config.json").read_text())
        quantization = config.pop("quantization", None)  # the store says this per blob
        kind = quantization and quantization.get("mode", f"int{quantization['bits']}")
        metadata = quantization and {"quant_type": kind, "group_size": str(quantization["group_size"])}
        layers, groups = [], {}
        for path in folder.glob("*.json"):
            data = config if path.name == "config.json" else path.read_bytes()
            layers.append(self.blob(data, mediaType=MEDIA + "json", name=prefix.replace(".", "/") + path.name))
        for key, tensor in edit(mx.load(str(folder / "model.safetensors"))).items():
            if layout == "first":
                name = key.replace(".scales", ".weight_scale").replace(".biases", ".weight_qbias")
                layers.append(self.tensors(name, {"data": tensor}))
                continue
            key = prefix + key.replace(".scales", ".weight.scale").replace(".biases", ".weight.bias")
            layer, experts, rest = key.partition(".switch_mlp.")
            own = {key: tensor}
            if experts and layout == "per-expert":
                own = {f"{layer}.experts.{i}.{rest}": tensor[i] for i in range(len(tensor))}
            elif experts and layout == "stacked":
                own = {f"{layer}.experts.{rest}": tensor}
            groups.setdefault(f"{layer}.experts" if experts else re.sub(r"(?<=weight)\..*", "", key), {}).update(own)
        return layers + [self.tensors(name, own, metadata) for name, own in groups.items()]

    def manifest(self, layers, path="manifests/registry.ollama.ai/library/tiny/latest", **config):
        manifest = {"config": self.blob({"model_format": "safetensors", **config}), "layers": layers}
        if path.startswith("manifests-v2"):
            other = self.blob({"layers": []}, runner="llamacpp", format="gguf")
            manifest = {"manifests": [other, self.blob(manifest, runner="mlx", format="safetensors")]}
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(json.dumps(manifest))
        return self.root / path


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    return Store(tmp_path / "store")


@pytest.mark.parametrize("layout", ["first", "current", "per-expert", "stacked"])
@pytest.mark.parametrize("quantization", [None, INT4, {"bits": 4, "group_size": 32, "mode": "mxfp4"}], ids=str)
@pytest.mark.parametrize("name", ["qwen3_moe", "glm4_moe_lite"])
def test_store_layouts_give_the_folders_logits(name, quantization, layout, store, tmp_path):
    folder = write_model(tmp_path / "model", name, quantization=quantization)
    store.manifest(store.layers(folder, layout))
    assert np.array_equal(all_logits(load("tiny"), TOKENS), all_logits(load(folder), TOKENS))


def test_a_global_scale_multiplies_the_output(store, tmp_path, kernels):
    folder = write_model(tmp_path / "model", "llama", quantization={"bits": 4, "group_size": 16, "mode": "nvfp4"})
    edit_json(folder / "config.json", tie_word_embeddings=False)

    def with_head(weights):
        head = {f"lm_head.{part}": weights[f"model.embed_tokens.{part}"] for part in ("weight", "scales")}
        return weights | head | {"lm_head.weight.global_scale": mx.array(0.5)}

    store.manifest(store.layers(folder, edit=with_head))
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert np.allclose(all_logits(load("tiny"), TOKENS), all_logits(load(folder), TOKENS) / 2, atol=1e-5)


@pytest.mark.parametrize(
    ("path", "names"),
    [
        ("manifests/registry.ollama.ai/library/Tiny/latest", ["tiny", "TINY:Latest", "ollama.com/library/tiny"]),
        ("manifests/hf.co/me/tiny/q4", ["hf.co/me/tiny:Q4"]),
        ("manifests-v2/ollama.com/me/tiny/1b", ["me/tiny:1b"]),
        ("manifests-v2/host%3A5000/me/tiny/latest", ["host:5000/me/tiny"]),
    ],
)
def test_store_names(path, names, store, tiny):
    store.manifest(store.layers(tiny()), path)
    for name in names:
        assert find_checkpoint(name, download=False).config["model_type"] == "llama"


def test_the_linux_services_store_is_found(store, tiny, monkeypatch, tmp_path):
    store.manifest(store.layers(tiny()))
    monkeypatch.delenv("OLLAMA_MODELS")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr("mlxrunner.models.store._SERVICE_STORES", [str(store.root)])
    assert find_checkpoint("tiny", download=False).tensor_files


def test_glm_generates_from_a_manifest_and_skips_its_prediction_head(store, tiny, caplog):
    head = {"model.layers.4.eh_proj.weight": mx.zeros((4, 4))}
    store.manifest(store.layers(tiny("glm4_moe_lite"), "per-expert", edit=lambda weights: weights | head))
    with caplog.at_level("INFO"):
        assert Local("tiny").run([5, 6]).tokens == Local(tiny("glm4_moe_lite")).run([5, 6]).tokens
    assert "skipping 1 tensors" in caplog.text


def test_a_downloaded_model_loads_offline(smol_folder, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with Server(SMOL) as server:
        assert "Paris" in server.complete("The capital of France is", num_predict=3)[0]


def breakages():
    def unknown(store, folder):
        (folder / "custom.py").write_text("raise SystemExit('shipped code ran')")
        edit_json(folder / "config.json", model_type="novel", model_file="custom.py")
        return folder

    def blob(change):
        def apply(store, folder):
            layers = store.layers(folder)
            store.manifest(layers)
            change(store.root / "blobs" / layers[-1]["digest"].replace(":", "-"))
            return "tiny"

        return apply

    def gguf_manifest(store, folder):
        store.manifest([store.blob(b"GGUF", mediaType=MEDIA + "model")])
        return "tiny"

    def gguf_file(store, folder):
        writer = gguf.GGUFWriter(folder / "m.gguf", "llama")
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        return folder / "m.gguf"

    def mistyped(store, folder):
        edit_json(folder / "config.json", hidden_size="64")
        return folder

    def cut_folder(store, folder):
        (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-9])
        return folder

    return [
        (unknown, "architecture 'novel' .* use another model"),
        (blob(lambda path: path.unlink()), "is missing; pull or create tiny again"),
        (blob(lambda path: path.write_bytes(b"x")), "is cut off .* pull or create tiny again"),
        (gguf_manifest, "GGUF model; use its safetensors"),
        (gguf_file, "GGUF language model; use its safetensors"),
        (mistyped, 'hidden_size is "64"; make it a whole number'),
        (cut_folder, "cut off or damaged .* download or export"),
        (lambda *_: "nobody/nothing", "is not a folder.* check the name"),
    ]


@pytest.mark.parametrize(("damage", "message"), breakages())
def test_a_model_that_cannot_load_ends_with_one_line(damage, message, store, tiny, tmp_path):
    name = damage(store, shutil.copytree(tiny(), tmp_path / "model"))
    command = [sys.executable, "-m", "mlxrunner", "runner", "--mlx-engine", "--model", name, "--port", "0"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert re.fullmatch(f"Error: .*{message}.*\n", result.stderr)


def test_files_saved_on_windows_load_the_same(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "modèle 1")
    for path in folder.glob("*.json"):
        text = json.dumps(json.loads(path.read_text()), indent=2, ensure_ascii=False)
        path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert Local(folder).run([5, 6]).text == Local(tiny()).run([5, 6]).text


def mutated(value, rng):
    """A JSON value with one part replaced by something else."""
    odd = [None, True, -1, 0, 2**63, 1e308, 0.5, "", "../../x", "\0", "é" * 300, [], {}, [[]], [None], {"": {}}]
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.15:
        return rng.choice(odd)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy = value.copy()
    copy[key] = mutated(value[key], rng)
    return copy


def test_fuzzed_manifests_and_names_load_or_fail_with_a_cause(store, tiny):
    layers = store.layers(tiny())
    path, rng, refused = store.manifest(layers[:6]), random.Random(0), 0
    manifest = json.loads(path.read_text())
    for _ in range(400):
        path.write_text(json.dumps(mutated(manifest, rng)))
        name = "".join(rng.choices(["..", "/", ":", "tiny", "library", "sha256-", "\0", "~", "é" * 99], k=4))
        for each in ("tiny", name):
            try:
                checkpoint = find_checkpoint(each, download=False)
                assert all(file.parent == store.root / "blobs" for file in checkpoint.tensor_files)
            except LoadError:
                refused += 1
    assert 400 < refused < 800
