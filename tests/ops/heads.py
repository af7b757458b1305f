"""Runs the log-probability ops and their float64 references side by side."""

import torch

import opera_kernels as ok
from opera_kernels.reference import linear_logprobs, token_logprobs

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
REFERENCES = {
    ok.token_logprobs: lambda **call: token_logprobs.token_logprobs_and_entropy(**call)[0],
    ok.token_logprobs_and_entropy: token_logprobs.token_logprobs_and_entropy,
    ok.linear_logprobs: lambda **call: linear_logprobs.linear_logprobs_and_entropy(**call)[0],
    ok.linear_logprobs_and_entropy: linear_logprobs.linear_logprobs_and_entropy,
}


def token_call(count, vocab, dtype=torch.float32):
    return {"logits": (3 * torch.randn(count, vocab)).to(dtype), "targets": torch.randint(vocab, (count,))}


def linear_call(count, vocab, width, dtype=torch.float32):
    hidden, weight = torch.randn(count, width), 3 * torch.randn(vocab, width) / width**0.5
    return {"hidden": hidden.to(dtype), "weight": weight.to(dtype), "targets": torch.randint(vocab, (count,))}


def floating(call):
    return {name: x for name, x in call.items() if torch.is_tensor(x) and x.is_floating_point()}


def run(function, call, upstream=None):
    """The outputs, and each floating input's gradient. By default, uneven weights expose one that ignores them."""
    leaves = {name: x.detach().requires_grad_() for name, x in floating(call).items()}
    outputs = function(**call | leaves)
    outputs = (outputs,) if torch.is_tensor(outputs) else outputs
    if upstream is None:
        upstream = [(torch.arange(x.numel()) + 1.0 + i).cos().view(x.shape) for i, x in enumerate(outputs)]
    return outputs, dict(zip(leaves, torch.autograd.grad(outputs, list(leaves.values()), upstream), strict=True))


def run_reference(op, call, upstream=None):
    return run(REFERENCES[op], call | {name: x.double() for name, x in floating(call).items()}, upstream)


def assert_matches(op, call, upstream=None):
    outputs, gradients = run(op, call, upstream)
    want_outputs, want_gradients = run_reference(op, call, upstream)
    # Whatever the inputs' dtype, the outputs are float32 in precision too.
    torch.testing.assert_close(outputs, [x.float() for x in want_outputs], rtol=2e-6, atol=2e-5)
    for name, want in want_gradients.items():
        assert gradients[name].dtype == call[name].dtype
        # A gradient is a sum that cancels, so its error goes with its largest entry: two roundings, in 16 bits.
        share = max(torch.finfo(call[name].dtype).eps, 1e-5)
        largest = want.abs().max().item() if want.numel() else 0
        torch.testing.assert_close(gradients[name].double(), want, rtol=0, atol=share * largest + 1e-6)
    return outputs, gradients
