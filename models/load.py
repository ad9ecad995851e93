"""Turns a checkpoint into a model that steps, on the fastest path that the device has."""

import logging
import os
import resource
import sys
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from mlxrunner.models.architectures import build_model
from mlxrunner.models.checkpoint import Checkpoint, LoadError
from mlxrunner.models.dflash import with_dflash
from mlxrunner.models.layers import Network
from mlxrunner.models.media.prompt import media_kinds
from mlxrunner.models.plain import PlainModel
from mlxrunner.models.step import Model

log = logging.getLogger(__name__)

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "model_max_length", "n_ctx")
_CONTEXT_WHEN_UNSTATED = 32768
_LEARNED_POSITIONS = ("gpt2", "gpt_bigcode")


@dataclass(frozen=True)
class LoadOptions:
    quantize: int | None = None
    kv_bits: int | None = None
    step_tokens: int = 2048
    threads: int | None = None


def context_length(checkpoint: Checkpoint, asked: int | None = None) -> int:
    own = int(checkpoint.setting(*_CONTEXT_KEYS) or _CONTEXT_WHEN_UNSTATED)
    learned = checkpoint.config.get("model_type") in _LEARNED_POSITIONS
    if asked and asked > own and learned:
        raise LoadError(
            f"--context {asked} is past the {own} positions that {checkpoint.name} has a table for; lower it"
        )
    return asked or own


def uses_kernels() -> bool:
    wanted = os.environ.get("MLXRUNNER_KERNELS", "").lower() != "off"
    return wanted and sys.platform == "linux" and mx.default_device() == mx.cpu


def prepare_process() -> None:
    # Lazy weights keep their files open, and Ollama's store has a file per tensor.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 10240 if hard < 0 else min(hard, 65536)), hard))
    if mx.default_device() == mx.cpu:
        mx.disable_compile()  # on a CPU it needs a C++ compiler at run time


def load_network(checkpoint: Checkpoint, options: LoadOptions, dflash: Checkpoint | None = None) -> Network:
    prepare_process()
    checkpoint.check_unchanged()
    module = build_model(checkpoint, options.quantize)
    if dflash:
        module = with_dflash(module, checkpoint, dflash, options.quantize)
    return Network(module, options.kv_bits, checkpoint.setting("hidden_size") if media_kinds(checkpoint) else 0)


def load_shard(checkpoint: Checkpoint, options: LoadOptions, group: Any) -> Network:
    """This rank's part of each layer."""
    prepare_process()
    module, ranks = build_model(checkpoint, options.quantize), group.size()
    refusal = f"{checkpoint.name} cannot be split over {ranks} ranks"
    if not hasattr(module, "shard"):
        raise LoadError(f"{refusal}: mlx-lm has no tensor sharding for its architecture; run it on one machine")
    for key in ("num_attention_heads", "num_key_value_heads"):
        if (checkpoint.setting(key) or 0) % ranks:
            raise LoadError(f"{refusal}: its {key} is {checkpoint.setting(key)}; use a number that divides that")
    try:
        module.shard(group)
        return Network(module, options.kv_bits)
    except ValueError as error:
        raise LoadError(f"{refusal} ({error}); use another number") from error


def load_model(checkpoint: Checkpoint, options: LoadOptions) -> Model:
    return stepper(load_network(checkpoint, options), options)


def stepper(network: Network, options: LoadOptions) -> Model:
    if uses_kernels():
        from mlxrunner.models.cpu.graph import Unsupported
        from mlxrunner.models.cpu.model import KernelModel

        try:
            return KernelModel(network, options.step_tokens, options.threads)
        except Unsupported as reason:
            log.warning("running on plain MLX, which is slow on a CPU; the kernels do not cover this model: %s", reason)
    return PlainModel(network, options.step_tokens)
