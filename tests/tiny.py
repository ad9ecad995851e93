"""Tiny random models in the real file format, and mlx-lm's answers for them."""

import importlib
import json
from functools import cache

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import tokenizers
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model

from tests.configs import VOCAB, tiny_config

CORE = ["llama", "qwen3", "qwen3_moe", "glm4_moe_lite", "gemma3_text", "qwen3_5", "gpt2"]
CACHE_KINDS = ["llama", "gemma3_text", "glm4_moe_lite", "qwen3_5"]  # full, sliding, latent, recurrent
CONTROLS = ["<s>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }} Use <tool_call>.<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for tool_call in m.tool_calls %}<tool_call>{{ tool_call.name }}{{ tool_call.function | tojson }}</tool_call>"
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% if enable_thinking %}<think>\n{% endif %}{% endif %}"
)


@cache
def tokenizer_json():
    """Byte-level, with a few merges, a BOS, and thinking markers."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    merges = [(a, b) for a in "Ġtaeio" for b in "thensrdl"]
    pieces = [*CONTROLS, *alphabet, *(a + b for a, b in merges)]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.add_special_tokens(CONTROLS)
    tokenizer.add_tokens(["<think>", "</think>"])
    assert tokenizer.get_vocab_size() < VOCAB
    return tokenizer.to_str()


def randomize(model, seed):
    """Every parameter differs from its initial constant, so that none can be dropped unnoticed."""
    rng, weights = np.random.RandomState(seed), []  # the legacy generator is frozen across NumPy releases
    for key, value in sorted(tree_flatten(model.parameters()), key=lambda pair: pair[0]):
        if mx.issubdtype(value.dtype, mx.floating):
            noise = rng.standard_normal(value.shape).astype(np.float32)
            if value.ndim > 1:
                value = mx.array(noise * np.float32(0.2 if "embed_tokens" in key else max(value.shape[-1], 8) ** -0.5))
            else:
                value = mx.array(noise) * 0.1 + (value if value.size and value.min() == value.max() else 0)
        weights.append((key, value))
    model.load_weights(weights)


def write_model(folder, architecture, *, seed=0, dtype=mx.float32, quantization=None, **changes):
    config = tiny_config(architecture) | changes
    module = importlib.import_module(f"mlx_lm.models.{architecture}")
    model = module.Model(module.ModelArgs.from_dict(json.loads(json.dumps(config))))
    randomize(model, seed)
    model.set_dtype(dtype)
    if quantization:
        group = quantization["group_size"]
        fits = lambda _, m: hasattr(m, "to_quantized") and m.weight.shape[-1] % max(group, 32) == 0  # noqa: E731
        nn.quantize(model, **quantization, class_predicate=fits)
        config["quantization"] = quantization
    folder.mkdir(parents=True, exist_ok=True)
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(model.parameters())))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(tokenizer_json())
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "chat_template": TEMPLATE}))
    return folder


def reference_logits(folder, tokens):
    """[tokens, vocabulary] from mlx-lm's own loader and caches, in float32, decoding one token at a time."""
    model, _ = load_model(folder)
    model.set_dtype(mx.float32)
    caches = make_prompt_cache(model)
    return np.concatenate(
        [np.array(model(mx.array([[token]]), cache=caches)[0].astype(mx.float32)) for token in tokens]
    )


def random_tokens(seed, count):
    return np.random.RandomState(seed).randint(len(CONTROLS), 300, count).tolist()
