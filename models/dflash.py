"""DFlash and DFlash 2 block drafts, in their published checkpoint format.

The draft's context is made from the target's hidden states, position by position. So it is cached as extra layers of
the target's own cache, and is batched, rewound, shared and saved with it.
"""

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxrunner.models.architectures import Module, fill, mlx_lm, tap
from mlxrunner.models.checkpoint import Checkpoint, LoadError
from mlxrunner.models.step import TokenFunction
from mlxrunner.models.tokenwise import Backend, Reach, TokenwiseLayer

MOST_BLOCK_TOKENS = 128  # in one pass, over all sequences


def is_dflash(checkpoint: Checkpoint) -> bool:
    return "dflash_config" in checkpoint.config


class _Convolution(nn.Module):  # type: ignore[misc]
    """DFlash 2 mixes each token with those just before it, on the way into a sublayer and on the way out."""

    def __init__(self, width: int, taps: int, group: int) -> None:
        super().__init__()
        self.base_kernel = mx.zeros((2, taps, width))
        self.kernel_projection = nn.Linear(width, 2 * taps * width // group, bias=False)

    def around(self, sublayer: Any, x: mx.array, backend: Backend) -> mx.array:
        taps = self.base_kernel.shape[1]
        changes = self.kernel_projection(x).reshape(len(x), 2, taps, -1, 1)
        kernels = (changes + self.base_kernel.reshape(*changes.shape[1:4], -1)).reshape(len(x), 2, taps, -1)

        def mix(side: int, x: mx.array) -> mx.array:
            total: mx.array = kernels[:, side, :1] * x
            for distance in range(1, taps):
                total = total + kernels[:, side, distance : distance + 1] * backend.earlier(x, distance)
            return total.astype(x.dtype)

        return mix(1, sublayer(mix(0, x)))


class _Attention(nn.Module):  # type: ignore[misc]
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        width, head = config["hidden_size"], config["head_dim"]
        queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
        self.q_proj, self.o_proj = nn.Linear(width, queries, bias=False), nn.Linear(queries, width, bias=False)
        self.k_proj, self.v_proj = nn.Linear(width, keys, bias=False), nn.Linear(width, keys, bias=False)
        self.q_norm, self.k_norm = (nn.RMSNorm(head, config["rms_norm_eps"]) for _ in range(2))
        scaling = config.get("rope_parameters") or config.get("rope_scaling")
        base = config.get("rope_theta") or (scaling or {}).get("rope_theta", 10000.0)
        interleaved = bool(config.get("rope_interleaved"))
        self.rope = mlx_lm("models.rope_utils").initialize_rope(
            head, base, interleaved, scaling, config.get("max_position_embeddings")
        )

    def _heads(self, x: mx.array) -> mx.array:
        return x.reshape(*x.shape[:2], -1, self.q_norm.weight.size).swapaxes(1, 2)

    def keys_and_values(self, x: mx.array, offset: Any) -> tuple[mx.array, mx.array]:
        return self.rope(self.k_norm(self._heads(self.k_proj(x))), offset=offset), self._heads(self.v_proj(x))

    def __call__(self, x: mx.array, cache: TokenwiseLayer, reach: Reach) -> Any:
        queries = self.rope(self.q_norm(self._heads(self.q_proj(x))), offset=cache.offset)
        return self.o_proj(cache.attend(queries, *self.keys_and_values(x, cache.offset), reach).reshape(len(x), 1, -1))


class _Layer(nn.Module):  # type: ignore[misc]
    def __init__(self, config: dict[str, Any], kind: str) -> None:
        super().__init__()
        if kind not in ("full_attention", "sliding_attention"):
            raise ValueError(f"unknown layer type {kind!r}")
        width, sliding = config["hidden_size"], kind == "sliding_attention"
        causal = next((config[key] for key in ("is_causal", "causal") if config.get(key) is not None), sliding)
        self.window, self.causal = int(config["sliding_window"]) if sliding else None, causal
        self.self_attn = _Attention(config)
        self.mlp = mlx_lm("models.qwen3").MLP(width, config["intermediate_size"])
        self.input_layernorm, self.post_attention_layernorm = (
            nn.RMSNorm(width, config["rms_norm_eps"]) for _ in range(2)
        )
        if taps := config.get("conv_kernel_size"):
            self.attention_conv, self.mlp_conv = (
                _Convolution(width, taps, config["conv_group_size"]) for _ in range(2)
            )

    def __call__(self, x: mx.array, cache: TokenwiseLayer) -> mx.array:
        def attention(x: mx.array) -> Any:
            return self.self_attn(x, cache, Reach(self.window, self.causal))

        for norm, name, sublayer in (
            (self.input_layernorm, "attention_conv", attention),
            (self.post_attention_layernorm, "mlp_conv", self.mlp),
        ):
            x = x + (self[name].around(sublayer, norm(x), cache.backend) if name in self else sublayer(norm(x)))
        return x


class _Selector(nn.Module):  # type: ignore[misc]
    """DFlash 2 scores a candidate by how well it follows the token chosen before it."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.predecessor_codebook, self.successor_codebook = (
            mx.zeros((config["vocab_size"], config["selector_rank"])) for _ in range(2)
        )
        self.hidden_projection = nn.Linear(config["hidden_size"], config["selector_rank"], bias=False)


class Draft(nn.Module):  # type: ignore[misc]
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        width = config["hidden_size"]
        self.fc = nn.Linear(len(config["target_layer_ids"]) * width, width, bias=False)
        self.hidden_norm, self.norm = (nn.RMSNorm(width, config["rms_norm_eps"]) for _ in range(2))
        kinds = config.get("layer_types") or ["full_attention"] * config["num_hidden_layers"]
        self.layers = [_Layer(config, kind) for kind in kinds]
        if config.get("selector_rank"):
            self.candidate_selector = _Selector(config)


class DraftedModel(nn.Module):  # type: ignore[misc]
    """A target that also writes its draft's context. `side_function` is the draft's pass over a block."""

    def __init__(self, target: Module, draft: Draft, config: dict[str, Any]) -> None:
        super().__init__()
        self.language_model, self.draft = target, draft
        # Plain attributes: Module would take containers for parameters.
        self.__dict__.update(config=config, _taps={}, side_function=TokenFunction(self.block, (0,), MOST_BLOCK_TOKENS))
        for index in set(config["target_layer_ids"]):
            tap(target.layers[index], lambda output, index=index: self._record(index, output))  # type: ignore[misc]

    def _record(self, index: int, output: Any) -> Any:
        self._taps[index] = output[0] if isinstance(output, tuple) else output
        return output

    def make_cache(self) -> list[Any]:
        caches = mlx_lm("models.cache")
        windows = [layer.window for layer in self.draft.layers]
        own = [caches.RotatingKVCache(window) if window else caches.KVCache() for window in windows]
        return [*caches.make_prompt_cache(self.language_model), *own]

    def __call__(self, tokens: mx.array, cache: list[Any]) -> Any:
        count = len(self.draft.layers)
        logits = self.language_model(tokens, cache=cache[:-count])
        taps = mx.concatenate([self._taps[index] for index in self.config["target_layer_ids"]], axis=-1)
        self._taps.clear()
        context = self.draft.hidden_norm(self.draft.fc(taps))
        for layer, own in zip(self.draft.layers, cache[-count:]):
            own.update_and_fetch(*layer.self_attn.keys_and_values(context, own.offset))
        return logits

    def block(self, caches: list[TokenwiseLayer], _positions: mx.array, ids: mx.array) -> list[mx.array]:
        """Each token's logits for its own position; with a selector, also its hidden state as the selector sees it."""
        config, modules = self.config, dict(self.language_model.named_modules())
        path = min((path for path in modules if path.split(".")[-1] == "embed_tokens"), key=len)
        embedding, trunk = modules[path], modules[path.rpartition(".")[0]]
        head = next(
            (module for path, module in modules.items() if path.split(".")[-1] == "lm_head"), embedding.as_linear
        )
        scale = getattr(embedding, "embed_scale", getattr(trunk, "embed_scale", 1.0))
        x = embedding(ids) * (scale * config.get("input_embedding_scale", 1.0))
        for layer, cache in zip(self.draft.layers, caches[-len(self.draft.layers) :]):
            x = layer(x, cache)
        x = self.draft.norm(x)
        logits = head(x) * config.get("output_multiplier", 1.0)
        if cap := config.get("final_logit_softcapping"):
            logits = mx.tanh(logits / cap) * cap
        return (
            [logits, self.draft.candidate_selector.hidden_projection(x)]
            if "candidate_selector" in self.draft
            else [logits]
        )


def with_dflash(target: Module, of: Checkpoint, checkpoint: Checkpoint, quantize: int | None) -> DraftedModel:
    config = checkpoint.config | checkpoint.config["dflash_config"]
    try:
        fits = (config["hidden_size"], config["num_target_layers"]) == (of.setting("hidden_size"), len(target.layers))
        if (
            not fits
            or config["vocab_size"] != of.setting("vocab_size")
            or not 0 <= config["mask_token_id"] < config["vocab_size"]
        ):
            raise LoadError(
                f"{checkpoint.name} was trained for another model than {of.name}; use the draft made for it"
            )
        draft = fill(Draft(config), checkpoint.read_weights(), checkpoint, quantize)
        return DraftedModel(target, draft, config)
    except (KeyError, TypeError, ValueError, IndexError) as error:
        raise LoadError(
            f"config.json of {checkpoint.name} is not a DFlash config that is implemented: {error!r}"
        ) from error
