"""Builds mlx-lm's models from a config and weights. The one place that knows mlx-lm's loading conventions."""

import importlib
import importlib.util
import json
import logging
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_unflatten

from mlxrunner.models import quirks
from mlxrunner.models.checkpoint import Checkpoint, LoadError, Weights

log = logging.getLogger(__name__)

Module = Any  # an mlx.nn.Module, which is untyped
_FLOAT_MODES = {(4, 16): "nvfp4", (4, 32): "mxfp4", (8, 32): "mxfp8"}
_GROUP = 64


def mlx_lm(name: str) -> ModuleType:
    """Imports `mlx_lm.<name>` without running the package's initialiser, which spends a second on transformers."""
    if "mlx_lm" not in sys.modules:
        spec = importlib.util.find_spec("mlx_lm")
        assert spec and spec.loader
        package, loader = importlib.util.module_from_spec(spec), spec.loader

        def initialise_on_demand(attribute: str) -> Any:
            del package.__dict__["__getattr__"]
            loader.exec_module(package)
            return getattr(package, attribute)

        package.__dict__["__getattr__"] = initialise_on_demand
        sys.modules["mlx_lm"] = package
    return importlib.import_module(f"mlx_lm.{name}")


def tap(module: Module, after: Callable[[Any], Any]) -> None:
    """Passes what this one module returns through `after`. Its parameters and attributes stay where they are."""
    original = type(module)

    def call(self: Module, *args: Any, **options: Any) -> Any:
        return after(original.__call__(self, *args, **options))

    module.__class__ = type(original.__name__, (original,), {"__call__": call})


def _classes(checkpoint: Checkpoint) -> tuple[Any, Any]:
    kind = checkpoint.config.get("model_type")
    if not isinstance(kind, str) or not re.fullmatch(r"[\w-]+", kind):
        raise LoadError(f"config.json of {checkpoint.name} names no model_type; {checkpoint.remedy}")
    try:
        if kind != "bailing_hybrid":  # a name that two architectures share
            try:
                module = mlx_lm(f"models.{kind}")
                return module.Model, module.ModelArgs
            except ImportError:
                pass
        classes: tuple[Any, Any] = mlx_lm("utils")._get_classes(checkpoint.config)  # knows the aliases; slow to import
        return classes
    except (ValueError, AttributeError) as error:
        raise LoadError(
            f"architecture {kind!r} of {checkpoint.name} is not one that mlx-lm has, and code shipped with a model is "
            "never run; use another model, or a GGUF build of this one with Ollama's own engine"
        ) from error


def build_model(checkpoint: Checkpoint, quantize: int | None = None) -> Module:
    """The model with its weights still lazy."""
    if checkpoint.config.get("model_type") in ("idefics3", "smolvlm"):
        checkpoint = quirks.text_part(checkpoint)
    model_class, args_class = _classes(checkpoint)
    config = dict(checkpoint.config)
    if checkpoint.quantization:
        config.setdefault("quantization", dict(checkpoint.quantization))
    if method := checkpoint.setting("quantization_config") or checkpoint.json("hf_quant_config.json"):
        config["quantization_config"] = method
    try:
        model = model_class(args_class.from_dict(config))
    except (TypeError, ValueError, KeyError, AssertionError) as error:
        cause = _mistyped_setting(args_class, config) or error
        raise LoadError(f"config.json of {checkpoint.name} does not fit its architecture: {cause}") from error

    if config["model_type"] == "phi3small":
        quirks.keep_sparse_attention_causal(model)

    weights = checkpoint.read_weights()
    stored = set(weights)
    if hasattr(model, "sanitize"):
        weights = model.sanitize(weights)
    quirks.stack_expert_companions(weights)
    if method and "quantization" not in config:
        if method.get("quant_method") in ("awq", "gptq"):
            weights, _ = mlx_lm("utils")._transform_awq_weights(weights, method)
        elif method.get("quant_method") == "bitnet":
            model = mlx_lm("models.bitlinear_layers").bitnet_quantize(model, method)
    _log_dropped_heads(stored, weights, checkpoint.setting("num_hidden_layers"))
    return fill(model, weights, checkpoint, quantize)


def _mistyped_setting(args_class: Any, config: dict[str, Any]) -> str | None:
    for key, kind in args_class.__annotations__.items():
        if key in config and kind in (int, float) and type(config[key]) not in (int, kind):
            return f"{key} is {json.dumps(config[key])}; make it a {'whole ' * (kind is int)}number"
    return None


def fill(model: Module, weights: Weights, checkpoint: Checkpoint, quantize: int | None) -> Module:
    """Gives a model its weights, quantized as they are stored and then as `quantize` asks."""
    nn.quantize(model, class_predicate=lambda path, module: _stored_quantization(path, module, weights))
    output_scales = {key: weights.pop(key) for key in list(weights) if key.endswith(".output_scale")}
    expected = dict(tree_flatten(model.parameters()))
    if unused := sorted(weights.keys() - expected.keys()):
        # Anything else that the architecture has no place for would silently change the answers.
        if unknown := [key for key in unused if not _is_unused_part(key, checkpoint.setting("num_hidden_layers"))]:
            raise LoadError(f"{checkpoint.name} has a tensor {unknown[0]} that its config has no place for")
        log.info("skipping %d tensors that generation does not use, such as %s", len(unused), unused[0])
    for key, parameter in expected.items():
        if key not in weights:
            raise LoadError(f"{checkpoint.name} lacks the tensor {key}; {checkpoint.remedy}")
        if weights[key].shape != parameter.shape:
            raise LoadError(
                f"tensor {key} of {checkpoint.name} has shape {weights[key].shape} where config.json implies "
                f"{parameter.shape}; {checkpoint.remedy}"
            )
    model.update(tree_unflatten([(key, weights[key]) for key in expected]))
    if output_scales:
        modules = dict(model.named_modules())
        paths = {key.removesuffix(".output_scale"): scale for key, scale in output_scales.items()}
        model.update_modules(tree_unflatten([(path, _Scaled(modules[path], scale)) for path, scale in paths.items()]))
    if quantize:
        before = dict(model.named_modules())
        nn.quantize(model, class_predicate=lambda path, module: _asked_quantization(model, path, module, quantize))
        for path, module in model.named_modules():
            if module is not before[path]:
                module.unquantized = Unquantized(before[path].weight)
    model.eval()
    return model


@dataclass
class Unquantized:
    """Kept beside a weight whose quantizing is still lazy. MLX is slow at it on a CPU, so the kernels do their own."""

    weight: mx.array


def materialise(model: Module) -> int:
    """Evaluates the weights one at a time, so that quantizing holds one source at most. Returns their size."""
    for module in model.modules():
        vars(module).pop("unquantized", None)
    parameters: Any = tree_flatten(model.parameters())
    for _, array in parameters:
        mx.eval(array)
    return sum(array.nbytes for _, array in parameters)


def _is_extra_head(key: str, layers: int | None) -> bool:
    """Multi-token prediction heads sit under a name of their own, or as layers past the last."""
    index = re.search(r"\blayers\.(\d+)\.", key)
    return bool(re.search(r"(^|\.)(mtp|nextn)", key) or (index and layers and int(index[1]) >= layers))


def _is_unused_part(key: str, layers: int | None) -> bool:
    other = r"(^|\.)(vision|visual|audio|multi_modal)|\.(inv_freq|masked_bias|input_scale|input_global_scale)$"
    return _is_extra_head(key, layers) or bool(re.search(other, key))


def _log_dropped_heads(stored: set[str], kept: Weights, layers: int | None) -> None:
    if dropped := sorted(key for key in stored - kept.keys() if _is_extra_head(key, layers)):
        log.info("skipping %d tensors that generation does not use, such as %s", len(dropped), dropped[0])


def _stored_quantization(path: str, module: Module, weights: Weights) -> dict[str, Any] | bool:
    """Bits, group and mode follow from the shapes, so they may differ from tensor to tensor."""
    scales = weights.get(f"{path}.scales")
    if scales is None or f"{path}.weight" not in weights or not hasattr(module, "to_quantized"):
        return False
    inputs = module.weight.shape[-1]
    bits, group = weights[f"{path}.weight"].shape[-1] * 32 // inputs, inputs // scales.shape[-1]
    mode = _FLOAT_MODES.get((bits, group)) if scales.dtype == mx.uint8 else "affine"
    if mode is None:
        raise LoadError(f"{path} is quantized to {bits} bits in groups of {group}, which MLX does not support")
    extra = {"global_scale": True} if f"{path}.global_scale" in weights else {}
    return {"group_size": group, "bits": bits, "mode": mode, **extra}


def _asked_quantization(model: Module, path: str, module: Module, bits: int) -> dict[str, Any] | bool:
    """As mlx-lm's converter does it: architectures may keep routers and the like at higher precision."""
    if not hasattr(module, "to_quantized") or module.weight.shape[-1] % _GROUP:
        return False
    predicate = getattr(model, "quant_predicate", None)
    choice = predicate(path, module) if predicate else True
    default = {"group_size": _GROUP, "bits": bits, "mode": "affine"}
    return default | choice if isinstance(choice, dict) else choice and default


class _Scaled(nn.Module):  # type: ignore[misc]
    """A linear or expert layer whose output is multiplied by a scale per tensor, as imported nvfp4 weights need."""

    def __init__(self, inner: Module, scale: mx.array) -> None:
        super().__init__()
        self.inner, self.scale = inner, scale.reshape(-1)

    def __call__(self, x: mx.array, *indices: mx.array, **options: Any) -> mx.array:
        y: mx.array = self.inner(x, *indices, **options)
        scale: mx.array = self.scale[indices[0]][..., None, None] if indices and self.scale.size > 1 else self.scale
        return (y * scale).astype(y.dtype)
