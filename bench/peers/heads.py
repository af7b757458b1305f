"""Log-probabilities of targets, from logits or from hidden states, as other libraries compute them.

Each returns (logprobs,), or (logprobs, entropy) when `entropy` is set.
"""

import importlib.util
import sys
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.cases import Peer

Result = tuple[Tensor, ...]
TRL = "trl.trainer.utils"  # Importing it loads both of TRL's heads.

# verl's heads need only torch, but the start-up code of these two packages needs Ray and Hydra. Leave it unrun.
for _package in ("verl", "verl.utils"):
    if not (_spec := importlib.util.find_spec(_package)):
        break
    sys.modules[_package] = importlib.util.module_from_spec(_spec)


def eager_from_logits(logits_NV: Tensor, targets_N: Tensor, entropy: bool = False) -> Result:
    logp_NV = logits_NV.log_softmax(-1, dtype=torch.float32)
    logp_N = logp_NV.gather(-1, targets_N[..., None])[..., 0]
    return (logp_N, -(logp_NV.exp() * logp_NV).sum(-1)) if entropy else (logp_N,)


def trl_from_logits(logits_NV: Tensor, targets_N: Tensor, entropy: bool = False) -> Result:
    from trl.trainer import utils

    if not logits_NV.is_cuda:
        # Without its Triton kernel, TRL loops over the first axis. Blocks that fit the cache suit it best.
        rows = next(rows for rows in (32, 16, 8, 4, 2, 1) if len(targets_N) % rows == 0)
        logits_NV, targets_N = logits_NV.unflatten(0, (-1, rows)), targets_N.unflatten(0, (-1, rows))
    if entropy:
        return tuple(x.flatten() for x in utils.selective_log_softmax_and_entropy(logits_NV, targets_N))
    return (utils.selective_log_softmax(logits_NV, targets_N).flatten(),)


def read_memory(logits_NV: Tensor, targets_N: Tensor, entropy: bool = False) -> Result:
    """One read of the logits; with a gradient, also a second read and a write."""
    logits_NV.detach().sum()
    if logits_NV.requires_grad:
        logits_NV.detach().mul_(1)
    return ()


def eager(hidden_ND: Tensor, weight_VD: Tensor, targets_N: Tensor, entropy: bool = False) -> Result:
    return eager_from_logits(hidden_ND @ weight_VD.T, targets_N, entropy)


def trl(hidden_ND: Tensor, weight_VD: Tensor, targets_N: Tensor, entropy: bool = False) -> Result:
    from trl.kernels import ChunkedLogProbFunction

    # Columns a tile: TRL's own choice on a GPU. On a CPU, a tile of about 2 MB stays in the cache.
    columns = 32_768 if hidden_ND.is_cuda else min(max(2**19 // len(hidden_ND), 512), 32_768)
    wanted = ("log_probs", "entropy")[: 1 + entropy]
    outputs = ChunkedLogProbFunction.apply(hidden_ND, weight_VD, None, targets_N, 1.0, columns, None, 1.0, wanted)
    return outputs[: 1 + entropy]


def best(hidden_ND: Tensor, weight_VD: Tensor, targets_N: Tensor, entropy: bool = False) -> Result:
    """The head of the peers that run a model: TRL's, except where a CPU's logits are few enough to keep whole."""
    few = not hidden_ND.is_cuda and len(hidden_ND) * len(weight_VD) < 2**22
    return (eager if few else trl)(hidden_ND, weight_VD, targets_N, entropy)


def torch_chunked(hidden_ND: Tensor, weight_VD: Tensor, targets_N: Tensor, entropy: bool = False) -> Result:
    # Its automatic choice saves the most memory, with chunks too small for a fast product.
    rows = 2048 if hidden_ND.is_cuda else 512
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=rows, chunking_method=None)
    return (-F.linear_cross_entropy(hidden_ND, weight_VD, targets_N, reduction="none", options=options),)


def liger(hidden_ND: Tensor, weight_VD: Tensor, targets_N: Tensor, entropy: bool = False) -> Result:
    from liger_kernel.ops import LigerFusedLinearScaledCrossEntropyFunction as Head

    outputs = Head.apply(hidden_ND, weight_VD, targets_N, return_entropy=entropy)
    return (-outputs[0], outputs[1]) if entropy else (-outputs,)


def cce(hidden_ND: Tensor, weight_VD: Tensor, targets_N: Tensor, entropy: bool, *, filter_eps: str | None) -> Result:
    from cut_cross_entropy import linear_cross_entropy

    return (-linear_cross_entropy(hidden_ND, weight_VD, targets_N, reduction="none", filter_eps=filter_eps),)


def verl_torch(hidden_ND: Tensor, weight_VD: Tensor, targets_N: Tensor, entropy: bool = False) -> Result:
    from verl.utils.experimental.torch_functional import FusedLinearForPPO

    head = FusedLinearForPPO(chunk_size=2048 if hidden_ND.is_cuda else 128)
    return head(hidden_ND, weight_VD, targets_N)[: 1 + entropy]


def verl_triton(hidden_ND: Tensor, weight_VD: Tensor, targets_N: Tensor, entropy: bool = False) -> Result:
    from verl.utils.kernel.linear_cross_entropy import linear_cross_entropy

    return linear_cross_entropy(hidden_ND, weight_VD, targets_N)[: 1 + entropy]


def bare_products(hidden_ND: Tensor, weight_VD: Tensor, targets_N: Tensor, entropy: bool = False) -> Result:
    """One product forward; with gradients, two if the weight is frozen and otherwise four."""
    with torch.no_grad():
        for _ in range(4 if weight_VD.requires_grad else 2 if hidden_ND.requires_grad else 1):
            torch.mm(hidden_ND, weight_VD.T)
    return ()


FROM_LOGITS = [
    Peer("eager", eager_from_logits),
    Peer("compile", torch.compile(eager_from_logits, dynamic=False), compiles=True),
    Peer("trl", trl_from_logits, needs=TRL),
    Peer("memory", read_memory, "limit"),
]
FROM_HIDDEN = [
    Peer("eager", eager),
    Peer("trl", trl, needs=TRL),
    Peer("compile", torch.compile(eager, dynamic=False), compiles=True),
    Peer("liger", liger, needs="liger_kernel.ops"),
    Peer("verl_torch", verl_torch, needs="verl.utils.experimental.torch_functional"),
    Peer("verl_triton", verl_triton, needs="verl.utils.kernel.linear_cross_entropy.triton", gpu_only=True),
    Peer("products", bare_products, "limit"),
]
WITHOUT_ENTROPY = [
    Peer("torch_chunked", torch_chunked, needs="torch.nn.modules.linear_cross_entropy_options"),
    Peer("cce", partial(cce, filter_eps="high"), needs="cut_cross_entropy", gpu_only=True),
    Peer("cce_exact", partial(cce, filter_eps=None), needs="cut_cross_entropy", gpu_only=True),
]
