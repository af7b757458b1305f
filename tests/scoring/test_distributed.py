"""DDP and FSDP2 on two gloo processes, against one process."""

import datetime
import os
import warnings

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import opera_kernels as ok
from tests.scoring.compare import PAIRS, TRUNK, assert_same_gradients, assert_same_values, plain
from tests.tiny import plain_logprobs, tiny_model

MODELS = {
    "tied": lambda: tiny_model(tie_word_embeddings=True),
    "capped": lambda: tiny_model("gemma2", final_logit_softcapping=2.0, tie_word_embeddings=False),
    "plain": lambda: tiny_model("lfm2", layer_types=["conv", "full_attention"]),
}


def shard(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in [*model.model.layers, *([] if model.config.tie_word_embeddings else [model.lm_head]), model]:
        fully_shard(module, mesh=mesh)
    return model


def compiled_ddp(model):
    torch.compiler.set_stance("force_eager")  # The wrapper is what matters here.
    return torch.compile(DistributedDataParallel(model), backend="eager")


def score(model, pairs):
    return ok.ref_logprob(model, [pair[0] for pair in pairs], [pair[1] for pair in pairs], max_tokens=12)


def check(make, wrap, mine, checkpointing):
    single, inner = make(), make()
    (plain(single).sum() / 2).backward()
    if checkpointing:
        inner.train().gradient_checkpointing_enable({"use_reentrant": False})
    model = wrap(inner)
    with torch.no_grad():
        assert_same_values(score(model, mine), torch.tensor([plain_logprobs(single, *pair).sum() for pair in mine]))
        cache = ok.PrefixCache(model, max_tokens=4).extend(TRUNK[: 2 + len(mine)])
        assert_same_values(cache.score([5, 6]), plain_logprobs(single, TRUNK[: 2 + len(mine)], [5, 6]).sum())
    for _ in range(2):  # DDP rebuilds its buckets, and reports a missed reduction, in the second step.
        model.zero_grad()
        score(model, mine).sum().backward()
    actual = {name: getattr(p.grad, "full_tensor", p.grad.clone)() for name, p in inner.named_parameters()}
    assert_same_gradients(actual, {name: p.grad for name, p in single.named_parameters()})


def run_rank(rank, rendezvous):
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "scoring with plain")
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=2, timeout=timeout)
    for make in MODELS.values():
        for wrap in (DistributedDataParallel, shard):
            check(make, wrap, PAIRS[6:] if rank else PAIRS[:6], checkpointing=True)
            check(make, wrap, [] if rank else PAIRS, checkpointing=False)
    check(MODELS["tied"], compiled_ddp, [] if rank else PAIRS, checkpointing=False)
    dist.barrier()
    os._exit(0)  # Tearing gloo down can hang.


def test_uneven_and_idle_ranks_give_single_process_values_and_gradients(tmp_path):
    mp.spawn(run_rank, args=(f"file://{tmp_path}/rendezvous",), nprocs=2)
