"""Keeps the ranks of a distributed model in step when their calls need different numbers of passes."""

import contextlib
from typing import Any

import torch
import torch.distributed as dist
from torch import nn


def is_sharded(model: nn.Module) -> bool:
    """Whether the model's forward pass gathers weights from other ranks, so that all of them must make it."""
    if not (dist.is_available() and dist.is_initialized()):
        return False
    from torch.distributed.fsdp import FullyShardedDataParallel

    fsdp = any(is_fsdp_unit(module) or isinstance(module, FullyShardedDataParallel) for module in model.modules())
    return fsdp or any(hasattr(parameter, "ds_id") for parameter in model.parameters())  # ds_id: ZeRO-3


def is_fsdp_unit(module: nn.Module) -> bool:
    return hasattr(module, "_get_fsdp_state")


def find_ddp(model: nn.Module) -> nn.parallel.DistributedDataParallel | None:
    uncompiled = getattr(model, "_orig_mod", model)
    return uncompiled if isinstance(uncompiled, nn.parallel.DistributedDataParallel) else None


def agreed_passes(model: nn.Module, passes: int, device: torch.device) -> int:
    """How many forward passes this rank must make, if its own work takes `passes`."""
    if find_ddp(model) is not None:
        return max(passes, 1)  # A rank with no work still joins the averaging of gradients.
    if not is_sharded(model):
        return passes
    mesh: Any = next((p.device_mesh for p in model.parameters() if hasattr(p, "device_mesh")), None)
    # Under CPU offload the weights are not on the device that the ranks talk through.
    most = torch.tensor(passes, device=device if mesh is None else mesh.device_type)
    for group in [None] if mesh is None else mesh.get_all_groups():
        dist.all_reduce(most, dist.ReduceOp.MAX, group)
    return int(most)


def synchronised_only_if(last: bool, model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Makes the passes of a call one step to DDP, which would otherwise broadcast buffers before each."""
    ddp = find_ddp(model)
    return contextlib.nullcontext() if ddp is None or last else ddp.no_sync()
