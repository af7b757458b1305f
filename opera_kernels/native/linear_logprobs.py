"""`linear_logprobs` as torch's matrix products and the row kernel in csrc/, a slab of the vocabulary at a time."""

from functools import partial

from opera_kernels.eager import slabs
from opera_kernels.native import token_logprobs

DEVICES = token_logprobs.DEVICES

forward = partial(slabs.forward, token_logprobs)
backward = partial(slabs.backward, partial(slabs.recompute, token_logprobs))
