"""The definition of `linear_logprobs`, in the precision of its inputs or float32, whichever is wider."""

import torch
from torch import Tensor

from opera_kernels.reference.token_logprobs import token_logprobs_and_entropy


def linear_logprobs_and_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(hidden.dtype, torch.float32)
    logits = hidden.to(dtype).masked_fill((targets == ignore_index)[..., None], 0) @ weight.to(dtype).T
    if bias is not None:
        logits = logits + bias.to(dtype)
    logits = logits * logit_scale
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    return token_logprobs_and_entropy(logits, targets, temperature=temperature, ignore_index=ignore_index)
