"""Laya and xDecision decision models: a ModernBERT encoder under a decision head and an act head.

Attribute names follow the checkpoint's tensor names. Tokens each form a row: see tokenwise.py.
"""

import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlxrunner.cache.layout import AttentionLayer, Layout, Part
from mlxrunner.cache.ledger import Ledger
from mlxrunner.cache.sequence import SequenceCache
from mlxrunner.models.architectures import Module, fill, materialise
from mlxrunner.models.checkpoint import Checkpoint, LoadError
from mlxrunner.models.load import LoadOptions, prepare_process, uses_kernels
from mlxrunner.models.ragged import plain_function
from mlxrunner.models.step import Compiled, TokenFunction, Tokens
from mlxrunner.models.tokenwise import Reach, TokenwiseLayer

AGENT_CONFIG = "rl_agent_config.json"
_PASS_TOKENS = {"kernels": 1024, "plain": 8192}


def _group(**members: Any) -> Module:
    group = nn.Module()
    for name, member in members.items():
        setattr(group, name, member)
    return group


def _heads(x: mx.array, count: int) -> list[mx.array]:
    """[tokens, 1, 3 * width] to queries, keys and values, each [tokens, count, 1, width / count]."""
    return [part.reshape(len(x), count, 1, -1) for part in mx.split(x, 3, axis=-1)]


class _EncoderLayer(nn.Module):  # type: ignore[misc]
    def __init__(self, config: dict[str, Any], index: int) -> None:
        super().__init__()
        width, inner = config["hidden_size"], config["intermediate_size"]
        every = config.get("global_attn_every_n_layers", 3)
        kinds = config.get("layer_types")
        local = kinds[index] == "sliding_attention" if kinds else index % every != 0
        rope = config.get("rope_parameters") or {}
        rope = rope.get("sliding_attention" if local else "full_attention") or rope
        if rope.get("rope_type", "default") != "default" or config.get("rope_scaling"):
            raise LoadError("the encoder uses scaled RoPE, which is not implemented")
        stated = config.get("local_rope_theta", 10000.0) if local else config.get("global_rope_theta", 160000.0)
        self._base = float(rope.get("rope_theta") or stated)
        self._window = config.get("local_attention", 128) // 2 + 1 if local else None
        self._count = config["num_attention_heads"]
        bias, mlp_bias = config.get("attention_bias", False), config.get("mlp_bias", False)
        self.attn_norm = _norm(config) if index else nn.Identity()
        self.attn = _group(Wqkv=nn.Linear(width, 3 * width, bias), Wo=nn.Linear(width, width, bias))
        self.mlp_norm = _norm(config)
        self.mlp = _group(Wi=nn.Linear(width, 2 * inner, mlp_bias), Wo=nn.Linear(inner, width, mlp_bias))

    def __call__(self, x: mx.array, cache: TokenwiseLayer) -> mx.array:
        queries, keys, values = _heads(self.attn.Wqkv(self.attn_norm(x)), self._count)
        queries, keys = (
            mx.fast.rope(a, a.shape[-1], traditional=False, base=self._base, scale=1.0, offset=cache.offset)
            for a in (queries, keys)
        )
        x = x + self.attn.Wo(cache.attend(queries, keys, values, Reach(self._window, causal=False)).reshape(x.shape))
        inner, gate = mx.split(self.mlp.Wi(self.mlp_norm(x)), 2, axis=-1)
        result: mx.array = x + self.mlp.Wo(nn.gelu(inner) * gate)
        return result


def _norm(config: dict[str, Any]) -> Module:
    return nn.LayerNorm(config["hidden_size"], config.get("norm_eps", 1e-5), bias=config.get("norm_bias", False))


class _HeadLayer(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int) -> None:
        super().__init__()
        self.self_attn = _group(in_proj=nn.Linear(width, 3 * width), out_proj=nn.Linear(width, width))
        self.linear1, self.linear2 = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)

    def __call__(self, x: mx.array, cache: TokenwiseLayer) -> mx.array:
        queries, keys, values = _heads(self.self_attn.in_proj(self.norm1(x)), max(1, x.shape[-1] // 64))
        x = x + self.self_attn.out_proj(cache.attend(queries, keys, values, Reach(causal=False)).reshape(x.shape))
        result: mx.array = x + self.linear2(nn.relu(self.linear1(self.norm2(x))))
        return result


class _Network(nn.Module):  # type: ignore[misc]
    def __init__(self, encoder: dict[str, Any], agent: dict[str, Any]) -> None:
        super().__init__()
        width = encoder["hidden_size"]
        self.encoder = _group(
            embeddings=_group(tok_embeddings=nn.Embedding(encoder["vocab_size"], width), norm=_norm(encoder)),
            layers=[_EncoderLayer(encoder, i) for i in range(encoder["num_hidden_layers"])],
            final_norm=_norm(encoder),
        )
        self.type_emb = nn.Embedding(3, width)
        self.head = _group(layers=[_HeadLayer(width) for _ in range(agent["head_layers"])])
        self.scorer = [nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, 1)]

    def __call__(
        self, caches: list[TokenwiseLayer], _positions: mx.array, ids: mx.array, kinds: mx.array
    ) -> list[mx.array]:
        """A layer's keys are needed only within it, so the encoder's layers share one cache and the head's another."""
        x = self.encoder.embeddings.norm(self.encoder.embeddings.tok_embeddings(ids))
        for layer in self.encoder.layers:
            x = layer(x, caches[0])
        x = self.encoder.final_norm(x) + self.type_emb(kinds)
        for layer in self.head.layers:
            x = layer(x, caches[1])
        score = x
        for layer in self.scorer:
            score = layer(score)
        return [score.astype(mx.float32), x.astype(mx.float32)]


class Item(NamedTuple):
    """One question, laid out."""

    ids: list[int]
    markers: list[int]  # the position of each option
    kind: int


class Verdict(NamedTuple):
    logits: list[float]  # one per option
    act_probability: float


class DecisionModel:
    def __init__(self, checkpoint: Checkpoint, options: LoadOptions, precision: str) -> None:
        prepare_process()
        checkpoint.check_unchanged()
        encoder, agent = checkpoint.json("encoder/config.json"), checkpoint.json(AGENT_CONFIG)
        if encoder.get("model_type") != "modernbert" or encoder.get("hidden_activation", "gelu") != "gelu":
            raise LoadError(f"the encoder of {checkpoint.name} is not a ModernBERT with GELU, the one kind implemented")
        kernels = uses_kernels()
        dtype = mx.float32 if precision == "float32" or mx.default_device() == mx.cpu else mx.float16
        if dtype == mx.float32:
            os.environ["MLX_ENABLE_TF32"] = "0"  # read at the first matrix product
        weights = {key.replace("in_proj_", "in_proj."): array for key, array in checkpoint.read_weights().items()}
        try:
            network = _Network(encoder, agent)
            self._act = [
                np.array(weights.pop(f"act_head.{key}").astype(mx.float32))
                for key in ("0.weight", "0.bias", "2.weight", "2.bias")
            ]
        except KeyError as error:
            raise LoadError(f"{checkpoint.name} lacks {error}; {checkpoint.remedy}") from error
        weights.pop("temperature", None)  # the config's temperatures rule
        # The kernels widen weights as they read them, so there they stay as stored.
        fill(
            network,
            weights if kernels else {k: w.astype(dtype) for k, w in weights.items()},
            checkpoint,
            options.quantize,
        )

        width = encoder["hidden_size"]
        parts = [Part(count, width // count, dtype) for count in (encoder["num_attention_heads"], max(1, width // 64))]
        self._layout = Layout(tuple(AttentionLayer((part, part)) for part in parts), paged=kernels)
        self.pass_tokens = max(_PASS_TOKENS["kernels" if kernels else "plain"], agent.get("max_len", 512))
        function = TokenFunction(network, (0, 0), self.pass_tokens)
        self._run: Compiled
        if kernels:
            from mlxrunner.models.cpu.replay import Machine

            machine = Machine(options.threads)
            (self._run,) = machine.compile(network, self._layout.layers, [function])
            self.nbytes, self.description = machine.nbytes, machine.description
        else:
            self._run, self.nbytes = plain_function(function), materialise(network)
            self.description = f"MLX, {precision}"

    def judge(self, items: Sequence[Item]) -> list[Verdict]:
        """One pass over at most `pass_tokens` tokens."""
        runs = []
        for item in items:
            cache = SequenceCache(self._layout, Ledger(0), len(item.ids))
            cache.prepare(len(item.ids))
            runs.append(Tokens(cache, 0, [item.ids, [item.kind] * len(item.ids)], [0, *item.markers]))
        scores, hidden = map(np.asarray, self._run(runs))
        verdicts, row = [], 0
        for item in items:
            logits = scores[row + 1 : row + 1 + len(item.markers), 0].astype(np.float64)
            verdicts.append(Verdict(logits.tolist(), self._act_probability(hidden[row], logits)))
            row += 1 + len(item.markers)
        return verdicts

    def _act_probability(self, first: Any, logits: Any) -> float:
        probabilities, count = softmax(logits), max(2, len(logits))
        top, second = [*sorted(probabilities, reverse=True), 0.0][:2]
        entropy = -(probabilities * np.log(probabilities.clip(1e-9))).sum() / math.log(count)
        inner = self._act[0] @ np.array([*first, top, top - second, entropy, count / 255], np.float32) + self._act[1]
        return float(softmax(self._act[2] @ np.asarray(nn.gelu(mx.array(inner))) + self._act[3])[0])


def softmax(logits: Any) -> Any:
    """In float64."""
    weights = np.exp(np.asarray(logits, np.float64) - np.max(logits))
    return weights / weights.sum()
