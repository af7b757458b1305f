"""Chooses the code that runs an op: a module with the op's name and its `forward` and `backward`."""

import contextlib
import functools
import importlib
import os
from collections.abc import Iterator
from types import ModuleType

import torch

# In order of preference.
BACKENDS = ("triton", "native", "eager")
_PACKAGES = {"triton": "kernels", "native": "native", "eager": "eager"}
_VARIABLE = "OPERA_KERNELS_BACKEND"


@functools.cache
def obstacle(backend: str, op: str, device_type: str) -> str | None:
    """Why `backend` cannot run `op` on this kind of device, or None if it can."""
    if backend == "triton" and device_type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        return "Triton needs a GPU"
    try:
        _load(backend, op)
    except ImportError as error:
        return str(error)
    return None


def choose(op: str, device_type: str) -> str:
    """The name of the backend that runs `op` on this kind of device."""
    if forced := os.environ.get(_VARIABLE):
        if forced not in BACKENDS:
            raise ValueError(f"expected {_VARIABLE} to be one of {', '.join(BACKENDS)}, got {forced!r}")
        if reason := obstacle(forced, op, device_type):
            raise RuntimeError(f"the {forced} backend cannot run {op} on {device_type}: {reason}")
        return forced
    candidates = BACKENDS if device_type == "cuda" else BACKENDS[1:]
    return next(backend for backend in candidates if obstacle(backend, op, device_type) is None)


def implementation(op: str, device: torch.device) -> ModuleType:
    return _load(choose(op, device.type), op)


@contextlib.contextmanager
def use_backend(backend: str) -> Iterator[None]:
    """Run every op, in every thread, on `backend`."""
    before = os.environ.get(_VARIABLE, "")
    os.environ[_VARIABLE] = backend
    try:
        yield
    finally:
        os.environ[_VARIABLE] = before


@functools.cache
def _load(backend: str, op: str) -> ModuleType:
    return importlib.import_module(f"opera_kernels.{_PACKAGES[backend]}.{op}")
