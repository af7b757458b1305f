"""Faster forwards for a model's own layers, in force only while we run it."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from opera_kernels.ops import linear
from opera_kernels.scoring.models import TREE_MODEL_TYPES, input_device, unwrap
from opera_kernels.scoring.switch import Change, changed


def with_faster_layers(model: nn.Module) -> AbstractContextManager[None]:
    """Lends a verified model these layers for work other than scoring, such as sampling."""
    inner = unwrap(model)
    modules = list(model.modules()) if inner.config.model_type in TREE_MODEL_TYPES else []
    return changed(faster_layers(modules, input_device(inner).type))


def faster_layers(modules: list[nn.Module], device_type: str) -> list[Change]:
    # A module with a `forward` of its own has been patched already, by accelerate or Liger for instance.
    forwards = ((module, _faster_forward(module, device_type)) for module in modules if "forward" not in vars(module))
    return [(module, "forward", functools.partial(forward, module)) for module, forward in forwards if forward]


def is_patched(module: nn.Module) -> bool:
    """Whether somebody else has given this linear layer a `forward` of its own."""
    return "forward" in vars(module) and getattr(module.forward, "func", None) is not _linear


def _faster_forward(module: nn.Module, device_type: str) -> Callable[[Any, Tensor], Tensor] | None:
    kind = type(module)
    if device_type == "cpu":
        return _linear if kind is nn.Linear and linear.beats_torch() else None
    # Gemma's norm, which scales by 1 + weight, calls its epsilon by another name.
    stock = kind.__module__.startswith("transformers.models.") and kind.__name__.endswith("RMSNorm")
    return _rms_norm if stock and hasattr(module, "variance_epsilon") else None


def _linear(module: nn.Linear, inputs: Tensor) -> Tensor:
    return linear.linear(inputs, module.weight, module.bias)


def _rms_norm(module: Any, inputs: Tensor) -> Tensor:
    """One kernel on a GPU, where the model's own code takes eight and moves nine times the bytes in bf16."""
    if inputs.dtype != module.weight.dtype or torch.is_autocast_enabled(inputs.device.type):
        return type(module).forward(module, inputs)
    return nn.functional.rms_norm(inputs, module.weight.shape, module.weight, module.variance_epsilon)
