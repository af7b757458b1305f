"""`linear_logprobs` in plain PyTorch, a slab of the vocabulary at a time."""

from functools import partial

from opera_kernels.eager import slabs, token_logprobs

forward = partial(slabs.forward, token_logprobs)
backward = partial(slabs.backward, partial(slabs.recompute, token_logprobs))
