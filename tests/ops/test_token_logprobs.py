import math

import pytest
import torch

import opera_kernels as ok
from tests.ops.heads import DTYPES, assert_matches, run, token_call


@pytest.mark.parametrize("count, vocab", [(1, 1), (5, 1031), (3, 50257)])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_matches_the_reference(device, count, vocab, dtype):
    assert_matches(ok.token_logprobs_and_entropy, token_call(count, vocab, dtype) | {"temperature": 0.7})


@pytest.mark.parametrize("shape", [(), (2, 3), (2, 1, 3)], ids=str)
def test_any_leading_shape(device, shape):
    call = {"logits": torch.randn(*shape, 33), "targets": torch.randint(33, shape, dtype=torch.int32)}
    assert_matches(ok.token_logprobs, call)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:3, :-1],
        lambda x: x[:2, :3, 3:20],
        lambda x: x[:2, :3, ::2],
        lambda x: x.transpose(0, 1)[:2, :3],
        lambda x: x.permute(2, 1, 0)[:2, :3],
        lambda x: x[:1, :1].expand(2, 3, -1),
        lambda x: x[:2, :3, :1].expand(-1, -1, 5),
    ],
    ids=["shifted", "sliced", "stepped", "batch last", "transposed", "repeated rows", "repeated columns"],
)
def test_strided_inputs_equal_their_copies(device, view):
    logits = view(torch.randn(4, 5, 37))
    targets = torch.randint(logits.shape[-1], (*logits.shape[:-1], 2))[..., 1]
    strided = assert_matches(ok.token_logprobs_and_entropy, {"logits": logits, "targets": targets})
    copied = run(ok.token_logprobs_and_entropy, {"logits": logits.contiguous(), "targets": targets.contiguous()})
    torch.testing.assert_close(strided, copied)


def test_shifted_logits_are_not_copied():
    logits, targets = torch.randn(4, 9, 1000), torch.randint(1000, (4, 8))
    with torch.profiler.profile(profile_memory=True) as profile:
        ok.token_logprobs(logits[:, :-1], targets)
    assert max(event.cpu_memory_usage for event in profile.events()) < logits.nbytes / 10


def test_rows_that_lie_beyond_2_to_the_31_elements(device):
    # Only the pages of these three rows are ever touched.
    logits = torch.empty_strided((3, 1000), (2**30 + 8, 1), dtype=torch.float16).copy_(torch.randn(3, 1000))
    assert_matches(ok.token_logprobs_and_entropy, {"logits": logits, "targets": torch.tensor([0, 500, 999])})


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "native", "eager"])
def test_more_than_2_to_the_31_logits(backend):
    with torch.device("cuda"), ok.use_backend(backend):
        logits, targets = torch.randn(16_400, 131_072, dtype=torch.bfloat16), torch.randint(131_072, (16_400,))
        (logp,), gradients = run(ok.token_logprobs, {"logits": logits, "targets": targets}, torch.ones(16_400))
        last = {"logits": logits[-1:], "targets": targets[-1:]}
        (want,), want_gradients = assert_matches(ok.token_logprobs, last, torch.ones(1))
    torch.testing.assert_close((logp[-1:], gradients["logits"][-1:]), (want, want_gradients["logits"]))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_only_finite_logit_is_certain(device, dtype):
    logits = torch.full((1, 20_000), -math.inf, dtype=dtype)
    logits[0, -1] = 3
    (logp, entropy), gradients = run(
        ok.token_logprobs_and_entropy, {"logits": logits, "targets": torch.tensor([19_999])}
    )
    assert logp.item() == 0 and entropy.item() == 0
    assert not gradients["logits"].any()


def test_a_masked_logit_adds_no_entropy_and_is_impossible(device):
    call = {"logits": torch.tensor([[2, 2, -math.inf, 2, 2]] * 2), "targets": torch.tensor([0, 2])}
    (logp, entropy), _ = assert_matches(ok.token_logprobs_and_entropy, call)
    assert logp.tolist() == pytest.approx([-math.log(4), -math.inf])
    assert entropy.tolist() == pytest.approx([math.log(4)] * 2)


def test_float16_logits_at_the_ends_of_their_range(device):
    logits = torch.tensor([[60000, -60000, -60000], [60000, 60000, 0]], dtype=torch.float16)
    (logp, _), _ = assert_matches(ok.token_logprobs_and_entropy, {"logits": logits, "targets": torch.tensor([1, 1])})
    assert logp.tolist() == pytest.approx([-120000, -math.log(2)])


@pytest.mark.parametrize("temperature", [1e-3, 1.0, 100.0])
def test_a_large_common_offset_loses_nothing(device, temperature):
    call = token_call(3, 5000) | {"temperature": temperature}
    assert_matches(ok.token_logprobs_and_entropy, call | {"logits": call["logits"] + 1e5})


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_row_with_no_distribution_is_nan_and_its_neighbours_are_not(device, dtype):
    call = token_call(4, 5000, dtype) | {"targets": torch.tensor([0, 0, 0, 0])}
    call["logits"][0, 4500], call["logits"][1, 7], call["logits"][2] = math.nan, math.inf, -math.inf
    outputs, gradients = run(ok.token_logprobs_and_entropy, call)
    for result in (*outputs, gradients["logits"][:, 0]):
        assert result.isnan().tolist() == [True, True, True, False]
