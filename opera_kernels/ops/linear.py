"""Chooses the product for a model's own linear layers on a CPU, where torch's BLAS leaves speed unused."""

import torch
from torch import Tensor

from opera_kernels.eager import onednn

_FEW_ROWS = 32


def beats_torch() -> bool:
    """Whether `linear` can gain anything on this processor."""
    return onednn.on_amd()


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`torch.nn.functional.linear`, up to rounding."""
    if onednn.accepts(inputs, weight):
        if onednn.beats_blas():
            return onednn.linear(inputs, weight, bias)
        if inputs.numel() <= _FEW_ROWS * weight.shape[1]:
            # As (W xᵀ)ᵀ, BLAS streams the weight instead of repacking it.
            outputs = (weight @ inputs.reshape(-1, weight.shape[1]).T).T.contiguous().view(*inputs.shape[:-1], -1)
            return outputs if bias is None else outputs + bias
    return torch.nn.functional.linear(inputs, weight, bias)
