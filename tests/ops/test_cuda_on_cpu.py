"""The logic of the CUDA row kernels: their source, compiled as C++ and run on CPU threads."""

import ctypes
import subprocess
from pathlib import Path

import pytest
import torch

import opera_kernels as ok
from tests.ops.heads import run_reference

HERE = Path(__file__).parent / "cuda_on_cpu"


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("cuda") / "rows.so"
    includes = [f"-I{HERE}", f"-I{HERE.parents[2] / 'csrc'}"]
    subprocess.run(
        ["c++", "-std=c++20", "-shared", "-fPIC", "-pthread", *includes, HERE / "rows.cpp", "-o", path], check=True
    )
    return ctypes.CDLL(path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("vocab, gap", [(3, 0), (21_003, 0), (1001, 2)], ids=["no pack", "ragged", "unlike alignments"])
def test_values_and_gradients(library, dtype, vocab, gap):
    torch.manual_seed(0)
    logits = (3 * torch.randn(4, vocab + gap)).to(dtype)[:, :vocab]
    logits[1, 1 : vocab // 2] = -torch.inf
    targets, upstream = torch.tensor([vocab // 2, 0, -100, vocab - 1]), torch.randn(2, 4)
    logp, entropy, normaliser, dlogits = torch.ones(4), torch.ones(4), torch.ones(4, 2), logits.new_ones(4, vocab)
    sizes = map(ctypes.c_int64, (logits.itemsize, 4, vocab, logits.stride(0)))
    tensors = (logits, targets, logp, entropy, normaliser, *upstream, dlogits)
    library.run(*sizes, *(ctypes.c_void_p(x.data_ptr()) for x in tensors))

    call = {"logits": logits, "targets": targets, "temperature": 2.0}
    outputs, gradients = run_reference(ok.token_logprobs_and_entropy, call, list(upstream))
    torch.testing.assert_close([logp, entropy], [x.float() for x in outputs])
    torch.testing.assert_close(dlogits, gradients["logits"].to(dtype))
