"""The definition of `token_logprobs`, in the precision of its input or float32, whichever is wider."""

import torch
from torch import Tensor


def token_logprobs_and_entropy(
    logits: Tensor, targets: Tensor, *, temperature: float = 1.0, ignore_index: int = -100
) -> tuple[Tensor, Tensor]:
    ignored = targets == ignore_index
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32)).masked_fill(ignored[..., None], 0)
    logp = (logits / temperature).log_softmax(-1)
    picked = logp.gather(-1, targets.masked_fill(ignored, 0)[..., None].long())[..., 0]
    entropy = -(logp.exp() * logp.masked_fill(logp.isneginf(), 0)).sum(-1)  # 0 log 0 = 0
    return picked.masked_fill(ignored, 0), entropy.masked_fill(ignored, 0)
