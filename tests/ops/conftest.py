"""The `device` fixture runs a test once for each way in which an op can run here."""

import contextlib
from unittest import mock

import pytest
import torch

from opera_kernels import _C
from opera_kernels.ops.backends import obstacle, use_backend
from tests.ops import pretend
from tests.ops.aot import CHIPS

PLACES = ["cpu-eager", *(f"cpu-native-{name}" for name in _C.instruction_sets())]
if torch.cuda.is_available():
    PLACES += ["cuda-eager", "cuda-native", "cuda-triton", "cuda-triton-64KiB"]
else:
    PLACES += ["pretend-eager", "pretend-triton-H100", "pretend-triton-64KiB"]


@contextlib.contextmanager
def instruction_set(name):
    before = _C.instruction_set()
    _C.use_instruction_set(name)
    try:
        yield
    finally:
        _C.use_instruction_set(before)


@pytest.fixture(params=PLACES)
def device(request):
    """Chooses a backend, and puts new tensors on its device. A pretend GPU is the CPU, treated as ops treat a GPU."""
    place, backend, *variant = request.param.split("-")
    device = "cuda" if place == "cuda" else "cpu"
    if place == "cuda" and backend == "native" and (reason := obstacle(backend, "token_logprobs", place)):
        pytest.skip(reason)
    torch.manual_seed(0)
    with contextlib.ExitStack() as stack:
        if place == "pretend":
            stack.enter_context(pretend.gpu())
        if variant and backend == "native":
            stack.enter_context(instruction_set(*variant))
        if variant and backend == "triton":
            stack.enter_context(
                mock.patch("opera_kernels.kernels.chip.of", lambda _: CHIPS[variant[0]]._replace(processors=2))
            )
        stack.enter_context(use_backend(backend))
        stack.enter_context(torch.device(device))
        yield device
