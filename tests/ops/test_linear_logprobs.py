import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import opera_kernels as ok
from opera_kernels.eager import onednn, slabs
from tests.ops.heads import DTYPES, assert_matches, linear_call, run, run_reference

OPTIONS = {"temperature": 0.7, "logit_scale": 0.25, "softcap": 2.0}


@pytest.mark.parametrize("count, vocab, width", [(1, 1, 1), (5, 1001, 7), (9, 520, 200)])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_matches_the_reference(device, count, vocab, width, dtype):
    assert_matches(ok.linear_logprobs_and_entropy, linear_call(count, vocab, width, dtype))


@pytest.mark.parametrize(
    "names", [["bias"], ["temperature", "logit_scale"], ["softcap"], ["bias", *OPTIONS]], ids="+".join
)
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_options(device, names, dtype):
    options = OPTIONS | {"bias": torch.randn(520).to(dtype)}
    call = linear_call(6, 520, 16, dtype) | {name: options[name] for name in names}
    call["targets"][1] = -100
    assert_matches(ok.linear_logprobs_and_entropy, call)


@settings(max_examples=25)
@given(st.integers(1, 100), st.integers(1, 1100), st.integers(1, 400), st.sampled_from(DTYPES))
def test_any_sizes_on_the_default_backend(count, vocab, width, dtype):
    torch.manual_seed(0)
    assert_matches(ok.linear_logprobs_and_entropy, linear_call(count, vocab, width, dtype))


def test_more_rows_than_a_kernel_takes_together(device):
    assert_matches(ok.linear_logprobs, linear_call(2330, 136, 8, torch.float16))


def test_a_vocabulary_of_many_tiles(device):
    call = linear_call(2, 8300, 3, torch.float16)
    want, _ = run_reference(ok.linear_logprobs_and_entropy, call)
    torch.testing.assert_close(ok.linear_logprobs_and_entropy(**call), [x.float() for x in want])


def test_a_wide_soft_cap_changes_little(device):
    assert_matches(ok.linear_logprobs, linear_call(4, 100, 16, torch.float16) | {"softcap": 1e4})


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_columns_past_the_vocabulary_do_not_count(device, dtype):
    weight = torch.zeros(1001, 7, dtype=dtype).index_fill(1, torch.tensor([0]), -30)
    logp = ok.linear_logprobs(torch.ones(2, 7, dtype=dtype), weight, torch.tensor([0, 1000]))
    assert logp.tolist() == pytest.approx([-math.log(1001)] * 2)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_a_bias_of_minus_infinity_masks_whole_slabs(device, dtype):
    bias = torch.full((1600,), -math.inf, dtype=dtype)
    bias[1030:1034] = 0
    call = linear_call(3, 1600, 8, dtype) | {"bias": bias, "targets": torch.tensor([1031, 5, 1599])}
    (logp, _), _ = assert_matches(ok.linear_logprobs_and_entropy, call)
    assert logp.isneginf().tolist() == [False, True, True]


def test_logits_beyond_the_range_of_float16(device):
    hidden, weight = torch.full((2, 8), 300.0).half(), torch.tensor([[50.0] * 8, [50.0] * 8, [-50.0] * 8]).half()
    logp = ok.linear_logprobs(hidden, weight, torch.tensor([0, 2]))
    assert logp.tolist() == pytest.approx([-math.log(2), -240_000 - math.log(2)])


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize(
    "view",
    [lambda x: x.transpose(0, -1).contiguous().transpose(0, -1), lambda x: torch.stack([x, x], -1)[..., 1],
     lambda x: torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape)],
    ids=["transposed", "stepped", "misaligned"],
)  # fmt: skip
def test_strided_inputs(device, view, dtype):
    call = linear_call(6, 72, 16, dtype) | {"bias": torch.randn(72).to(dtype)}
    call |= {"hidden": call["hidden"].view(2, 3, 16), "targets": call["targets"].view(2, 3)}
    assert_matches(ok.linear_logprobs_and_entropy, {name: view(x) for name, x in call.items()})


@pytest.mark.parametrize("name", ["hidden", "weight", "bias"])
def test_one_gradient_alone(device, name):
    call = linear_call(5, 600, 8, torch.float16) | {"bias": torch.randn(600).half()}
    _, want = assert_matches(ok.linear_logprobs, call, torch.ones(5))
    ok.linear_logprobs(**call | {name: call[name].requires_grad_()}).sum().backward()
    torch.testing.assert_close(call[name].grad, want[name])


def test_tied_embeddings_get_both_gradients(device):
    weight, ids = torch.randn(50, 8, requires_grad=True), torch.randint(50, (7,))
    ours = ok.linear_logprobs(weight[ids[:-1]], weight, ids[1:]).sum()
    plain = -torch.nn.functional.cross_entropy(weight[ids[:-1]] @ weight.T, ids[1:], reduction="sum")
    torch.testing.assert_close(torch.autograd.grad(ours, weight), torch.autograd.grad(plain, weight))


def rms_errors(results, exact):
    (logp,), gradients = results
    (want,), want_gradients = exact
    pairs = [(logp, want), *zip(gradients.values(), want_gradients.values(), strict=True)]
    return torch.stack([(got - want).square().mean().sqrt() for got, want in pairs])


def test_bfloat16_is_as_accurate_as_plain_pytorch(device):
    def plain(hidden, weight, targets):
        return (hidden @ weight.T).float().log_softmax(1).gather(1, targets[:, None])[:, 0]

    call = linear_call(1000, 128, 32, torch.bfloat16)
    exact = run_reference(ok.linear_logprobs, call)
    assert (rms_errors(run(ok.linear_logprobs, call), exact) <= rms_errors(run(plain, call), exact)).all()


@pytest.mark.parametrize("count, vocab, dtype", [(512, 8, torch.bfloat16), (8, 512, torch.float16)], ids=str)
def test_the_error_of_64_slabs_is_that_of_one(device, monkeypatch, count, vocab, dtype):
    call, errors = linear_call(count, vocab, 32, dtype) | {"bias": torch.randn(vocab).to(dtype)}, []
    exact = run_reference(ok.linear_logprobs, call)
    for size in (512, 8):
        monkeypatch.setattr(slabs, "slab_shape", lambda *_, size=size: (size, size))
        errors.append(rms_errors(run(ok.linear_logprobs, call), exact))
    assert (errors[1] <= 1.05 * errors[0] + 1e-6).all()


def test_no_tensor_is_a_tenth_of_the_logits():
    call = linear_call(256, 16_384, 8)
    for backend in ("eager", "native"):
        with ok.use_backend(backend), torch.profiler.profile(profile_memory=True) as profile:
            run(ok.linear_logprobs_and_entropy, call | {"softcap": 30.0})
        assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < 256 * 16_384 * 4 / 10


def test_products_through_onednn(monkeypatch):
    monkeypatch.setattr(onednn, "beats_blas", lambda: True)
    with ok.use_backend("eager"), torch.profiler.profile() as profile:
        assert_matches(ok.linear_logprobs_and_entropy, linear_call(30, 1100, 16))
    assert "mkldnn::_linear_pointwise" in {event.name for event in profile.events()}


def test_float32_parameters_under_autocast(device):
    call = linear_call(5, 100, 16) | {"bias": torch.randn(100)}
    with torch.autocast(device, torch.bfloat16):
        outputs, gradients = run(ok.linear_logprobs_and_entropy, call)
    rounded = {name: x.bfloat16() if x.is_floating_point() else x for name, x in call.items()}
    want_outputs, want_gradients = assert_matches(ok.linear_logprobs_and_entropy, rounded)
    torch.testing.assert_close((outputs, gradients), (want_outputs, {k: x.float() for k, x in want_gradients.items()}))


def test_autocast_in_the_backward_pass_alone_changes_nothing(device):
    call = linear_call(5, 100, 16)
    logp = ok.linear_logprobs(**call | {"hidden": call["hidden"].requires_grad_()}).sum()
    want = torch.autograd.grad(logp, call["hidden"], retain_graph=True)
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(torch.autograd.grad(logp, call["hidden"]), want)
