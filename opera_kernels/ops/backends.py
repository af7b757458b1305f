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
VARIABLE = "OPERA_KERNELS_BACKEND"


@functools.cache
def obstacle(backend: str, op: str, device_type: str) -> str | None:
    """Why `backend` cannot run `op` on this kind of device, or None if it can."""
    try:
        if backend == "triton" and (reason := _triton_obstacle(device_type)):
            return reason
        if backend == "native" and (reason := _native_obstacle(op, device_type)):
            return reason
        _load(backend, op)
    except ImportError as error:
        return str(error)
    return None


def candidates(device_type: str) -> tuple[str, ...]:
    """The backends that are tried in turn. Triton's interpreter is for tests, which ask for it by name."""
    return BACKENDS if device_type == "cuda" else BACKENDS[1:]


def forced() -> str | None:
    """The backend that `use_backend` or the environment asks for."""
    backend = os.environ.get(VARIABLE)
    return _known(backend, VARIABLE) if backend else None


def choose(op: str, device_type: str) -> str:
    """The name of the backend that runs `op` on this kind of device."""
    if backend := forced():
        if reason := obstacle(backend, op, device_type):
            raise RuntimeError(f"the {backend} backend cannot run {op} on {device_type}: {reason}")
        return backend
    return next(backend for backend in candidates(device_type) if obstacle(backend, op, device_type) is None)


def implementation(op: str, device: torch.device) -> ModuleType:
    return _load(choose(op, device.type), op)


@contextlib.contextmanager
def use_backend(backend: str) -> Iterator[None]:
    """Run every op on `backend`, in every thread: autograd runs a GPU's backward pass in a thread of its own."""
    before = os.environ.get(VARIABLE)
    os.environ[VARIABLE] = _known(backend, "the backend")
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(VARIABLE, None)
        else:
            os.environ[VARIABLE] = before


def _known(backend: str, name: str) -> str:
    if backend not in BACKENDS:
        raise ValueError(f"expected {name} to be one of {', '.join(BACKENDS)}, got {backend!r}")
    return backend


def _triton_obstacle(device_type: str) -> str | None:
    if os.environ.get("TRITON_INTERPRET") == "1":
        return None
    if device_type != "cuda" or torch.version.cuda is None:
        return "the Triton kernels need an NVIDIA GPU"
    if min(map(torch.cuda.get_device_capability, range(torch.cuda.device_count())), default=(0, 0)) < (8, 0):
        return "Triton needs a GPU of compute capability 8.0 or higher"
    import triton

    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # Triton compiles its launcher on first use, which fails without a C compiler.
        return f"Triton could not start: {error}"
    return None


def _native_obstacle(op: str, device_type: str) -> str | None:
    try:
        extension = importlib.import_module("opera_kernels._C")
    except ModuleNotFoundError:
        return "the extension was not built; install a C++ compiler, then reinstall"
    if device_type not in getattr(_load("native", op), "DEVICES", ("cpu",)):
        return f"there is no native kernel for {device_type}"
    return extension.cuda_obstacle() if device_type == "cuda" else None


@functools.cache
def _load(backend: str, op: str) -> ModuleType:
    return importlib.import_module(f"opera_kernels.{_PACKAGES[backend]}.{op}")
