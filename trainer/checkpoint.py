"""Checkpoints: folders of safetensors and JSON that appear whole or not at all.

They hold whole tensors, so any number of processes can load them. They need no generator state or data position:
both follow from the seed and the step.
"""

import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from opera_cli.terminal import UserError

FORMAT = 1
MOMENTS = ("exp_avg", "exp_avg_sq")


def whole(tensor: Tensor) -> Tensor:
    """All of a tensor that may be sharded. Every process must make the call."""
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def gather(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Whole tensors in the main process's host memory; the other processes take part and get nothing."""
    tensors_whole = ((name, whole(tensor)) for name, tensor in tensors.items())
    return {name: tensor.cpu() for name, tensor in tensors_whole if PartialState().is_main_process}


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """A folder to fill, which takes the name `folder` once all of it is on disk."""
    partial = folder.with_name(f".partial-{folder.name}")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    yield partial
    for path in [*partial.rglob("*"), partial]:
        _sync(path)
    partial.rename(folder)
    _sync(folder.parent)


def latest(out: Path) -> Path | None:
    return max(_named(out, r"step-\d+"), key=lambda path: int(path.name.removeprefix("step-")), default=None)


def read_state(folder: Path) -> dict[str, Any]:
    state = json.loads((folder / "state.json").read_bytes())
    if state.get("format") != FORMAT:
        raise UserError(f"{folder}: expected checkpoint format {FORMAT}, got {state.get('format')}")
    return state


def save(out: Path, parameters: Mapping[str, Tensor], optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    """Write a checkpoint of `state["step"]`, then delete the older ones."""
    stepped = {name: optimizer.state[p] for name, p in parameters.items() if p in optimizer.state}
    files = {"weights": parameters} | {moment: {n: s[moment] for n, s in stepped.items()} for moment in MOMENTS}
    if not PartialState().is_main_process:
        for tensors in files.values():
            gather(tensors)
        return
    folder = out / "checkpoints" / f"step-{state['step']}"
    with atomic_folder(folder) as partial:
        for name, tensors in files.items():
            save_file(gather(tensors), partial / f"{name}.safetensors")
        updates = {name: int(moments["step"]) for name, moments in stepped.items()}
        (partial / "state.json").write_text(json.dumps({"format": FORMAT, **state, "updates": updates}))
    for older in _named(out, r"(\.partial-)?step-\d+") - {folder}:
        shutil.rmtree(older)


@torch.no_grad()
def load(folder: Path, parameters: Mapping[str, Tensor], optimizer: torch.optim.Optimizer) -> None:
    """Restore the weights and the optimizer in place."""
    for name, parameter in parameters.items():
        parameter.copy_(_read(folder, "weights", name, parameter))
    for name, updates in read_state(folder)["updates"].items():
        parameter = parameters[name]
        moments = {moment: _read(folder, moment, name, parameter) for moment in MOMENTS}
        optimizer.state[parameter] = {"step": torch.tensor(float(updates), device=parameter.device), **moments}


def _named(out: Path, pattern: str) -> set[Path]:
    """Users keep their own things beside the checkpoints, such as a copy named step-50-best."""
    return {path for path in out.glob("checkpoints/*") if re.fullmatch(pattern, path.name) and path.is_dir()}


def _read(folder: Path, file: str, name: str, like: Tensor) -> Tensor:
    with safe_open(folder / f"{file}.safetensors", framework="pt") as tensors:
        tensor = tensors.get_tensor(name).to(like.device, copy=True)
    if isinstance(like, DTensor):
        return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)
    return tensor


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
