"""Faster forwards for a model's own layers, in force only while we run it."""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from opera_kernels.ops import linear
from opera_kernels.ops.layers import kernels_for
from opera_kernels.scoring.models import TREE_MODEL_TYPES, input_device, unwrap
from opera_kernels.scoring.switch import Change, changed

_ROTATE = "apply_rotary_pos_emb"
# These turn whole heads, and pair each element with the one half a head away.
_PLAIN_ROTARY = frozenset({
    "GemmaAttention", "Gemma2Attention", "Gemma3Attention", "GraniteAttention", "GraniteMoeAttention",
    "LlamaAttention", "MistralAttention", "MixtralAttention", "Qwen2Attention", "Qwen2MoeAttention", "Qwen3Attention",
    "Qwen3MoeAttention", "SmolLM3Attention", "Starcoder2Attention",
})  # fmt: skip
_GATED = frozenset({"gate_proj", "up_proj", "down_proj", "act_fn"})


def with_faster_layers(model: nn.Module) -> AbstractContextManager[None]:
    """Lends a verified model these layers for work other than scoring, such as sampling."""
    inner = unwrap(model)
    modules = list(model.modules()) if inner.config.model_type in TREE_MODEL_TYPES else []
    return changed(faster_layers(modules, input_device(inner).type))


def faster_layers(modules: list[nn.Module], device_type: str) -> list[Change]:
    # A module with a `forward` of its own has been patched already, by accelerate or Liger for instance.
    forwards = ((module, _faster_forward(module, device_type)) for module in modules if "forward" not in vars(module))
    return [(module, "forward", functools.partial(forward, module)) for module, forward in forwards if forward]


def last_mlp_on(rows_N: Tensor, modules: list[nn.Module], is_last: Callable[[], bool]) -> list[Change]:
    """Runs the last MLP on these rows alone: the head reads no others, and no attention follows to mix them in."""
    mlp = next((module for module in reversed(modules) if module._modules.keys() == _GATED), None)
    if mlp is None or "forward" in vars(mlp) or not _stock_forward(type(mlp).forward):
        return []
    whole = functools.partial(_faster_forward(mlp, rows_N.device.type) or type(mlp).forward, mlp)

    def forward(inputs_1TD: Tensor) -> Tensor:
        # An expert's input has no batch axis, and holds other rows.
        if inputs_1TD.ndim != 3 or not is_last():
            return whole(inputs_1TD)
        kept_N = rows_N.to(inputs_1TD.device)
        outputs_1ND = whole(inputs_1TD.index_select(1, kept_N))
        return outputs_1ND.new_zeros(inputs_1TD.shape).index_copy_(1, kept_N, outputs_1ND)

    return [(mlp, "forward", forward)]


def is_patched(module: nn.Module) -> bool:
    """Whether somebody else has given this linear layer a `forward` of its own."""
    return "forward" in vars(module) and getattr(module.forward, "func", None) is not _linear


def _faster_forward(module: Any, device_type: str) -> Callable[..., Any] | None:
    kind = type(module)
    if device_type == "cpu":
        return _linear if kind is nn.Linear and linear.beats_torch() else None
    if not (forward := _stock_forward(kind.forward)):
        return None
    # Gemma's norm, which scales by 1 + weight, calls its epsilon by another name.
    if kind.__name__.endswith("RMSNorm") and hasattr(module, "variance_epsilon"):
        return _rms_norm
    if module._modules.keys() == _GATED and _is_silu(module.act_fn):
        return _gated
    rotate = forward.__globals__.get(_ROTATE)
    if kind.__name__ in _PLAIN_ROTARY and getattr(rotate, "__module__", None) == forward.__module__:
        return _with_our_rotary(forward)
    return None


@functools.cache
def _stock_forward(forward: Any) -> FunctionType | None:
    """A model's own function without transformers' decorators, or None if somebody else wrote or wrapped it."""

    def home(function: Any) -> str:  # A wrapper borrows `__module__`, but not the globals.
        return getattr(function, "__globals__", {}).get("__name__", "")

    bare = inspect.unwrap(forward, stop=lambda wrapper: not home(wrapper).startswith(("transformers.", "kernels.")))
    return bare if home(bare).startswith("transformers.models.") else None


def _is_silu(module: nn.Module) -> bool:
    altered = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    return type(module).__name__ in ("SiLU", "SiLUActivation") and not altered


@functools.cache
def _with_our_rotary(function: FunctionType) -> FunctionType:
    """A copy of an attention's forward with globals of its own. Changing its module's would reach every model."""
    scope = function.__globals__ | {_ROTATE: functools.partial(_rotate, function.__globals__[_ROTATE])}
    # The code is copied too: torch.compile keeps what it compiles by code object, and its helpers in the globals.
    copy = FunctionType(function.__code__.replace(), scope, argdefs=function.__defaults__, closure=function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _linear(module: nn.Linear, inputs: Tensor) -> Tensor:
    return linear.linear(inputs, module.weight, module.bias)


def _rms_norm(module: Any, inputs: Tensor) -> Tensor:
    """One kernel on a GPU, where the model's own code takes eight and moves nine times the bytes in bf16."""
    weight_C = module.weight
    if kernels := kernels_for(inputs, weight_C):
        return kernels.rms_norm(inputs, weight_C, module.variance_epsilon)
    if inputs.dtype != weight_C.dtype or torch.is_autocast_enabled(inputs.device.type):
        return type(module).forward(module, inputs)
    return nn.functional.rms_norm(inputs, weight_C.shape, weight_C, module.variance_epsilon)


def _gated(module: Any, inputs: Tensor) -> Tensor:
    gate, up = module.gate_proj(inputs), module.up_proj(inputs)
    kernels = kernels_for(gate, up)
    return module.down_proj(kernels.swiglu(gate, up) if kernels else module.act_fn(gate) * up)


def _rotate(stock: Callable[..., tuple[Tensor, Tensor]], *query_key_cos_sin: Tensor) -> tuple[Tensor, Tensor]:
    kernels = kernels_for(*query_key_cos_sin)
    return (kernels.rotate if kernels else stock)(*query_key_cos_sin)
