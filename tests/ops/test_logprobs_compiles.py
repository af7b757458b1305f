"""The Triton kernels of the log-probability ops, compiled for GPUs that need not be here."""

import pytest
import torch

from opera_kernels.eager.rows import Upstream
from opera_kernels.eager.slabs import Head
from opera_kernels.kernels import linear_logprobs, token_logprobs
from tests.ops.aot import CHIPS, compile_launches


def launches():
    """Qwen3-0.6B's head, plain and with every option, at numbers of tokens that Triton could tell apart."""
    weight = torch.empty(151_936, 1024, dtype=torch.bfloat16)
    for count in (300, 1, 64):
        hidden, logits = weight[:count], weight.view(1, -1, len(weight))[:, :count]
        target, values = torch.empty(count, dtype=torch.int64), torch.empty(count)
        for head in (Head(weight, None, 1.0, None), Head(weight, weight[:, 0], 0.5, 30.0)):
            entropy = None if head.cap is None else values
            upstream = Upstream(values, entropy, entropy, torch.empty(count, 2))
            linear_logprobs.forward(hidden, head, target, -100, entropy is not None)
            linear_logprobs.slab_gradient(upstream, hidden, head, target, -100 - count)
            token_logprobs.forward(logits, target, head.scale, -100, entropy is not None)
            token_logprobs.backward(upstream, logits, target, head.scale, -100, logits[0])


@pytest.fixture(scope="module")
def kernels():
    return compile_launches(launches, CHIPS.values())


def test_kernels_fit_their_chips_without_spilling(kernels):
    assert {kernel.chip for kernel in kernels} == set(CHIPS.values())
    for kernel in kernels:
        assert kernel.shared_memory <= kernel.chip.shared_memory, kernel[:-1]
        assert kernel.spilled_bytes == 0, kernel[:-1]


def test_a_new_number_of_tokens_compiles_nothing(kernels):
    for chip in CHIPS.values():
        names = [kernel.name for kernel in kernels if kernel.chip == chip]
        assert names == ["_summarise", "_merge", "_differentiate", "_forward", "_backward"] * 2


def test_products_use_tensor_cores_and_asynchronous_copies(kernels):
    instructions = {80: ["mma.sync", "cp.async.cg"], 90: ["wgmma.mma_async", "cp.async.bulk.tensor"]}
    for kernel in kernels:
        if kernel.name in ("_summarise", "_differentiate"):
            assert all(instruction in kernel.ptx for instruction in instructions[kernel.chip.capability // 10 * 10]), (
                kernel[:-1]
            )


def test_rows_are_read_16_bytes_at_a_time(kernels):
    assert all("ld.global.v4" in kernel.ptx for kernel in kernels if kernel.name in ("_forward", "_backward"))
