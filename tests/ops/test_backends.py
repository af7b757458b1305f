"""The choice of backend, and the diagnostics that report on it."""

import os
import shutil
import sys

import pytest
import torch

import opera_kernels as ok
from opera_kernels import _C
from opera_kernels.eager import token_logprobs as eager
from opera_kernels.ops import backends, diagnostics
from tests.ops.heads import assert_matches, linear_call

OPS = ["token_logprobs", "linear_logprobs", "tree_attention"]


@pytest.fixture
def unbuilt(monkeypatch):
    monkeypatch.setitem(sys.modules, "opera_kernels._C", None)
    backends.obstacle.cache_clear()
    yield
    backends.obstacle.cache_clear()


def test_the_cpu_runs_native_kernels():
    choices = diagnostics.describe("cpu")
    assert [(choice.op, choice.backend, choice.unavailable) for choice in choices] == [(op, "native", {}) for op in OPS]
    assert _C.instruction_set() in choices[0].reason


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_cuda_kernels_are_built_where_there_is_nvcc():
    assert _C.cuda_obstacle() != "the extension was built without CUDA"


def test_without_the_extension_ops_work_and_say_why_they_are_eager(unbuilt):
    assert_matches(ok.linear_logprobs, linear_call(3, 10, 4))
    for choice in diagnostics.describe("cpu"):
        assert choice.backend == "eager" and "not built" in choice.unavailable["native"]
    with ok.use_backend("native"), pytest.raises(RuntimeError, match=r"native backend cannot run .* not built"):
        ok.linear_logprobs(**linear_call(3, 10, 4))


def test_other_devices_are_eager():
    assert {backends.choose(op, "mps") for op in OPS} == {"eager"}


def test_use_backend_nests_and_ends_with_an_exception():
    with pytest.raises(KeyError), ok.use_backend("eager"):
        with ok.use_backend("native"):
            assert backends.choose("token_logprobs", "cpu") == "native"
        assert diagnostics.describe("cpu")[0][2:4] == ("eager", "OPERA_KERNELS_BACKEND asks for it")
        raise KeyError
    assert backends.VARIABLE not in os.environ


def test_an_unknown_backend_is_refused(monkeypatch):
    with pytest.raises(ValueError, match="one of triton, native, eager, got 'cuda'"), ok.use_backend("cuda"):
        pass
    monkeypatch.setenv(backends.VARIABLE, "fast")
    with pytest.raises(ValueError, match=r"OPERA_KERNELS_BACKEND to be one of .* got 'fast'"):
        ok.token_logprobs(torch.zeros(2), torch.tensor(0))


def test_every_backend_passes_its_check():
    checks = diagnostics.check()
    assert {(c.op, c.backend) for c in checks} >= {(op, backend) for op in OPS for backend in ("native", "eager")}
    assert [c for c in checks if not c.ok] == []


def test_the_check_finds_a_wrong_gradient_and_an_exception(monkeypatch):
    def broken(*arguments):
        raise RuntimeError("illegal instruction")

    right = eager.backward
    monkeypatch.setattr(diagnostics, "_PROBLEMS", {OPS[0]: diagnostics._PROBLEMS[OPS[0]]})
    monkeypatch.setattr(eager, "backward", lambda *arguments: (right(*arguments), arguments[-1].mul_(1.05)))
    monkeypatch.setattr(_C, "token_logprobs_forward", broken)
    outcomes = {(c.backend, c.ok, c.failure) for c in diagnostics.check("cpu")}
    assert outcomes == {("eager", False, None), ("native", False, "RuntimeError: illegal instruction")}


def test_the_check_holds_float32_results_of_16_bit_inputs_to_float32(monkeypatch):
    right = eager.forward
    monkeypatch.setattr(diagnostics, "_PROBLEMS", {OPS[0]: diagnostics._PROBLEMS[OPS[0]]})
    monkeypatch.setattr(eager, "forward", lambda *arguments: (s := right(*arguments))._replace(logp_N=s.logp_N + 0.01))
    assert [c.ok for c in diagnostics.check("cpu") if c.backend == "eager"] == [False] * 3
