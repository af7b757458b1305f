"""Float32 linear layers through oneDNN, for processors on which torch's BLAS leaves speed unused."""

import functools
from typing import Any

import torch
from torch import Tensor


@functools.cache
def on_amd() -> bool:
    return "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")


@functools.cache
def beats_blas() -> bool:
    """MKL keeps to AVX2 on AMD processors, whereas oneDNN uses their AVX-512. With AVX2 alone, MKL is ahead."""
    return on_amd() and torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()


def accepts(inputs: Tensor, weight: Tensor) -> bool:
    plain = type(weight) in (Tensor, torch.nn.Parameter) and inputs.numel() > 0 and weight.numel() > 0
    float32 = inputs.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return plain and float32 and inputs.is_cpu and weight.is_cpu and not torch.compiler.is_compiling()


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, for tensors that `accepts` takes."""
    return (_Linear.apply if torch.is_grad_enabled() else _product)(inputs, weight, bias)


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # Under a frozen weight, as with LoRA, the inputs need not stay alive.
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        return _product(inputs, weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        inputs, weight = ctx.saved_tensors
        for_inputs, for_weight, for_bias = ctx.needs_input_grad
        upstream_NO = upstream.reshape(-1, len(weight))
        return (
            _product(upstream, weight.T) if for_inputs else None,
            _product(upstream_NO.T, inputs.reshape(len(upstream_NO), -1).T) if for_weight else None,
            upstream_NO.sum(dim=0) if for_bias else None,
        )
