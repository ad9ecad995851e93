"""The step against mlx-lm and PyTorch."""

import logging
import platform
import sys

import mlx.core as mx
import numpy as np
import pytest

from mlxrunner.cache.prefix import PrefixCache
from mlxrunner.models.plain import PlainModel
from mlxrunner.models.step import Row
from tests.harness import Local, chatml
from tests.sweep import as_numpy, check, load, worst_error
from tests.tiny import CACHE_KINDS, CORE, random_tokens, reference_logits, write_model

linux = pytest.mark.skipif(sys.platform != "linux", reason="the kernels are for Linux")
TOKENS = random_tokens(1, 30)


def all_logits(model, tokens, chunk=1000):
    cache = PrefixCache(model.layout, 1 << 30, model.step_tokens).open([])
    pieces = [tokens[i : i + chunk] for i in range(0, len(tokens), chunk)]
    return np.concatenate([as_numpy(model.step([Row(cache, piece, len(piece))])[0]) for piece in pieces])


@pytest.mark.parametrize("name", [*CORE, "gpt_oss", "gemma4_text", "nemotron_h", "lfm2", "deepseek_v3"])
def test_architecture_matches_mlx_lm_and_batches(name, tmp_path):
    assert check(name, tmp_path) == (sys.platform == "linux", True)


@pytest.mark.parametrize("name", ["mamba", "gemma2", "llama4", "phi3small"])
def test_architecture_that_the_kernels_lack_still_matches(name, tmp_path, caplog):
    with caplog.at_level(logging.INFO):
        assert not check(name, tmp_path)[0]
    assert caplog.text.count("running on plain MLX") == (sys.platform == "linux")


@pytest.mark.parametrize(
    ("quantization", "tolerance"),
    [
        *[({"bits": bits, "group_size": 64}, 0.25) for bits in (2, 3, 4)],
        *[({"bits": bits, "group_size": 64}, 0.005) for bits in (5, 6, 8)],
        ({"bits": 4, "group_size": 32}, 0.25),
        ({"bits": 8, "group_size": 128}, 0.005),
        ({"bits": 4, "group_size": 32, "mode": "mxfp4"}, 0.005),
        ({"bits": 8, "group_size": 32, "mode": "mxfp8"}, 0.005),
        ({"bits": 4, "group_size": 16, "mode": "nvfp4"}, 0.005),
    ],
    ids=str,
)
def test_quantized_checkpoints_load_as_they_are(quantization, tolerance, kernels, tmp_path):
    folder = write_model(tmp_path, "llama", quantization=quantization)
    assert worst_error(load(folder), TOKENS, reference_logits(folder, TOKENS)) < tolerance


@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "glm4_moe_lite"])
@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16, mx.float16], ids=str)
@pytest.mark.parametrize("bits", [4, 8])
def test_quantizing_on_load_equals_mlx_lms_converter(name, dtype, bits, tmp_path):
    from mlx_lm.utils import load_model, quantize_model, save_config, save_model

    source = write_model(tmp_path / "source", name, dtype=dtype)
    model, config = quantize_model(*load_model(source), 64, bits)
    save_model(tmp_path / "converted", model)
    save_config(config, tmp_path / "converted/config.json")
    converted, on_load = load(tmp_path / "converted"), load(source, quantize=bits)
    assert np.array_equal(all_logits(converted, TOKENS), all_logits(on_load, TOKENS))


@linux
@pytest.mark.parametrize("target", ["avx512", "avx2", "portable", "portable-16"])
@pytest.mark.parametrize(
    ("bits", "dtype"), [(0, mx.bfloat16), (0, mx.float16), (4, mx.float32), (8, mx.float32)], ids=str
)
def test_every_instruction_set(target, bits, dtype, tmp_path, monkeypatch):
    import llvmlite.binding as llvm

    needs = {"avx512": "avx512vnni", "avx2": "avx2"}.get(target)
    if needs and (platform.machine() != "x86_64" or not llvm.get_host_cpu_features().get(needs)):
        pytest.skip(f"this processor lacks {needs}")
    monkeypatch.setenv("MLXRUNNER_CPU", target)
    folder = write_model(tmp_path, "llama", dtype=dtype, quantization=bits and {"bits": bits, "group_size": 64})
    model = load(folder)
    assert not isinstance(model, PlainModel)
    assert worst_error(model, TOKENS, reference_logits(folder, TOKENS)) < (0.25 if bits == 4 else 0.02)


@linux
@pytest.mark.parametrize("name", CACHE_KINDS)
@pytest.mark.parametrize("bits", [None, 4])
def test_kernels_give_the_same_bits_whatever_the_chunks_and_threads(name, bits, tiny):
    tokens, folder = random_tokens(2, 700), tiny(name, dtype=mx.bfloat16)
    whole = all_logits(load(folder, quantize=bits, threads=1), tokens)
    model = load(folder, quantize=bits, threads=3)
    for chunk in (1, 7, 130):
        assert np.array_equal(all_logits(model, tokens, chunk), whole)


@pytest.mark.parametrize("bits", [None, 4])
def test_loading_never_holds_the_weights_twice(bits, kernels, tiny):
    folder = tiny(num_hidden_layers=16, intermediate_size=2048)
    size, before = (folder / "model.safetensors").stat().st_size, mx.get_active_memory()
    mx.reset_peak_memory()
    load(folder, quantize=bits)
    assert mx.get_peak_memory() - before < size * (0.4 if bits or (kernels and sys.platform == "linux") else 1.2)


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "glm4_moe_lite"])
def test_eight_bit_cache_is_smaller_and_close(name, kernels, tiny):
    folder = tiny(name, head_dim=64, query_pre_attn_scalar=64) if name != "glm4_moe_lite" else tiny(name)
    model = load(folder, kv_bits=8)
    assert model.layout.token_bytes < 0.55 * load(folder).layout.token_bytes
    assert worst_error(model, TOKENS, reference_logits(folder, TOKENS), np.median) < 0.1  # experts may flip


@pytest.mark.parametrize("sentences", [0, 60])
def test_trained_model_agrees_with_pytorch(sentences, smol_folder, torch_smol):
    tokenizer, reference = torch_smol
    facts = "".join(f"Box {i} holds {i * 7 % 13} pears. " for i in range(sentences))
    prompt = tokenizer.encode(chatml(facts + "Why is the sky blue?"))
    assert (len(prompt) > 256) == bool(sentences)
    job = Local(smol_folder, prefill_chunk=256).run(prompt, 32, top=5)
    expected = reference(prompt + job.tokens)[len(prompt) - 1 :]
    tolerance = 0.1 if sys.platform == "linux" else 0.4  # a GPU computes in the checkpoint's bfloat16
    for row, event in zip(expected, job.events[:32]):
        assert all(abs(row[token] - value) < tolerance for token, value in event.logprob.top)
        assert row[event.logprob.token] > row.max() - tolerance
