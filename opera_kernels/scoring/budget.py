"""How many tokens a pass takes when the caller does not say."""

import functools

import numpy as np
import torch
from torch import nn

from opera_kernels.scoring.adapter import Adapter

# On a CPU, larger passes have faster matmuls, until their activations outgrow the memory that glibc keeps for reuse
# and every layer pays for fresh pages.
_REUSED_BYTES = 62 << 20
_CPU_RANGE = 1024, 4096
# A GPU's matmuls are at their full rate well before the ceiling.
_GPU_RANGE = 256, 32768


def default_max_tokens(model: nn.Module) -> int:
    """The token budget of a pass without gradients, from the model's size and its device's memory."""
    adapter = Adapter(model)
    return default_budget(adapter, holds_logits=not adapter.fuses_head or adapter.tree_obstacle(1) is not None)


def default_budget(adapter: Adapter, *, holds_logits: bool) -> int:
    config = adapter.config

    def width(name: str, default: int) -> int:
        return int(np.max(getattr(config, name, None) or default))  # Some configs list one for each layer.

    hidden = width("hidden_size", 4096)
    inner = width("intermediate_size", 4 * hidden)
    if experts := width("num_experts_per_tok", 0):
        inner = experts * (hidden + width("moe_intermediate_size", inner))
    # Alive at once in an MLP: gate, up and their product, beside a few copies of the hidden state. All as float32.
    token_bytes = 4 * (3 * inner + 4 * hidden + (2 * adapter.vocabulary if holds_logits else 0))
    if adapter.device.type == "cuda":
        # The other half is left to stored keys and values, and to fragmentation.
        available, (floor, ceiling) = _free_bytes(adapter.device) // 2, _GPU_RANGE
    else:
        available, (floor, ceiling) = _reusable_bytes(), _CPU_RANGE
    # A power of two, so that a small change in free memory rarely changes the passes, and with them the rounding.
    return 1 << (min(max(available // token_bytes, floor), ceiling).bit_length() - 1)


@functools.cache
def _reusable_bytes() -> int:
    """glibc keeps up to twice the largest block under 32 MiB that it has seen freed, so we free one, untouched."""
    torch.empty(_REUSED_BYTES // 2, dtype=torch.uint8, device="cpu")
    return _REUSED_BYTES


def _free_bytes(device: torch.device) -> int:
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
