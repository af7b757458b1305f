"""`linear_logprobs` on the fused CPU kernel in csrc/. On a GPU: slabs of cuBLAS and the CUDA row kernel."""

from collections.abc import Callable

import torch
from torch import Tensor

from opera_kernels import _C
from opera_kernels.eager import slabs
from opera_kernels.eager.rows import Scores, Upstream
from opera_kernels.eager.slabs import Gradients, Head
from opera_kernels.native import token_logprobs

DEVICES = token_logprobs.DEVICES
# The kernel lays out its own float32 copy of this many rows.
_ROWS = 2304


def forward(hidden_NH: Tensor, head: Head, target_N: Tensor, ignore_index: int, entropy: bool) -> Scores:
    if hidden_NH.is_cuda:
        return slabs.forward(token_logprobs, hidden_NH, head, target_N, ignore_index, entropy)
    scores, head = Scores.empty(target_N), head.contiguous()
    for rows in slabs.slices(len(target_N), _ROWS):
        results = (field[rows] for field in scores)
        _launch(_C.linear_logprobs_forward, hidden_NH[rows], head, target_N[rows], entropy, *results)
    return scores


def backward(
    upstream: Upstream, hidden_NH: Tensor, head: Head, target_N: Tensor, ignore_index: int, gradients: Gradients
) -> None:
    if gradients.weight_VH is not None:
        _C.prefer_huge_pages(gradients.weight_VH)
    slabs.backward(_slab_gradient, upstream, hidden_NH, head, target_N, ignore_index, gradients)


def _slab_gradient(upstream: Upstream, hidden_RH: Tensor, slab: Head, target_R: Tensor, ignore_index: int) -> Tensor:
    if hidden_RH.is_cuda:
        return slabs.recompute(token_logprobs, upstream, hidden_RH, slab, target_R, ignore_index)
    count = len(target_R)
    dx_CR = hidden_RH.new_empty(len(slab.weight_VH), count + -count % _C.PADDING)
    _launch(_C.linear_logprobs_gradient, hidden_RH, slab.contiguous(), target_R, *upstream, dx_CR)
    return dx_CR[:, :count].T


def _launch(kernel: Callable[..., None], hidden_RH: Tensor, head: Head, target_R: Tensor, *rest: object) -> None:
    """The CPU kernels count every row: the op has left out the ignored ones."""
    hidden_RH, bias_V = hidden_RH.float().contiguous(), None if head.bias_V is None else head.bias_V.float()
    kernel(hidden_RH, head.weight_VH, bias_V, target_R, head.squash, head.outer_scale, *rest, torch.get_num_threads())
