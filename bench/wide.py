"""`python -m bench.wide [names]`: features and models that were not tuned for, to find cliffs."""

import contextlib
import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import mlx.core as mx
import psutil
from mlx.utils import tree_flatten

from bench.inputs import BUILD, CODE, chat, document, essay, mlx_model
from bench.peers import Ours
from mlxrunner.client import Runner
from mlxrunner.models.architectures import mlx_lm
from mlxrunner.models.sources import find_checkpoint
from tests.configs import tiny_config

THREADS = psutil.cpu_count(logical=False)
OLLAMA_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "repeat_penalty": 1.1}
_WIDE = {"hidden_size": 2048, "num_hidden_layers": 8, "vocab_size": 151936, "max_position_embeddings": 8192}
_ATTENTION = {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 128}
REAL_SIZES = {
    "qwen3_moe": _ATTENTION | {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    "glm4_moe_lite": {
        **{"num_attention_heads": 20, "num_key_value_heads": 20, "kv_lora_rank": 512, "q_lora_rank": 768},
        **{"qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256, "intermediate_size": 10240},
        **{"n_routed_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 1536},
    },
    "qwen3_5": _ATTENTION
    | {"num_experts": 0, "intermediate_size": 6144, "full_attention_interval": 4, "linear_key_head_dim": 128}
    | {"linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 16},
}


def show(name, value, unit="tok/s"):
    print(f"| {name} | {value:,.{0 if value >= 100 else 2}f} {unit} |", flush=True)


def seconds(action, *args, **options):
    started = time.perf_counter()
    action(*args, **options)
    return time.perf_counter() - started


def serving(model, *flags):
    return contextlib.closing(Ours(model, THREADS, flags))


def interleaved(cases, rounds=5):
    values = [[measure(turn) for measure in cases.values()] for turn in range(rounds)]
    for name, column in zip(cases, zip(*values)):
        show(name, median(column))


def random_model(name):
    """Eight layers of a real model's sizes, in 4 bits, with random codes."""
    import mlx.nn as nn

    if not (folder := BUILD / name).exists():
        config, package = tiny_config(name), mlx_lm(f"models.{name}")
        config.get("text_config", config).update(_WIDE | REAL_SIZES[name])
        model = package.Model(package.ModelArgs.from_dict(json.loads(json.dumps(config))))
        model.set_dtype(mx.bfloat16)
        nn.quantize(model, 64, 4)
        codes, weights = mx.random.randint(0, 2**31, (1_000_003,)).astype(mx.uint32) * 3, {}
        for key, value in tree_flatten(model.parameters()):
            if value.dtype == mx.uint32:
                value = mx.tile(codes, value.size // codes.size + 1)[: value.size].reshape(value.shape)
            elif key.endswith((".scales", ".biases")):
                value = mx.full(value.shape, 0.002 if key.endswith("scales") else -0.015, value.dtype)
            elif key.endswith("gate.weight"):
                value = mx.random.normal(value.shape).astype(value.dtype)
            weights[key] = value
        folder.mkdir(parents=True)
        mx.save_safetensors(str(folder / "model.safetensors"), weights)
        (folder / "config.json").write_text(json.dumps(config | {"quantization": {"bits": 4, "group_size": 64}}))
        shutil.copy(mlx_model("135M", 16) / "tokenizer.json", folder)
    return folder


def speeds(name, model, *flags, length=1000, **cases):
    with serving(model, "--no-drafting", *flags) as peer:
        timings = [peer.complete(document(length + 7 * turn, turn), 1) for turn in range(3)]
        show(f"{name}: prefill", median(timing.prompt_tokens / timing.first for timing in timings))
        cases = {"decode": {}} | cases
        interleaved(
            {f"{name}: {k}": lambda t, o=o: peer.complete(essay(t), 48, **o).decode_rate for k, o in cases.items()}, 3
        )


def models():
    speeds("SmolLM2-360M 16-bit", mlx_model("360M", 16))
    speeds("gpt2 32-bit", "openai-community/gpt2", length=700)
    speeds("1.7B 4-bit, --kv-bits 8", mlx_model("1.7B", 4), "--kv-bits", 8)
    os.environ["MLXRUNNER_CPU"] = "avx2"
    speeds("1.7B 4-bit on the AVX2 kernels", mlx_model("1.7B", 4))
    del os.environ["MLXRUNNER_CPU"]


def architectures():
    for name in REAL_SIZES:
        nucleus = {"top-p alone on 152k tokens": {"temperature": 1, "top_p": 0.9}} if name == "qwen3_5" else {}
        speeds(f"{name}, 8 random layers", random_model(name), **nucleus)


def features():
    story = {"type": "object", "properties": {"essay": {"type": "string", "minLength": 900}}, "required": ["essay"]}
    keys = [f"is_the_{word}_of_this_subject_widely_taught_in_schools" for word in ("history", "theory", "cost", "law")]
    form = {"type": "object", "properties": dict.fromkeys(keys, {"type": "boolean"}), "required": keys}  # noqa: RUF024
    with Runner.spawn(mlx_model("1.7B", 4)) as runner:

        def rate(turn, **options):
            runner.reset_cache()
            runner.generate(essay(turn), num_predict=64, **options)
            return runner.profile.tokens_per_second

        cases = {
            "greedy": {},
            "Ollama's default sampling": OLLAMA_SAMPLING,
            "top 5 log-probabilities": {"top_logprobs": 5},
        }
        cases |= {"JSON Schema, free text": {"format": story}, "JSON Schema, long keys": {"format": form}}
        interleaved({f"1.7B 4-bit: {name}": lambda t, o=o: rate(t, **o) for name, o in cases.items()})


def drafting():
    def rate(runner, prompt):
        runner.reset_cache()
        runner.generate(prompt, num_predict=128)
        return runner.profile.tokens_per_second

    quote = chat(f"Repeat this code exactly.\n{CODE}") + CODE[:20]
    with contextlib.ExitStack() as stack:
        settings = {"no drafting": {"no_drafting": True}, "default": {}, "135M draft": {"draft": mlx_model("135M", 8)}}
        runners = {
            name: stack.enter_context(Runner.spawn(mlx_model("1.7B", 8), **own)) for name, own in settings.items()
        }
        interleaved({f"1.7B 8-bit prose: {name}": lambda t, r=r: rate(r, essay(t)) for name, r in runners.items()})
        interleaved({f"1.7B 8-bit quoting: {name}": lambda _, r=r: rate(r, quote) for name, r in runners.items()}, 2)


def futile_drafting():
    """Nothing repeats at this temperature, and the draft model is slower than its target."""

    def rate(runner, turn):
        runner.generate(essay(turn), num_predict=400, temperature=2, seed=turn, logit_bias={2: -100})
        return runner.profile.tokens_per_second

    settings = {"no drafting": {"no_drafting": True}, "default": {}, "360M draft": {"draft": mlx_model("360M", 16)}}
    with contextlib.ExitStack() as stack:
        runners = {
            name: stack.enter_context(Runner.spawn(mlx_model("135M", 8), **own)) for name, own in settings.items()
        }
        interleaved({f"135M 8-bit noise: {name}": lambda t, r=r: rate(r, t) for name, r in runners.items()}, 9)


def caching():
    with tempfile.TemporaryDirectory() as folder, Runner.spawn(mlx_model("1.7B", 4), cache_dir=folder) as runner:
        prompt = document(2000)
        for name in ("cold", "repeated"):
            show(f"first token of 2,000, {name}", seconds(runner.generate, prompt, num_predict=1), "s")
        runner.save_cache("first", "The weights are hashed once.")
        show("saving those 2,000 tokens", seconds(runner.save_cache, "a", prompt), "s")
        runner.reset_cache()
        show("loading them", seconds(runner.load_cache, "a"), "s")
    for name, model, bits in (("4-bit", mlx_model("1.7B", 4), None), ("with --quantize 4", mlx_model("1.7B", 16), 4)):
        show(
            f"starting 1.7B {name}",
            median(seconds(lambda m=model, b=bits: Runner.spawn(m, quantize=b).close()) for _ in range(3)),
            "s",
        )


def interfaces():
    from tests.test_ollama import Parent

    def rate(generate):
        return lambda turn: 200 / seconds(generate, f"{turn} {essay(turn)}")

    model = mlx_model("135M", 8)
    with (
        tempfile.TemporaryDirectory() as home,
        contextlib.closing(Parent(Path(home), "--no-drafting")) as parent,
        serving(model, "--no-drafting") as peer,
    ):
        parent.create("m", model, "--experimental")
        client, options = Runner.connect(str(peer.http.base_url)), {"num_predict": 200, "repeat_penalty": 1}
        cases = {
            "NDJSON, through the client": lambda prompt: client.generate(prompt, num_predict=200),
            "OpenAI": lambda prompt: peer.complete(prompt, 200),
            "under Ollama": lambda prompt: list(
                parent.client.generate("m", prompt, raw=True, stream=True, options=options)
            ),
        }
        interleaved({f"135M 8-bit: {name}": rate(generate) for name, generate in cases.items()})


def decisions():
    import laya

    from tests.decision_models import write_laya
    from tests.test_scoring import QUESTIONS

    folder = BUILD / "laya" if (BUILD / "laya").exists() else write_laya(BUILD / "laya", trained_encoder=True)
    agent = laya.load(str(folder), device="cpu")
    with Runner.spawn(folder) as runner:
        for length in (30, 400):
            for name, decide in (("mlxrunner", runner.decide), ("laya on PyTorch", agent.predict)):
                time_taken = median(seconds(decide, document(length, turn), QUESTIONS) for turn in range(7))
                show(f"Laya (ModernBERT-base), 3 questions on {length} tokens: {name}", time_taken * 1000, "ms")


def vision():
    import torch
    from transformers import AutoModelForImageTextToText, AutoTokenizer
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    from tests.test_media import circle

    folder = find_checkpoint("HuggingFaceTB/SmolVLM-256M-Instruct", download=True).files["config.json"].parent
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    processor, tokenizer = Idefics3ImageProcessorPil.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)

    def theirs(image):
        pixels = processor([[image]], return_tensors="pt")["pixel_values"]
        ids = tokenizer("User:" + "<image>" * 64 * pixels.shape[1] + "Describe it.\nAssistant:", return_tensors="pt")
        model.generate(**ids, pixel_values=pixels, max_new_tokens=32, min_new_tokens=32, do_sample=False)

    with Runner.spawn(folder) as runner, tempfile.NamedTemporaryFile(suffix=".png") as file:

        def ours(image):
            image.save(file.name)
            message = {"role": "user", "content": "Describe it.", "files": [file.name]}
            runner.chat([message], max_tokens=32, logit_bias={tokenizer.eos_token_id: -100})

        times = [[seconds(run, circle(colour)) for run in (ours, theirs)] for colour in ("red", "green", "blue")]
    for name, column in zip(("mlxrunner", "transformers"), zip(*times)):
        show(f"SmolVLM-256M, a new picture and 32 tokens: {name}", median(column), "s")


if __name__ == "__main__":
    mx.disable_compile()
    for each in (models, architectures, features, drafting, futile_drafting, caching, interfaces, decisions, vision):
        if each.__name__ in sys.argv[1:] or not sys.argv[1:]:
            each()
