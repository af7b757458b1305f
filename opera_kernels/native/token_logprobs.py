"""Launches the SIMD and CUDA row kernels in csrc/."""

from collections.abc import Callable

import torch
from torch import Tensor

from opera_kernels import _C
from opera_kernels.eager.rows import Scores, Upstream

DEVICES = ("cpu", "cuda")


def forward(logits_BTV: Tensor, target_N: Tensor, scale: float, ignore_index: int, entropy: bool) -> Scores:
    scores = Scores.empty(target_N)
    _launch(_C.token_logprobs_forward, logits_BTV, target_N, scale, ignore_index, entropy, *scores)
    return scores


def backward(
    upstream: Upstream, logits_BTV: Tensor, target_N: Tensor, scale: float, ignore_index: int, dlogits_NV: Tensor
) -> None:
    """Fill `dlogits_NV`, which may be the logits' own memory."""
    if dlogits_NV.data_ptr() != logits_BTV.data_ptr():
        _C.prefer_huge_pages(dlogits_NV)
    _launch(_C.token_logprobs_backward, logits_BTV, target_N, scale, ignore_index, *upstream, dlogits_NV)


def _launch(kernel: Callable[..., None], logits_BTV: Tensor, *arguments: object) -> None:
    if logits_BTV.is_cuda:
        with torch.cuda.device(logits_BTV.device):
            kernel(logits_BTV, *arguments, 1, torch.cuda.current_stream().cuda_stream)
    else:
        kernel(logits_BTV, *arguments, torch.get_num_threads(), 0)
