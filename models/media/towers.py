"""A model's vision and audio parts, from mlx-vlm. Its language model stays unloaded: the one step runs that."""

import copy
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_vlm import utils

from mlxrunner.models.architectures import Module, fill, materialise
from mlxrunner.models.checkpoint import Checkpoint
from mlxrunner.models.load import uses_kernels
from mlxrunner.models.media.intake import Intake
from mlxrunner.models.media.prompt import Medium


class Towers:
    def __init__(self, checkpoint: Checkpoint, intake: Intake, threads: int | None) -> None:
        checkpoint.check_unchanged()
        self._intake = intake
        self._model = model = _build(checkpoint)
        self._scale: float = getattr(model.language_model.get("model"), "embed_scale", 1.0)
        width = model.config.text_config.hidden_size

        def blank(ids: mx.array) -> mx.array:
            return mx.zeros((*ids.shape, width))

        trunk = SimpleNamespace(embed_tokens=blank, embed_scale=1.0, hidden_size_per_layer_input=0)
        del model["language_model"]
        model.language_model = SimpleNamespace(embed_tokens=blank, model=trunk)
        weights = {key: array for key, array in _weights(checkpoint, model).items() if "language_model." not in key}
        fill(model, weights, checkpoint, None)
        self.nbytes = 0
        if uses_kernels() and "connector" in model:
            from mlxrunner.models.media.siglip import accelerate

            self.nbytes = accelerate(model, threads)
        self.nbytes += materialise(model)

    def embed(self, medium: Medium) -> Any:
        """[slots, width] in float32, on the scale of the rows of the model's embedding table."""
        arrays = {key: mx.array(value) for key, value in self._intake.inputs(medium.kind, medium.data).items()}
        embeddings = self._model.get_input_embeddings(**arrays).inputs_embeds[0].astype(mx.float32)
        return np.asarray(embeddings)[medium.slots] / np.float32(self._scale)


def _build(checkpoint: Checkpoint) -> Module:
    config = copy.deepcopy(checkpoint.config)
    package, _ = utils.get_model_and_args(config)
    parts = [name for name in ("text", "vision", "audio") if config.get(f"{name}_config")]
    return package.Model(utils.update_module_configs(package.ModelConfig.from_dict(config), package, config, parts))


def _weights(checkpoint: Checkpoint, model: Module) -> dict[str, mx.array]:
    weights = checkpoint.read_weights()
    cleaners: list[Callable[[Any], Any]] = [
        part.sanitize for part in (model, *model.values()) if hasattr(part, "sanitize")
    ]
    for clean in cleaners:
        weights = clean(weights)
    return weights
