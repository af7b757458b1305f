"""The fused norm, rotary embedding and gate, against transformers' own code in float64."""

import contextlib

import pytest
import torch
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from opera_kernels.kernels import layers
from opera_kernels.ops.backends import use_backend
from opera_kernels.ops.layers import kernels_for
from tests.ops import pretend
from tests.ops.aot import CHIPS, compile_launches

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=str)
def normal(request):
    torch.manual_seed(0)
    with pretend.interpreted_bfloat16() if DEVICE == "cpu" else contextlib.nullcontext():
        yield lambda *shape: torch.randn(shape, dtype=request.param, device=DEVICE)


def assert_rounded_once(actual, exact):
    torch.testing.assert_close(actual.double(), exact, rtol=max(torch.finfo(actual.dtype).eps, 1e-6), atol=1e-6)


@pytest.mark.parametrize("shape", [(1, 1, 8), (2, 7, 3, 128), (1, 5, 576), (3, 5120)])
def test_rms_norm(normal, shape):
    x, weight = (30 * normal(*shape[::-1])).permute(*reversed(range(len(shape)))), normal(shape[-1])
    exact = x.double() * (x.double().square().mean(-1, keepdim=True) + 0.5).rsqrt() * weight.double()
    assert_rounded_once(layers.rms_norm(x, weight, 0.5), exact)


@pytest.mark.parametrize(
    "batch, angle_batch, heads, key_heads, size", [(1, 1, 4, 2, 8), (2, 1, 9, 3, 64), (2, 2, 7, 1, 96)]
)
def test_rotate(normal, batch, angle_batch, heads, key_heads, size):
    query, key = normal(batch, 5, heads, size).transpose(1, 2), normal(batch, key_heads, 5, size)
    angles = normal(angle_batch, 5, size // 2).repeat(1, 1, 2)
    inputs = query, key, angles.cos(), angles.sin()
    for actual, exact in zip(layers.rotate(*inputs), apply_rotary_pos_emb(*(x.double() for x in inputs)), strict=True):
        assert_rounded_once(actual, exact)


@pytest.mark.parametrize("shape", [(1, 1, 48), (2, 3, 1537)])
def test_swiglu(normal, shape):
    gate, up = 3 * normal(*shape), normal(*shape[:-1], 2 * shape[-1])[..., ::2]
    gate[0, 0, :2] = torch.tensor([-1000, 1000])
    assert_rounded_once(layers.swiglu(gate, up), torch.nn.functional.silu(gate.double()) * up.double())


def test_swiglu_takes_no_rows(normal):
    assert layers.swiglu(normal(1, 0, 48), normal(1, 0, 48)).shape == (1, 0, 48)


def test_they_stand_in_only_without_gradients_and_on_one_type():
    x = torch.ones(2, device=DEVICE)
    with use_backend("triton"):
        assert kernels_for(x, x) is None
        with torch.no_grad():
            assert kernels_for(x, x) is layers
            assert kernels_for(x, x.bfloat16()) is kernels_for(x.double()) is None
    with use_backend("eager"), torch.no_grad():
        assert kernels_for(x, x) is None


def at_three_token_counts():
    for tokens in (1, 16, 33):
        hidden, heads = torch.empty(1, tokens, 4096).bfloat16(), torch.empty(1, 32, tokens, 128).bfloat16()
        layers.rms_norm(hidden, hidden[0, 0], 1e-6)
        layers.rotate(heads, heads[:, :8], heads[:, 0], heads[:, 0])
        layers.swiglu(hidden, hidden)


def test_kernels_compile_once_for_all_token_counts_and_load_vectors():
    kernels = compile_launches(at_three_token_counts, [CHIPS["A100"], CHIPS["H100"]])
    assert [kernel.name for kernel in kernels] == ["_rms_norm", "_rotate", "_swiglu"] * 2
    assert all("ld.global.v4" in kernel.ptx and not kernel.spilled_bytes for kernel in kernels)
