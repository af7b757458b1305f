"""Launches the threaded SIMD kernels of tree attention in csrc/."""

import math
from functools import reduce
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from opera_kernels import _C

if TYPE_CHECKING:
    from opera_kernels.ops.tree_attention import Options

# In the backward pass, threads that work on one key head each need a float32 copy of its gradients.
MAX_PARTS = 8


def forward(query: Tensor, key: Tensor, value: Tensor, options: "Options", out: Tensor, lse: Tensor) -> None:
    _C.prefer_huge_pages(out)
    _C.tree_attention_forward(query, key, value, options, out, lse, torch.get_num_threads())


def backward(
    query: Tensor, key: Tensor, value: Tensor, options: "Options", out: Tensor, lse: Tensor, dout: Tensor, *into: Tensor
) -> None:
    dquery, dkey, dvalue, delta = into
    threads = torch.get_num_threads()
    # The fewest parts of a key head's work that deal out evenly.
    parts = min(threads // math.gcd(threads, key.shape[1]), MAX_PARTS)
    dkey_PSHD, dvalue_PSHD = _zeroed_parts(dkey, parts), _zeroed_parts(dvalue, parts)
    _C.tree_attention_backward(
        query, key, value, options, out, lse, dout, dquery, dkey_PSHD, dvalue_PSHD, delta, threads
    )
    dkey.copy_(reduce(Tensor.add_, dkey_PSHD))
    dvalue.copy_(reduce(Tensor.add_, dvalue_PSHD))


def _zeroed_parts(gradient: Tensor, parts: int) -> Tensor:
    in_place = parts == 1 and gradient.dtype == torch.float32
    sums_PSHD = gradient[None] if in_place else gradient.new_empty(parts, *gradient.shape, dtype=torch.float32)
    _C.prefer_huge_pages(sums_PSHD)
    return sums_PSHD.zero_()
