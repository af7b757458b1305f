"""Compiles, without a GPU, exactly what the Triton launchers would launch on one.

    kernels = compile_launches(scenario, CHIPS.values())

`scenario` is a module-level function that calls launchers on CPU tensors. It runs in a fresh process, because the
tests' own has Triton's interpreter switched on. Each launch there is compiled for the chip and not run.
"""

import importlib
import os
import pickle
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

from opera_kernels.kernels import chip
from opera_kernels.kernels.chip import Chip

CHIPS = {
    "A100": Chip(capability=80, shared_memory=163 * 1024, processors=108),
    "H100": Chip(capability=90, shared_memory=227 * 1024, processors=132),
    "RTX4090": Chip(capability=89, shared_memory=99 * 1024, processors=128),
    "64KiB": Chip(capability=80, shared_memory=64 * 1024, processors=40),
}


class Kernel(NamedTuple):
    name: str
    chip: Chip
    shared_memory: int
    registers: int
    spilled_bytes: int
    ptx: str


def compile_launches(scenario, chips):
    """The distinct kernels that `scenario()` compiles on each chip, in the order of their first launch."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    with tempfile.NamedTemporaryFile() as file:
        command = [
            sys.executable,
            "-W",
            "error::UserWarning",
            "-m",
            "tests.ops.aot",
            scenario.__module__,
            scenario.__name__,
            file.name,
        ]
        chips = pickle.dumps(list(chips))
        subprocess.run(command, input=chips, env=environment, cwd=Path(__file__).parents[2], check=True)
        return [Kernel(*fields) for fields in pickle.load(file)]


def _compile(scenario, gpu):
    import triton
    from triton.backends.compiler import GPUTarget

    # Triton keeps its kernels by device, so chips of one capability share them.
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", gpu.capability, 32),
            get_current_device=lambda: gpu.capability,
            get_current_stream=lambda device: 0,
        )
    )
    chip.of = lambda device: gpu
    compiled = {}

    def launcher(function, grid):
        def launch(*args, **kwargs):
            kernel = function.run(*args, grid=grid, warmup=True, **kwargs)
            compiled[id(kernel)] = kernel

        return launch

    triton.JITFunction.__getitem__ = launcher
    scenario()
    return [(k.name, gpu, k.metadata.shared, *_resources(k), k.asm["ptx"]) for k in compiled.values()]


def _resources(kernel):
    """Registers a thread, and bytes of stack, which a Triton kernel uses only to spill."""
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name], text=True)
    return map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())


if __name__ == "__main__":
    module, name, output = sys.argv[1:]
    scenario = getattr(importlib.import_module(module), name)
    kernels = [kernel for gpu in pickle.load(sys.stdin.buffer) for kernel in _compile(scenario, gpu)]
    Path(output).write_bytes(pickle.dumps(kernels))
