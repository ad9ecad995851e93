"""Where a checkpoint and mlx-lm's model for it need help to fit."""

import json
import re
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx

from mlxrunner.models.checkpoint import Checkpoint, Weights


def text_part(checkpoint: Checkpoint) -> Checkpoint:
    """SmolVLM's is a Llama, under other names."""
    outer = {key: value for key, value in checkpoint.config.items() if key in ("quantization", "tie_word_embeddings")}
    config = {"model_type": "llama"} | outer | checkpoint.config["text_config"]

    def read_weights() -> Weights:
        renamed = {
            re.sub(r"^(model\.text_model|language_model)\.", "model.", key).replace("model.lm_head", "lm_head"): array
            for key, array in checkpoint.read_weights().items()
        }
        return {key: array for key, array in renamed.items() if not re.search(r"vision_model\.|connector\.", key)}

    return replace(checkpoint, files={"config.json": json.dumps(config).encode()}, read_weights=read_weights)


def keep_sparse_attention_causal(model: Any) -> None:
    """mlx-lm adds a mask of booleans to these layers' scores, which hides nothing: a prompt would see its future."""

    def attend(original: Any, *args: mx.array, mask: mx.array | None, **options: Any) -> Any:
        return original(
            *args, mask=None if mask is None else mx.where(mask, 0, -mx.inf).astype(args[0].dtype), **options
        )

    for layer in model.layers:
        layer.self_attn._block_sparse_attention = partial(attend, layer.self_attn._block_sparse_attention)


def stack_expert_companions(weights: Weights) -> None:
    """mlx-lm stacks per-expert weights, but in some architectures not the scales and biases that go with them."""
    for key in [key for key in weights if ".experts.0." in key]:
        stacked = key.replace(".experts.0.", ".switch_mlp.")
        if (weight := weights.get(stacked.rpartition(".")[0] + ".weight")) is not None:
            names = (key.replace(".experts.0.", f".experts.{i}.") for i in range(len(weight)))
            weights[stacked] = mx.stack([weights.pop(name) for name in names])
