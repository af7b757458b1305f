"""Chooses whether a model's own norms, rotary embedding and gates can run as fused kernels, which have no gradient."""

from types import ModuleType

import torch
from torch import Tensor

from opera_kernels.ops import backends, rows


def kernels_for(first: Tensor, *others: Tensor) -> ModuleType | None:
    """The module with `rms_norm`, `rotate` and `swiglu`, if they can stand in for torch on these inputs."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or first.dtype not in rows.FLOATS:
        return None
    # A tensor subclass brings kernels of its own, and mixed types would be promoted.
    plain = (Tensor, torch.nn.Parameter)
    if any(type(x) not in plain or (x.dtype, x.device) != (first.dtype, first.device) for x in (first, *others)):
        return None
    if (backends.forced() or backends.candidates(first.device.type)[0]) != "triton":
        return None
    return (
        None
        if backends.obstacle("triton", "layers", first.device.type)
        else backends.implementation("layers", first.device)
    )
