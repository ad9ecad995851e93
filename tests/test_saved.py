"""Saved caches, reset and unload."""

import json
import random
import shutil
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from mlxrunner.cache import saved
from mlxrunner.cache.saved import SavedCache, SavedCacheError
from mlxrunner.readout import Readout
from tests.harness import Local, Server, eventually
from tests.tiny import CACHE_KINDS, random_tokens

FIXTURES = Path(__file__).parent / "fixtures"
PROMPT = "The quick brown fox jumps over the lazy dog, and then it does so again."


def save(local, file, tokens):
    events = []
    write = lambda cache: file.save("identity", tokens, cache, local.decoder.prefix)  # noqa: E731
    local.decoder.add(Readout(tokens, {}, events.append, then=write))
    local.finish()
    return events[0]


@pytest.mark.parametrize("name", CACHE_KINDS)
@pytest.mark.parametrize("kv_bits", [None, 8])
def test_a_loaded_cache_continues_as_the_original(name, kv_bits, kernels, tiny, tmp_path):
    local, tokens, file = Local(tiny(name), kv_bits=kv_bits), random_tokens(0, 90), SavedCache(tmp_path, "a")
    save(local, file, tokens)
    for prompt in (tokens, [*tokens, 5, 6]):
        expected = local.run(prompt, top=0)
        local.decoder.reset()
        assert file.load("identity", local.decoder.prefix) == 90
        job = local.run(prompt, top=0)
        assert job.done.cached_tokens >= (82 if prompt is tokens else 90)
        assert job.logprobs == pytest.approx(expected.logprobs, abs=1e-3)


@pytest.mark.parametrize("name", ["gemma3_text", "qwen3_5"])
def test_version_1_files_open(name, kernels):
    """Never write these fixtures again: they stand for what users have stored."""
    with Server(FIXTURES / name, cache_dir=FIXTURES / name) as server:
        cold = server.lines(prompt=PROMPT + " Then", num_predict=1, top_logprobs=1)[0]["logprobs"][0]
        server.post("/v1/cache/reset")
        count = server.post("/v1/cache/load", name="version-1")["tokens"]
        lines = server.lines(prompt=PROMPT + " Then", num_predict=1, top_logprobs=1)
        assert lines[-1]["prompt_eval_cached_count"] == count
        assert lines[0]["logprobs"][0]["logprob"] == pytest.approx(cold["logprob"], abs=0.01 if kernels else 0.2)


def test_over_http_a_file_is_private_and_holds_one_prompt(tiny, tmp_path):
    folder = tmp_path / "caches"
    with Server(tiny(), cache_dir=folder) as server:
        server.complete(PROMPT + " A secret.", num_predict=4)
        assert not folder.exists()
        count = server.runner.save_cache("my notes", PROMPT)
        assert [(path.name, stat.S_IMODE(path.stat().st_mode)) for path in folder.iterdir()] == [
            ("my notes.safetensors", 0o600)
        ]
        server.runner.reset_cache()
        assert server.metric("cache_bytes") == 0
        assert server.runner.load_cache("my notes") == count
        assert server.complete(PROMPT + " A secret.", num_predict=1)[1]["prompt_eval_cached_count"] == count
    for other in ({"model": tiny(seed=1)}, {"model": tiny(), "quantize": 8}):
        with Server(**other, cache_dir=folder) as server:
            refused = server.http.post("/v1/cache/load", json={"name": "my notes"})
            assert refused.status_code == 409
            assert "'my notes' is from another model" in refused.text


@pytest.mark.parametrize("name", ["../x", "/tmp/x", "a/b", "a\\b", "", ".", "..", "a\0", "a\n", "x" * 300])
def test_names_are_never_paths(name, server):
    for route in ("save", "load"):
        assert server.http.post(f"/v1/cache/{route}", json={"name": name, "prompt": "x"}).status_code == 400


def test_damaged_files_are_refused_by_name(tiny, tmp_path):
    local, file, rng = Local(tiny("qwen3_5")), SavedCache(tmp_path, "a"), random.Random(0)
    save(local, file, random_tokens(0, 20))
    whole = file.path.read_bytes()
    header = 8 + int.from_bytes(whole[:8], "little")
    for _ in range(300):
        at = rng.randrange(rng.choice([header - 8, len(whole)]))
        file.path.write_bytes(rng.choice([whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]]))
        with pytest.raises(SavedCacheError, match="'a'"):
            file.load("identity", local.decoder.prefix)


KILLED_SAVE = """
import os, pathlib, sys
from mlxrunner.cache import saved
saved.save_file = lambda tensors, path, metadata: (path.write_bytes(b"half"), os.kill(os.getpid(), 9))
saved.SavedCache(pathlib.Path(sys.argv[1]), "a")._write({}, {})
"""


def test_a_failed_or_killed_save_leaves_the_old_file(tiny, tmp_path, monkeypatch):
    local, file = Local(tiny()), SavedCache(tmp_path, "a")
    save(local, file, [5, 6, 7])
    assert subprocess.run([sys.executable, "-c", KILLED_SAVE, tmp_path]).returncode == -9
    assert len(list(tmp_path.iterdir())) == 2  # the next save clears what the killed one left

    def full_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(saved, "save_file", full_disk)
    assert "No space left" in str(save(local, file, [8, 9]))
    assert list(tmp_path.iterdir()) == [file.path]
    assert file.load("identity", local.decoder.prefix) == 3


@pytest.mark.parametrize("route", ["/v1/unload", "/v1/cache/reset"])
def test_unload_or_reset_during_a_generation_spares_it(route, smol):
    def count():
        return smol.complete("1, 2, 3,", num_predict=100)

    expected = count()[0]
    with ThreadPoolExecutor() as pool:
        running = pool.submit(count)
        eventually(lambda: smol.metric("requests_running") or running.done())
        smol.post(route)
        assert running.result()[0] == expected
    assert (smol.runner.status()["Memory"] == 0) == (route == "/v1/unload")
    assert count()[0] == expected


def test_weights_that_changed_while_unloaded_are_refused(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    with Server(folder) as server:
        server.runner.eject()
        shutil.copy(tiny(seed=1) / "model.safetensors", folder)
        assert "changed on disk" in json.dumps(server.lines(prompt="x"))
