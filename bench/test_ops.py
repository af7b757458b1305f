"""The ops, beside other libraries' kernels. `grads` says which inputs get a gradient."""

import functools
from functools import partial

import torch

import opera_kernels as ok
from bench.cases import Case, Peer, Target, compare, ours
from bench.models import DTYPES
from bench.peers import attention, heads


@functools.lru_cache(maxsize=1)
def normal(device, *shapes):
    """Seeded tensors, kept while the peers of one case take their turns."""
    torch.manual_seed(0)
    return [torch.empty(shape, dtype=DTYPES[device], device=device).normal_(std=std) for shape, std in shapes]


def leaves(case, **tensors):
    return [x.detach().requires_grad_(case.grads in (name, "all")) for name, x in tensors.items()]


def differentiated(outputs, inputs, upstream):
    """The outputs, with the gradients that uneven upstream values give to those inputs that want one."""
    inputs = [x for x in inputs if x.requires_grad]
    if not (outputs and inputs):
        return outputs
    values = list(outputs.values())
    grads = torch.autograd.grad(values, inputs, [upstream.to(value.dtype) for value in values])
    return outputs | {f"grad {i}": grad for i, grad in enumerate(grads)}


def measure_head(measure, case, inputs, entropy):
    generator = torch.Generator().manual_seed(0)
    targets_N = torch.randint(case.vocab, (case.rows,), generator=generator).to(inputs[0].device)
    upstream_N = torch.randn(case.rows, generator=generator).to(inputs[0].device)

    def run(head):
        outputs = dict(zip(("logprobs", "entropy"), head(*inputs, targets_N, entropy), strict=False))
        return differentiated(outputs, inputs, upstream_N)

    measure(run)


def logits(case, device):
    return leaves(case, logits=normal(device, ((case.rows, case.vocab), 3.0))[0])


def hidden_and_weight(case, device):
    hidden, weight = normal(device, ((case.rows, case.hidden), 1.0), ((case.vocab, case.hidden), 2 / case.hidden**0.5))
    return leaves(case, hidden=hidden, weight=weight)


def our_token(logits, targets, entropy):
    return ok.token_logprobs_and_entropy(logits, targets) if entropy else (ok.token_logprobs(logits, targets),)


def our_linear(hidden, weight, targets, entropy):
    if entropy:
        return ok.linear_logprobs_and_entropy(hidden, weight, targets)
    return (ok.linear_logprobs(hidden, weight, targets),)


def our_ref(logits, targets, entropy):
    return (ok.ref_logprob(logits[None], targets[None], shift=False, reduction="none")[0],)


def our_tree(trunk, cuts, length, device):
    # A trunk token's subtree ends with the last branch that sees it; the cuts fall, so those branches come first.
    seen_by = (torch.arange(trunk)[:, None] < torch.tensor(cuts)).sum(1)
    own = torch.arange(1, len(cuts) + 1).repeat_interleave(length)
    ends = (trunk + length * torch.cat([seen_by, own])).to(device, torch.int32)
    return lambda *qkv: ok.tree_attention(*(x[0].transpose(0, 1) for x in qkv), ends).transpose(0, 1)[None]


SMOL = {"rows": 1024, "vocab": 49_152}
QWEN = {"rows": 8192, "vocab": 151_936}
TOY = {"rows": 12, "vocab": 301}
# Each shape costs torch.compile several seconds, so on a CPU it runs on the shapes with targets.
UNCOMPILED = ("compile",)
ROW_KERNELS = [
    Peer("ours_cuda", our_token, "variant", gpu_only=True, backend="native"),
    Peer("ours_triton", our_token, "variant", gpu_only=True, backend="triton"),
    Peer("ours_eager", our_token, "variant", backend="eager"),
]


@compare(
    [*heads.FROM_LOGITS, ours(our_token), *ROW_KERNELS],
    smoke=[Case(**TOY, grads="all")],
    default=[
        Case(Target(("eager",), 5, 12), **SMOL, grads="none"),
        Case(**SMOL, grads="all"),
        Case(rows=range(2, 600), vocab=range(32_000, 262_145), grads="none", without=UNCOMPILED),
    ],
    full=[
        Case(rows=1, vocab=32_000, grads="none"),
        Case(rows=256, vocab=262_144, grads="all", without=UNCOMPILED),
        Case(rows=8192, vocab=32_000, grads="none", without=UNCOMPILED),
    ],
    gpu=[
        Case(Target(("memory",), 0.8, 0.92), **QWEN, grads="none"),
        Case(**QWEN, grads="all"),
        Case(rows=65_536, vocab=32_000, grads="none"),
    ],
)
def test_token_logprobs(measure, case, device):
    measure_head(measure, case, logits(case, device), entropy=False)


@compare(
    [*heads.FROM_LOGITS, ours(our_token), *ROW_KERNELS],
    smoke=[Case(**TOY, grads="all")],
    default=[Case(**SMOL, grads="none", without=UNCOMPILED)],
    full=[Case(**SMOL, grads="all")],
    gpu=[Case(**QWEN, grads=grads) for grads in ("none", "all")],
)
def test_token_logprobs_and_entropy(measure, case, device):
    measure_head(measure, case, logits(case, device), entropy=True)


@compare(
    [*heads.FROM_LOGITS, ours(our_ref)],
    smoke=[Case(**TOY, grads="all")],
    default=[Case(**SMOL, grads="none")],
    gpu=[Case(**QWEN, grads="none")],
)
def test_ref_logprob_from_logits(measure, case, device):
    measure_head(measure, case, logits(case, device), entropy=False)


FUSED = ("trl", "liger", "cce", "cce_exact", "verl_torch", "verl_triton")
GPU_TARGETS = {
    "none": [Target((*FUSED, "compile"), 0.95), Target(("products",), None, 1 / 1.05)],
    "hidden": [Target(FUSED, 1), Target(("products",), None, 1 / 1.1)],
    "all": [Target(FUSED, 1), Target(("products",), None, 1 / 1.1)],
}


@compare(
    [*heads.FROM_HIDDEN, *heads.WITHOUT_ENTROPY, ours(our_linear)],
    smoke=[Case(**TOY, hidden=128, grads=grads) for grads in ("none", "hidden", "all")],
    default=[
        Case(Target(("eager",), 1.3, 2), **SMOL, hidden=576, grads="none"),
        Case(**SMOL, hidden=576, grads="all", once=True),
        Case(
            rows=range(2, 200),
            vocab=range(32_000, 152_000),
            hidden=range(256, 769, 64),
            grads="none",
            without=UNCOMPILED,
        ),
    ],
    full=[
        Case(**SMOL, hidden=576, grads="hidden", once=True),
        Case(rows=1, vocab=32_000, hidden=576, grads="none"),
        Case(rows=256, vocab=262_144, hidden=640, grads="none", once=True, without=UNCOMPILED),
        # Its logits would take 8 GB.
        Case(rows=65_536, vocab=32_000, hidden=64, grads="none", once=True, without=("eager", "compile", "products")),
    ],
    gpu=[
        Case(*targets, **QWEN, hidden=hidden, grads=grads)
        for hidden in (1024, 4096)
        for grads, targets in GPU_TARGETS.items()
    ],
)
def test_linear_logprobs(measure, case, device, benchmark):
    if case.grads == "none":
        benchmark.extra_info["logits_bytes"] = 4 * case.rows * case.vocab
    measure_head(measure, case, hidden_and_weight(case, device), entropy=False)


@compare(
    [*heads.FROM_HIDDEN, ours(our_linear)],
    smoke=[Case(**TOY, hidden=128, grads="all")],
    default=[Case(**SMOL, hidden=576, grads="none", once=True, without=UNCOMPILED)],
    full=[Case(**SMOL, hidden=576, grads="all", once=True)],
    gpu=[Case(**QWEN, hidden=1024, grads=grads) for grads in ("none", "all")],
)
def test_linear_logprobs_and_entropy(measure, case, device):
    measure_head(measure, case, hidden_and_weight(case, device), entropy=True)


# flex_attention has no backward pass on a CPU.
SmolAttention = partial(Case, heads=9, key_heads=3, size=64, without=("flex",))
QwenAttention = partial(Case, heads=32, key_heads=8, size=128)


@compare(
    [
        Peer("sdpa_loop", attention.sdpa_loop),
        Peer("flex", attention.flex, compiles=True),
        Peer("flash_varlen", attention.flash_varlen, gpu_only=True),
        ours(our_tree),
    ],
    smoke=[
        SmolAttention(trunk=40, branches=3, length=9, grads="none", without=()),
        SmolAttention(trunk=40, branches=3, length=9, grads="all"),
    ],
    default=[
        SmolAttention(trunk=1900, branches=12, length=580, grads="none"),
        SmolAttention(trunk=1024, branches=16, length=128, grads="all"),
        SmolAttention(trunk=range(200, 3000), branches=range(1, 60), length=range(3, 100), grads="none"),
    ],
    full=[SmolAttention(trunk=2000, branches=200, length=3, grads="none", without=())],
    gpu=[
        QwenAttention(trunk=8800, branches=53, length=600, grads="none"),
        QwenAttention(trunk=8800, branches=200, length=3, grads="none"),
        QwenAttention(trunk=2048, branches=16, length=256, grads="all"),
    ],
)
def test_tree_attention(measure, case, device):
    cuts = torch.linspace(case.trunk, 1, case.branches + 1)[:-1].int().tolist()
    tokens = case.trunk + case.branches * case.length
    counts = (case.heads, case.heads, case.key_heads, case.key_heads)
    upstream, query, key, value = (
        x.transpose(1, 2) for x in normal(device, *(((1, tokens, count, case.size), 1.0) for count in counts))
    )
    inputs = leaves(case, query=query, key=key, value=value)
    # Masks and indices are built once for all of a model's layers, so they stay out of the timed rounds.
    prepared = functools.cache(lambda prepare: prepare(case.trunk, cuts, case.length, torch.device(device)))
    measure(lambda prepare: differentiated({"output": prepared(prepare)(*inputs)}, inputs, upstream))
