"""The extension's own guards and arithmetic, below the ops."""

import pytest
import torch

import opera_kernels as ok
from opera_kernels import _C
from tests.ops.conftest import instruction_set
from tests.ops.heads import linear_call, run, token_call


def arguments(name):
    target, scores = torch.tensor([0, 4, 2]), [torch.zeros(3), torch.zeros(3), torch.zeros(3, 2)]
    rows = [torch.zeros(1, 3, 5), target, 1.0, -100]
    head = [torch.zeros(3, 4), torch.zeros(5, 4), torch.zeros(5), target, None, 1.0]
    return {
        "token_logprobs_forward": [*rows, True, *scores, 1, 0],
        "token_logprobs_backward": [*rows, torch.zeros(3), *scores, torch.zeros(3, 5), 1, 0],
        "linear_logprobs_forward": [*head, True, *scores, 1],
        "linear_logprobs_gradient": [*head, torch.zeros(3), *scores, torch.zeros(5, _C.PADDING), 1],
    }[name]


def freed(tensor):
    tensor.untyped_storage().resize_(4)
    return tensor


@pytest.mark.parametrize("name", [name for name in dir(_C) if "logprobs" in name])
@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: x[:, :-1] if x.ndim == 3 else x[:-1].unsqueeze(0),
        lambda x: x[:, :-1] if x.ndim > 1 else x[:-1],
        lambda x: x.to(torch.uint8),
        lambda x: x[..., :1].clone().expand(x.shape),
        lambda x: x.to("meta"),
        freed,
    ],
    ids=["extra axis", "short", "narrow dtype", "expanded", "no memory", "storage freed"],
)
def test_a_tensor_that_holds_less_than_a_kernel_would_touch_is_refused(name, spoil):
    getattr(_C, name)(*arguments(name))
    for index in [index for index, x in enumerate(arguments(name)) if torch.is_tensor(x)]:
        spoiled = arguments(name)
        spoiled[index] = spoil(spoiled[index])
        with pytest.raises(ValueError, match=r"expected .* got"):
            getattr(_C, name)(*spoiled)


@pytest.mark.parametrize("name", ["token_logprobs_forward", "linear_logprobs_forward"])
def test_stray_targets_are_not_followed(name):
    call = arguments(name)
    target, logp = (call[1], call[5]) if name.startswith("token") else (call[3], call[7])
    target[:2] = torch.tensor([2**63 - 1, -(2**63)])
    getattr(_C, name)(*call)
    assert logp.isnan().tolist() == [True, True, False]


@pytest.mark.parametrize("isa", _C.instruction_sets())
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_value_is_read_and_rounded_as_torch_does(isa, dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    finite = values[values.isfinite()].float().sort().values
    weights = torch.cat([finite, finite[:-1] / 2 + finite[1:] / 2, finite * 1.001, torch.tensor([1e30, torch.nan])])
    # Under logits [0, -inf], the gradient of the second's log-probability is the upstream gradient itself.
    call = {"logits": torch.tensor([0, -torch.inf], dtype=dtype).expand(len(weights), 2)}
    with instruction_set(isa):
        _, gradients = run(ok.token_logprobs, call | {"targets": torch.ones(len(weights)).long()}, weights)
        normaliser = torch.ops.opera_kernels.token_logprobs(values[:, None], torch.zeros(2**16).long(), 1, -1, False)[2]
    torch.testing.assert_close(gradients["logits"][:, 1], weights.to(dtype), rtol=0, atol=0, equal_nan=True)
    assert torch.equal(normaliser[values.isfinite(), 0], values[values.isfinite()].float())


@pytest.mark.parametrize(
    "op, make", [(ok.token_logprobs, token_call), (ok.linear_logprobs, lambda *shape: linear_call(*shape, 200))]
)
def test_a_row_depends_neither_on_its_neighbours_nor_on_the_threads(op, make):
    call, threads = make(70, 5000), torch.get_num_threads()
    alone = op(**{name: x if name == "weight" else x[37:38] for name, x in call.items()})
    try:
        torch.set_num_threads(3)
        assert torch.equal(op(**call)[37:38], alone)
    finally:
        torch.set_num_threads(threads)


def test_an_instruction_set_that_this_processor_lacks_is_refused():
    with pytest.raises(ValueError, match="got avx1024"):
        _C.use_instruction_set("avx1024")
