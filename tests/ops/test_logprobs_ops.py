"""The log-probability ops as torch sees them, and the errors that they raise."""

import math
import re

import pytest
import torch

import opera_kernels as ok
from tests.ops.heads import linear_call, run, token_call

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize("entropy", [False, True])
def test_opcheck(entropy):
    with torch.device(DEVICE):
        logits, targets = torch.randn(2, 4, 11)[:, 1:].requires_grad_(), torch.tensor([[1, -100, 10], [0, 3, 3]])
        hidden, weight = torch.randn(3, 2, 8).transpose(0, 1).requires_grad_(), torch.randn(11, 8)
        bias = torch.randn(11, requires_grad=True) if entropy else None
    ops = torch.ops.opera_kernels
    reports = [
        torch.library.opcheck(ops.token_logprobs, (logits, targets, 0.5, -100, entropy)),
        torch.library.opcheck(ops.linear_logprobs, (hidden, weight, bias, targets, 0.5, 3.0, -100, entropy)),
    ]
    assert {outcome for report in reports for outcome in report.values()} == {"SUCCESS"}


def test_one_compiled_graph_serves_every_number_of_tokens():
    def loss(hidden, weight, logits, targets, temperature):
        logp, entropy = ok.linear_logprobs_and_entropy(hidden, weight, targets, temperature=temperature, softcap=5.0)
        return logp + entropy + ok.token_logprobs(logits, targets, temperature=temperature)

    # On the CPU, Inductor would spend half a minute compiling C++ for the two sums.
    compiled = torch.compile(
        loss, fullgraph=True, dynamic=True, backend="inductor" if DEVICE == "cuda" else "aot_eager"
    )
    for count, stance in [(5, "default"), (9, "fail_on_recompile"), (32, "fail_on_recompile")]:
        with torch.device(DEVICE):
            call = linear_call(count, 50, 8) | token_call(count, 50) | {"temperature": 0.7}
            with torch.compiler.set_stance(stance):
                torch.testing.assert_close(run(compiled, call), run(loss, call))


def test_meta_tensors_give_shapes():
    with torch.device("meta"):
        results = [ok.token_logprobs(**token_call(3, 10)), ok.linear_logprobs(**linear_call(3, 10, 4, torch.bfloat16))]
    assert [(x.shape, x.dtype, x.is_meta) for x in results] == [((3,), torch.float32, True)] * 2


def test_logprobs_may_be_changed_in_place():
    call = token_call(3, 10)
    torch.testing.assert_close(
        run(lambda **call: ok.token_logprobs(**call).mul_(2), call),
        run(lambda **call: ok.token_logprobs(**call) * 2, call),
    )


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"logits": [[0.0]]}, TypeError, "logits to be a tensor, got list"),
        ({"logits": torch.zeros(3, 10).double()}, TypeError, "float32, bfloat16 or float16, got torch.float64"),
        ({"logits": torch.zeros(3, 0)}, ValueError, "not empty, got shape [3, 0]"),
        ({"logits": torch.zeros(())}, ValueError, "not empty, got shape []"),
        ({"targets": torch.zeros(3)}, TypeError, "int64 or int32, got torch.float32"),
        ({"targets": torch.zeros(3, 1).long()}, ValueError, "shape [3] for logits of shape [3, 10], got [3, 1]"),
        ({"targets": torch.zeros(3, device="meta").long()}, ValueError, "on cpu, like logits, got meta"),
        ({"temperature": 0}, ValueError, "temperature to be positive, from 1e-12 to 1e12, got 0"),
        ({"temperature": math.nan}, ValueError, "temperature to be positive, from 1e-12 to 1e12, got nan"),
        ({"temperature": 1e-300}, ValueError, "got 1e-300"),
        ({"temperature": torch.ones(3)}, TypeError, "temperature to be a number, got Tensor"),
        ({"ignore_index": None}, TypeError, "ignore_index to be an integer, got NoneType"),
    ],
)
def test_token_logprobs_refuses(change, error, message):
    with pytest.raises(error, match=re.escape(message)):
        ok.token_logprobs(**token_call(3, 10) | change)


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"weight": torch.nn.Linear(4, 10)}, TypeError, "weight to be a tensor, got Linear"),
        ({"weight": torch.zeros(4, 10)}, ValueError, "weight of shape [V, 4] with V > 0, got [4, 10]"),
        ({"weight": torch.zeros(0, 4)}, ValueError, "with V > 0, got [0, 4]"),
        ({"weight": torch.zeros(10, 4).half()}, TypeError, "weight in torch.float32, like hidden, got torch.float16"),
        ({"weight": torch.zeros(10, 4, device="meta")}, ValueError, "weight on cpu, like hidden, got meta"),
        ({"bias": torch.zeros(9)}, ValueError, "bias of shape [10], got [9]"),
        ({"bias": 0.0}, TypeError, "bias to be a tensor, got float"),
        ({"targets": torch.zeros(4).long()}, ValueError, "shape [3] for hidden of shape [3, 4], got [4]"),
        ({"logit_scale": -1.0}, ValueError, "logit_scale to be positive, from 1e-12 to 1e12, got -1.0"),
        ({"softcap": math.inf}, ValueError, "softcap to be positive, from 1e-12 to 1e12, got inf"),
    ],
)
def test_linear_logprobs_refuses(change, error, message):
    with pytest.raises(error, match=re.escape(message)):
        ok.linear_logprobs(**linear_call(3, 10, 4) | change)


@pytest.mark.parametrize("factor", [0.0, -1.0, float("nan"), float("inf")])
def test_a_direct_call_refuses_a_factor_that_is_not_positive_and_finite(factor):
    ops, matrix, targets = torch.ops.opera_kernels, torch.ones(2, 2), torch.tensor([0, 1])
    with pytest.raises(ValueError, match="expected scale to be positive"):
        ops.token_logprobs(matrix, targets, factor, -100, False)
    with pytest.raises(ValueError, match="expected cap to be positive"):
        ops.linear_logprobs(matrix, matrix, None, targets, 1.0, factor, -100, False)
