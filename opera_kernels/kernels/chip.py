"""What a launcher needs to know of the GPU in order to choose its tiles."""

import functools
from typing import NamedTuple

import torch


class Chip(NamedTuple):
    capability: int  # 90 for sm_90
    shared_memory: int  # bytes that one program may use
    processors: int


@functools.cache
def of(device: torch.device) -> Chip:
    if device.type != "cuda":  # Triton's interpreter
        return Chip(capability=80, shared_memory=64 * 1024, processors=2)
    gpu = torch.cuda.get_device_properties(device)
    return Chip(10 * gpu.major + gpu.minor, gpu.shared_memory_per_block_optin, gpu.multi_processor_count)
