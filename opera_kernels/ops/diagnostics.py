"""Says which backend runs each op here, and compares every backend with the reference on this hardware."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opera_kernels.ops import backends, linear_logprobs, token_logprobs, tree_attention
from opera_kernels.reference import linear_logprobs as linear_reference
from opera_kernels.reference import token_logprobs as token_reference
from opera_kernels.reference import tree_attention as attention_reference

# The largest error allowed, as a share of the largest value in its tensor, by the tensor's own dtype. Log-probabilities
# from 16-bit inputs are held to float32's. For the 16-bit types, it is a few roundings.
_TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}


class Choice(NamedTuple):
    op: str
    device: str
    backend: str
    reason: str
    unavailable: dict[str, str]  # why each of these backends cannot run the op


class Check(NamedTuple):
    op: str
    device: str
    backend: str
    dtype: str
    error: float  # of the value or gradient that is nearest to its tolerance; NaN if the backend raised
    tolerance: float
    failure: str | None  # what it raised

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance


class _Problem(NamedTuple):
    op: Callable[..., Any]
    reference: Callable[..., Any]
    # Keyword arguments, in sizes that leave every kernel with several tiles and a ragged edge.
    calls: Callable[[torch.Generator], list[dict[str, Any]]]


def describe(device: torch.device | str | None = None) -> list[Choice]:
    """The backend of each op on `device`; by default, on the CPU and on the GPU if there is one."""
    return [_choice(op, place) for place in _devices(device) for op in _PROBLEMS]


def check(device: torch.device | str | None = None) -> list[Check]:
    """Compare values and gradients with a float64 reference, for each op, available backend and dtype."""
    return [
        _check(op, place, backend, dtype)
        for place in _devices(device)
        for op in _PROBLEMS
        for backend in backends.candidates(place.type)
        if backends.obstacle(backend, op, place.type) is None
        for dtype in _TOLERANCES
    ]


def _devices(device: torch.device | str | None) -> list[torch.device]:
    if device is not None:
        return [torch.device(device)]
    return [torch.device("cpu"), *([torch.device("cuda")] if torch.cuda.is_available() else [])]


def _choice(op: str, device: torch.device) -> Choice:
    backend, candidates = backends.choose(op, device.type), backends.candidates(device.type)
    unavailable = {name: why for name in candidates if (why := backends.obstacle(name, op, device.type))}
    if backends.forced():
        reason = f"{backends.VARIABLE} asks for it"
    elif backend == "eager":
        reason = "no compiled kernel is available"
    elif backend == "native" and device.type == "cpu":
        from opera_kernels import _C

        reason = f"compiled kernel, {_C.instruction_set()} instructions"
    else:
        reason = "the default on a GPU" if backend == "triton" else "Triton is unavailable"
    return Choice(op, str(device), backend, reason, unavailable)


def _check(op: str, device: torch.device, backend: str, dtype: torch.dtype) -> Check:
    problem = _PROBLEMS[op]
    result = functools.partial(Check, op, str(device), backend, str(dtype).removeprefix("torch."))
    errors = []
    for call in problem.calls(torch.Generator().manual_seed(0)):
        rounded = _moved(call, "cpu", dtype)
        expected = _results(problem.reference, _moved(rounded, "cpu", torch.float64))
        try:
            with backends.use_backend(backend):
                actual = _results(problem.op, _moved(rounded, device, dtype))
        except Exception as error:  # Finding this out is the point.
            return result(math.nan, _TOLERANCES[dtype], f"{type(error).__name__}: {error}")
        for got, want in zip(actual, expected, strict=True):
            error_share = (got - want).abs().max() / want.abs().max()
            errors.append((error_share.nan_to_num(math.inf).item(), _TOLERANCES[got.dtype]))
    return result(*max(errors, key=lambda pair: pair[0] / pair[1]), None)


def _moved(call: dict[str, Any], device: torch.device | str, dtype: torch.dtype) -> dict[str, Any]:
    tensors = {name: value for name, value in call.items() if isinstance(value, Tensor)}
    return call | {name: x.to(device, dtype if x.is_floating_point() else x.dtype) for name, x in tensors.items()}


@torch.enable_grad()
def _results(function: Callable[..., Any], call: dict[str, Any]) -> list[Tensor]:
    """The outputs, then the gradients of all floating inputs under uneven weights, on the CPU."""
    floating = {name: x for name, x in call.items() if isinstance(x, Tensor) and x.is_floating_point()}
    leaves = {name: x.detach().requires_grad_() for name, x in floating.items()}
    output = function(**call | leaves)
    outputs = [output] if isinstance(output, Tensor) else list(output)
    # Quarters, which every dtype holds exactly.
    weights = [((torch.arange(x.numel()) % 7 - 2) / 4).view(x.shape).to(x) for x in outputs]
    gradients = torch.autograd.grad(outputs, list(leaves.values()), weights)
    return [x.detach().cpu() for x in (*outputs, *gradients)]


def _targets(count: int, vocab: int, generator: torch.Generator) -> Tensor:
    targets_N = torch.randint(vocab, (count,), generator=generator)
    targets_N[:3] = torch.tensor([0, -100, vocab - 1])
    return targets_N


def _token_calls(generator: torch.Generator) -> list[dict[str, Any]]:
    return [
        {"logits": 3 * torch.randn(9, vocab, generator=generator), "targets": _targets(9, vocab, generator)}
        | {"temperature": 0.7}
        for vocab in (20_011, 20_480)  # rows that start anywhere, and aligned ones
    ]


def _linear_calls(generator: torch.Generator) -> list[dict[str, Any]]:
    randn, vocab = functools.partial(torch.randn, generator=generator), 2_256
    plain = {"hidden": randn(150, 320), "weight": randn(vocab, 320) / 8, "targets": _targets(150, vocab, generator)}
    # More than two tiles for each of an H100's processors, so that a resident program goes round its loop.
    wide = {"hidden": randn(257, 64), "weight": randn(24_000, 64) / 4, "targets": _targets(257, 24_000, generator)}
    return [plain, plain | {"bias": randn(vocab), "temperature": 0.7, "logit_scale": 0.5, "softcap": 4.0}, wide]


def _attention_calls(generator: torch.Generator) -> list[dict[str, Any]]:
    randn = functools.partial(torch.randn, generator=generator)
    # A trunk of 150 tokens, a branch of 90 from its end, and a branch of 60 from its 40th token.
    ends_S = torch.tensor([300] * 40 + [240] * 200 + [300] * 60, dtype=torch.int32)
    calls = [
        {"query": randn(280, 4, size), "key": randn(300, 2, size), "value": randn(300, 2, size), "ends": ends_S}
        for size in (64, 128, 256)  # Each has tiles of its own.
    ]
    return [*calls, calls[0] | {"window": 100, "softcap": 4.0, "sinks": randn(4)}]


def _head_problem(alone: Callable[..., Tensor], both: Callable[..., Any], reference: Any, calls: Any) -> _Problem:
    """Checks an op with and without entropy, which are different kernels."""

    def expected(**call: Any) -> tuple[Tensor, ...]:
        logp, entropy = reference(**call)
        return logp, logp, entropy

    return _Problem(lambda **call: (alone(**call), *both(**call)), expected, calls)


_PROBLEMS = {
    "token_logprobs": _head_problem(
        token_logprobs.token_logprobs,
        token_logprobs.token_logprobs_and_entropy,
        token_reference.token_logprobs_and_entropy,
        _token_calls,
    ),
    "linear_logprobs": _head_problem(
        linear_logprobs.linear_logprobs,
        linear_logprobs.linear_logprobs_and_entropy,
        linear_reference.linear_logprobs_and_entropy,
        _linear_calls,
    ),
    "tree_attention": _Problem(tree_attention.tree_attention, attention_reference.tree_attention, _attention_calls),
}
