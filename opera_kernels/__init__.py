"""Fast, exact log-probabilities of reference answers, for training reasoning models with RL."""

from opera_kernels.ops.backends import use_backend
from opera_kernels.ops.linear_logprobs import linear_logprobs, linear_logprobs_and_entropy
from opera_kernels.ops.token_logprobs import token_logprobs, token_logprobs_and_entropy
from opera_kernels.ops.tree_attention import tree_attention
from opera_kernels.scoring import PrefixCache, ref_logprob, ref_logprob_and_entropy, step_logprobs

__version__ = "0.1.0"
__all__ = [
    "PrefixCache",
    "linear_logprobs",
    "linear_logprobs_and_entropy",
    "ref_logprob",
    "ref_logprob_and_entropy",
    "step_logprobs",
    "token_logprobs",
    "token_logprobs_and_entropy",
    "tree_attention",
    "use_backend",
]
