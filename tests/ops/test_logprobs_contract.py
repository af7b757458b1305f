"""What `token_logprobs` and `linear_logprobs` both promise, on every backend."""

import math
from functools import partial

import pytest
import torch

import opera_kernels as ok
from opera_kernels.ops import rows
from tests.ops.heads import assert_matches, floating, linear_call, run, token_call

# The Triton head has one path for float32 and another for 16 bits.
PROBLEMS = {
    "token": (ok.token_logprobs_and_entropy, token_call),
    "linear": (ok.linear_logprobs_and_entropy, partial(linear_call, width=8)),
    "linear16": (ok.linear_logprobs_and_entropy, partial(linear_call, width=8, dtype=torch.float16)),
}
both_ops = pytest.mark.parametrize("op, make", PROBLEMS.values(), ids=PROBLEMS)


def rows_of(call):
    return "logits" if "logits" in call else "hidden"


@both_ops
def test_each_token_has_its_own_weight(device, op, make):
    call = make(3, 40)
    _, gradients = assert_matches(op, call, [torch.tensor([0.0, 2, -1]), torch.tensor([0.0, -1, 3])])
    assert not gradients[rows_of(call)][0].any()


@both_ops
@pytest.mark.parametrize("output", [0, 1], ids=["logprobs", "entropy"])
def test_backward_from_a_plain_sum_of_one_output(device, op, make, output):
    call = make(3, 40)
    _, want = assert_matches(op, call, [torch.full((3,), float(i == output)) for i in range(2)])
    leaves = {name: x.requires_grad_() for name, x in floating(call).items()}
    op(**call)[output].sum().backward()
    torch.testing.assert_close({name: x.grad for name, x in leaves.items()}, want)


@both_ops
@pytest.mark.parametrize("ignore_index", [-100, 7])
def test_nan_in_ignored_rows_reaches_nothing(device, op, make, ignore_index):
    call = make(4, 600) | {"targets": torch.tensor([ignore_index, 519, ignore_index, 3]), "ignore_index": ignore_index}
    call[rows_of(call)][0], call[rows_of(call)][2] = math.nan, math.inf
    (logp, entropy), gradients = assert_matches(op, call, [torch.tensor([math.nan, 1, math.inf, 2])] * 2)
    assert not logp[::2].any() and not entropy[::2].any() and not gradients[rows_of(call)][::2].any()


@both_ops
@pytest.mark.parametrize("count", [0, 3])
def test_no_rows_that_count(device, op, make, count):
    outputs, gradients = assert_matches(op, make(count, 40) | {"targets": torch.full((count,), -100)})
    assert not any(result.any() for result in (*outputs, *gradients.values()))


@both_ops
@pytest.mark.parametrize("target", [10, -2, 2**32 + 3])
def test_a_target_outside_the_vocabulary(device, op, make, target):
    call = make(3, 10) | {"targets": torch.tensor([0, target, 9])}
    if rows.can_look(call["targets"]):
        with pytest.raises(ValueError, match=rf"targets in \[0, 10\).* got {target} at index \[1\]"):
            op(**call)
    else:
        (logp, _), gradients = run(op, call)
        assert logp.isnan().tolist() == [False, True, False]
        assert gradients[rows_of(call)].isnan().all(1).tolist() == [False, True, False]


@both_ops
def test_two_losses_leave_the_inputs_alone_and_add_their_gradients(device, op, make):
    call = make(3, 40)
    before = {name: x.clone() for name, x in call.items()}
    other = {"targets": (call["targets"] + 1) % 40}
    _, both = run(lambda **call: op(**call)[0] + op(**call | other)[0], call)
    first, second = (run(lambda **call: op(**call)[0], each)[1] for each in (call, call | other))
    torch.testing.assert_close(both, {name: first[name] + second[name] for name in both})
    torch.testing.assert_close(call, before, rtol=0, atol=0)


@both_ops
def test_the_host_waits_for_no_gpu(device, op, make):
    call = make(5, 600) | {"targets": torch.tensor([1, -100, 599, 0, 4])}
    if rows.can_look(call["targets"]):
        pytest.skip("only a GPU can be kept waiting")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run(op, call)
    assert not {event.name for event in profile.events()} & {"aten::_local_scalar_dense", "aten::nonzero"}


@pytest.mark.gpu
@both_ops
@pytest.mark.parametrize("backend", ["triton", "native", "eager"])
@pytest.mark.parametrize("index", [0, 1][: max(torch.cuda.device_count(), 1)])
def test_any_gpu_and_a_side_stream_without_synchronising(op, make, backend, index):
    with torch.device("cuda", index), ok.use_backend(backend):
        call = make(300, 5000)
        want = assert_matches(op, call)
        stream = torch.cuda.Stream(index)
        late = {name: torch.zeros_like(x) for name, x in call.items()}
        torch.cuda.synchronize(index)
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**8)  # A kernel in another stream would read the zeros.
            torch.cuda.set_sync_debug_mode("error")
            try:
                with torch.cuda.device(0):
                    got = run(op, {name: late[name].copy_(x) for name, x in call.items()})
            finally:
                torch.cuda.set_sync_debug_mode("default")
        stream.synchronize()
    torch.testing.assert_close(got, want)
